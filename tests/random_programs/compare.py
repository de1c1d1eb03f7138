"""Runs a program compiled and eagerly, and compares all that a caller can see."""

import contextlib
import os
import warnings
from unittest import mock

import torch
from long_runs import LayoutError
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.cpu.target import find_target
from random_programs.guards import guarded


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


def _variance(x, dims=None, *, correction=None, keepdim=False):
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=keepdim)
    return squares / (x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction))


# Eager's running update loses digits even in float64.
_TWO_PASS = {
    torch.ops.aten.var.correction: _variance,
    torch.ops.aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
}


class _AccurateSums(TorchDispatchMode):
    """Rounds each op's result from float64, since eager's own error in a long sum may exceed the bounds."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def widened(tensor):
            return tensor.double() if tensor.is_floating_point() else tensor

        results = op(*args, **kwargs or {})
        aliases = op._schema.is_mutable or op.is_view or op is torch.ops.aten._unsafe_view.default
        if not aliases and torch.Tag.pointwise not in op.tags:
            wide_args, wide_kwargs = pytree.tree_map_only(torch.Tensor, widened, (args, kwargs or {}))
            exact = _TWO_PASS.get(op, op)(*wide_args, **wide_kwargs)
            for result, wide in zip(pytree.tree_leaves(results), pytree.tree_leaves(exact), strict=True):
                if isinstance(result, torch.Tensor) and result.is_floating_point() and result.shape == wide.shape:
                    result.copy_(wide)
        return results


def _compare_values(program, actual, expected):
    for name, got, wanted in zip(program.outputs, actual, expected, strict=True):
        if got.dtype != wanted.dtype or not torch.equal(got, wanted):
            torch.testing.assert_close(got, wanted, rtol=0, atol=program.errors[name], msg=f"{name}: {{}}".format)


def _compare(program, run, inputs, actual):
    eager_inputs = program.arguments(run)
    expected = program.function()(*eager_inputs)
    try:
        _compare_values(program, actual, expected)
    except AssertionError:
        fresh = program.arguments(run)
        with _AccurateSums():
            accurate = program.function()(*fresh)
        _compare_values(program, actual, accurate)
    for name, got, wanted in zip(program.inputs, inputs, eager_inputs, strict=True):
        assert torch.equal(_storage(got), _storage(wanted)), f"the storage of {name} differs"
    if _aliasing([*inputs, *actual]) != _aliasing([*eager_inputs, *expected]):
        raise LayoutError("aliasing differs")
    found, wanted = list(map(_strides, actual)), list(map(_strides, expected))
    if found != wanted:
        allowed = zip(wanted, _traced_strides(program, run), strict=True)
        if not all(map(tuple.__contains__, allowed, found)):
            raise LayoutError(f"strides are {found}, not {wanted}")


@contextlib.contextmanager
def _compiling_for(target):
    torch.compiler.reset()
    target = target if find_target(target).runs_here else "host"
    with mock.patch.dict(os.environ, FUSEWRIGHT_TARGET=target), warnings.catch_warnings(), guarded():
        warnings.simplefilter("ignore")
        yield


def check(program, backend="fusewright"):
    with _compiling_for(program.target):
        compiled = torch.compile(program.function(), backend=backend, dynamic=program.dynamic)
        for run in program.runs:
            try:
                inputs = program.arguments(run)
                _compare(program, run, inputs, compiled(*inputs))
            except Exception as error:
                kind = LayoutError if isinstance(error, LayoutError) else AssertionError
                raise kind(f"call {run}: {type(error).__name__}: {error}\n{program}") from error


def check_together(programs, backend="fusewright"):
    """Compiles programs of one kind as one graph, whose tracing Dynamo leaves to AOTAutograd. That costs far less."""
    functions, first = [program.function() for program in programs], programs[0]

    @torch.compiler.allow_in_graph
    def calls(*tensors):
        remaining = iter(tensors)
        pairs = zip(programs, functions, strict=True)
        return tuple(each for program, call in pairs for each in call(*(next(remaining) for _ in program.inputs)))

    with _compiling_for(first.target):
        compiled = torch.compile(lambda *x: calls(*x), backend=backend, dynamic=first.dynamic, fullgraph=True)
        for run in first.runs:
            inputs = [program.arguments(run) for program in programs]
            outputs = iter(compiled(*(each for own in inputs for each in own)))
            for program, own in zip(programs, inputs, strict=True):
                _compare(program, run, own, [next(outputs) for _ in program.outputs])
