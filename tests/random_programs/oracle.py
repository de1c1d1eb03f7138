"""What eager makes of one run of a program, and how a compiled call differs from that."""

import contextlib
import functools
from dataclasses import dataclass

import torch
from differences import Difference, why_not_close
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.capture.tracing.strides import strides_as_eager
from random_programs.generate import SURE_RUNS, largest_finite
from random_programs.inputs import make_tensor

ACCURATE = "needed the reference with sums in float64"
TRACED_STRIDES = "have the strides that tracing gives, not eager's"
# How far a gradient may be from eager's, relative to the largest value of the backward pass, by its narrowest dtype.
_GRADIENT_TOLERANCES = {torch.float64: 2**-40, torch.float32: 2**-17, torch.float16: 2**-8, torch.bfloat16: 2**-5}


@dataclass
class Call:
    inputs: list
    outputs: list
    gradients: dict | None = None  # by the position of the input


def differentiate(calls):
    """One backward pass for them all, as they may have come from one graph."""
    outputs = [(at, each) for call in calls for at, each in enumerate(call.outputs) if each.requires_grad]
    leaves = [(call, at, x) for call in calls for at, x in enumerate(call.inputs) if x.is_leaf and x.requires_grad]
    upstream = [make_tensor(at, each.shape, each.dtype, "permuted" if at % 2 else "dense") for at, each in outputs]
    found = [None] * len(leaves)
    if outputs:
        found = torch.autograd.grad([each for _, each in outputs], [x for *_, x in leaves], upstream, allow_unused=True)
    for call in calls:
        call.gradients = {}
    for (call, at, x), gradient in zip(leaves, found, strict=True):
        call.gradients[at] = torch.zeros_like(x) if gradient is None else gradient


def _strides(tensor):
    """Those that address something."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def _aliasing(call):
    storages = [each.untyped_storage()._cdata for each in (*call.inputs, *call.outputs) if each.numel()]
    return [storages.index(storage) for storage in storages]


def _storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def _variance(x, dims=None, *, correction=None, keepdim=False):
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=keepdim)
    return squares / max(x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction), 0)


# Eager's running update loses digits even in float64.
_TWO_PASS = {
    torch.ops.aten.var.correction: _variance,
    torch.ops.aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
}


class _AccurateSums(TorchDispatchMode):
    """Rounds each op's result from float64, since eager's own error in a long sum may exceed the bounds."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def widened(value):
            if isinstance(value, torch.dtype) and op is torch.ops.aten._softmax_backward_data.default:
                return torch.float64
            return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        results = op(*args, **kwargs or {})
        aliases = op._schema.is_mutable or op.is_view or op is torch.ops.aten._unsafe_view.default
        if not aliases and torch.Tag.pointwise not in op.tags:
            wide_args, wide_kwargs = pytree.tree_map(widened, (args, kwargs or {}))
            exact = _TWO_PASS.get(op, op)(*wide_args, **wide_kwargs)
            for result, wide in zip(pytree.tree_leaves(results), pytree.tree_leaves(exact), strict=True):
                if isinstance(result, torch.Tensor) and result.is_floating_point() and result.shape == wide.shape:
                    result.copy_(wide)
        return results


class _Magnitudes(TorchDispatchMode):
    """Notes the largest float that any op gives, and the tolerance of the narrowest."""

    largest = tolerance = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        for each in () if "empty" in op.__name__ else pytree.tree_leaves(results):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                self.largest = max(self.largest, largest_finite(each))
                self.tolerance = max(self.tolerance, _GRADIENT_TOLERANCES[each.dtype])
        return results


class Oracle:
    """`refusal` is eager's error, at sizes that it may refuse. `remarks` say how calls were judged."""

    def __init__(self, program, run):
        self._program, self._run, self._backward = program, run, _Magnitudes()
        self.remarks, self.refusal = set(), None
        try:
            self._eager = self._call(self._backward)
        except Exception as error:
            if not self._may_refuse():
                raise
            self.refusal = error

    def _may_refuse(self):
        return self._run >= SURE_RUNS

    def _call(self, watching_backward):
        inputs = self._program.arguments(self._run)
        call = Call(inputs, self._program.function()(*inputs))
        if any(each.requires_grad for each in inputs):
            with watching_backward:
                differentiate([call])
        return call

    @functools.cached_property
    def _accurate(self):
        with _AccurateSums():
            return self._call(contextlib.nullcontext())

    def _traced_strides(self):
        """What PyTorch's tracing tells a backend to produce. For a few ops that is not what its own kernels do."""
        mode = FakeTensorMode()
        inputs = [mode.from_tensor(each.detach()) for each in self._program.arguments(self._run)]
        with strides_as_eager(), mode, enable_python_dispatcher(), FunctionalTensorMode():
            return [_strides(each) for each in self._program.function()(*map(FunctionalTensor.to_functional, inputs))]

    def differences(self, call):
        with torch.no_grad():
            found = {**self._needs_of_gradients(call), **self._inputs(call), **self._layouts(call)}
        return {**self._results(call), **found}

    def _results(self, call):
        program, found = self._program, {}
        places = [(name, program.errors[name], "outputs", at) for at, name in enumerate(program.outputs)]
        # What forward got slightly wrong goes into the derivatives.
        bound = self._backward.largest * (self._backward.tolerance + min(program.operand_error, 2**-5))
        names = list(program.inputs)
        places += [(f"the gradient of {names[at]}", bound, "gradients", at) for at in self._eager.gradients or ()]
        for place, atol, group, at in places:
            got = getattr(call, group)[at].detach()
            if why := why_not_close(got, getattr(self._eager, group)[at].detach(), atol):
                if why_not_close(got, getattr(self._accurate, group)[at].detach(), atol):
                    found[place] = Difference(why, got, atol)
                else:
                    self.remarks.add(ACCURATE)
        return found

    def _needs_of_gradients(self, call):
        needed, wanted = ([each.requires_grad for each in seen.outputs] for seen in (call, self._eager))
        return {} if needed == wanted else {"requires_grad": Difference(f"is {needed}, not {wanted}", needed)}

    def _inputs(self, call):
        pairs = zip(self._program.inputs, map(_storage, call.inputs), map(_storage, self._eager.inputs), strict=True)
        return {
            f"the storage of {name}": Difference(why, got, 0)
            for name, got, wanted in pairs
            if (why := why_not_close(got, wanted, 0))
        }

    def _has_eager_layouts(self):
        """A Program copies an argument that is not laid out as its example was, and never hands out a weight."""
        program, eager = self._program, self._eager
        if not program.is_served:
            return True
        held = [x for name, x in zip(program.inputs, eager.inputs, strict=True) if name in program.weights]
        storages = [{each.untyped_storage()._cdata for each in group} for group in (held, eager.outputs)]
        is_dense = all(each.is_dense for each in program.inputs.values())
        return is_dense and self._run < SURE_RUNS and not set.intersection(*storages)

    def _layouts(self, call):
        found = {}
        if not self._has_eager_layouts():
            return found
        if (aliasing := _aliasing(call)) != _aliasing(self._eager):
            found["aliasing"] = Difference(f"is {aliasing}, not {_aliasing(self._eager)}", aliasing)
        strides, wanted = (list(map(_strides, each.outputs)) for each in (call, self._eager))
        if strides != wanted:
            if all(map(tuple.__contains__, zip(wanted, self._traced_strides(), strict=True), strides)):
                self.remarks.add(TRACED_STRIDES)
            else:
                found["strides"] = Difference(f"are {strides}, not {wanted}", strides)
        return found
