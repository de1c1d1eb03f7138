"""Runs a program compiled and eagerly, and compares all that a caller can see."""

import os
import warnings
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from fusewright.cpu.target import find_target


def _strides(tensor):
    """Those that address something."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def _aliasing(tensors):
    storages = [each.untyped_storage()._cdata for each in tensors if each.numel()]
    return [storages.index(storage) for storage in storages]


def _traced_strides(program, run):
    """What PyTorch's tracing tells a backend to produce. For a few ops that is not what its own kernels do."""
    mode = FakeTensorMode()
    inputs = [mode.from_tensor(each) for each in program.arguments(run)]
    with mode, enable_python_dispatcher(), FunctionalTensorMode():
        return [_strides(each) for each in program.function()(*map(FunctionalTensor.to_functional, inputs))]


def _storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def _compare(program, compiled, run):
    inputs, eager_inputs = program.arguments(run), program.arguments(run)
    actual, expected = compiled(*inputs), program.function()(*eager_inputs)
    for name, got, wanted in zip(program.outputs, actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=program.errors[name], msg=f"{name}: {{}}".format)
    for name, got, wanted in zip(program.inputs, inputs, eager_inputs, strict=True):
        torch.testing.assert_close(_storage(got), _storage(wanted), rtol=0, atol=0, msg=f"{name}: {{}}".format)
    assert _aliasing([*inputs, *actual]) == _aliasing([*eager_inputs, *expected]), "aliasing differs"
    found, wanted = list(map(_strides, actual)), list(map(_strides, expected))
    if found != wanted:
        allowed = zip(wanted, _traced_strides(program, run), strict=True)
        assert all(map(tuple.__contains__, allowed, found)), f"strides are {found}, not {wanted}"


def check(program):
    torch.compiler.reset()
    target = program.target if find_target(program.target).runs_here else "host"
    with mock.patch.dict(os.environ, FUSEWRIGHT_TARGET=target), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = torch.compile(program.function(), backend="fusewright", dynamic=program.dynamic)
        for run in program.runs:
            try:
                _compare(program, compiled, run)
            except Exception as error:
                raise AssertionError(f"{program}# call {run}: {type(error).__name__}: {error}") from error
