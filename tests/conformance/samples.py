"""PyTorch's OpInfo samples, and all that can be observed of running some."""

import functools
import random
import zlib
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils import _pytree as pytree

VARIANTS = {
    "float32": torch.float32,
    "float64": torch.float64,
    "bfloat16": torch.bfloat16,
    "int64": torch.int64,
    "bool": torch.bool,
    "gradients": torch.float32,
}
OPS = {op.full_name: op for op in opinfo.op_db}


def variants_of(op):
    dtypes = op.supported_dtypes("cpu")
    differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    return [name for name, dtype in VARIANTS.items() if dtype in dtypes and (differentiable or name != "gradients")]


def samples_of(op, variant):
    """The same samples in every process, in an order whose every prefix is a fair draw."""
    seed = zlib.crc32(op.full_name.encode())
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    given = list(op.sample_inputs_func(op, "cpu", VARIANTS[variant], variant == "gradients"))
    order = random.Random(f"{seed}{variant}").sample(range(len(given)), len(given))
    return [Sample(op, variant, number, given[number]) for number in order]


def without_reseeding():
    """OpInfo wraps random ops so that they restore the generator, which would hide that they are random."""
    return mock.patch.object(opinfo, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))


def _copy(tensor, widen):
    """A leaf with the same view of a storage of its own."""
    dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
    plain = tensor.detach()
    if tensor.layout != torch.strided:
        return plain.to(dtype, copy=True).requires_grad_(tensor.requires_grad)
    storage = plain.as_strided([plain.untyped_storage().nbytes() // plain.itemsize], [1], 0).to(dtype, copy=True)
    view = storage.as_strided(plain.shape, plain.stride(), plain.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


class Sample:
    def __init__(self, op, variant, number, given):
        self.op, self.variant, self.given = op, variant, given
        self.key = f"{op.full_name}/{variant}/{number}"
        self.traced_strides = None

    @functools.cached_property
    def _flat(self):
        return pytree.tree_flatten((self.given.input, self.given.args, dict(self.given.kwargs)))

    @property
    def given_tensors(self):
        return [leaf for leaf in self._flat[0] if isinstance(leaf, torch.Tensor)]

    def inputs(self, *, widen=False):
        return [_copy(each, widen) for each in self.given_tensors]

    def arguments(self, tensors, *, widen=False):
        def replaced(leaf):
            if widen and isinstance(leaf, torch.dtype) and leaf.is_floating_point:
                return torch.float64
            return next(remaining) if isinstance(leaf, torch.Tensor) else leaf

        remaining = iter(tensors)
        first, args, kwargs = pytree.tree_unflatten(list(map(replaced, self._flat[0])), self._flat[1])
        return (first, *args), kwargs

    def tensors_of(self, result):
        if self.variant == "gradients":
            result = self.given.output_process_fn_grad(result)
        leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        return [leaf if isinstance(leaf, torch.Tensor) else torch.full((), leaf) for leaf in leaves]

    def call(self, tensors, *, widen=False, through=lambda function: function):
        args, kwargs = self.arguments(tensors, widen=widen)
        return self.tensors_of(through(self.op.op)(*args, **kwargs))

    def __str__(self):
        return self.given.summary()


@dataclass
class Observation:
    inputs: list
    outputs: list
    gradients: list = field(default_factory=list)

    @property
    def tensors(self):
        groups = {"output": self.outputs, "input": self.inputs, "gradient": self.gradients}
        return {f"{kind} {at}": each for kind, group in groups.items() for at, each in enumerate(group)}


def _upstream_gradient(output):
    if output.layout != torch.strided:
        return output.detach()
    drawn = torch.randn(output.shape, generator=torch.Generator().manual_seed(output.numel()))
    return drawn.to(output.dtype)


def differentiate(observations):
    """One backward pass for them all, as they may have come from one graph."""
    outputs = [each for seen in observations for each in seen.outputs if each.requires_grad]
    inputs = [each for seen in observations for each in seen.inputs if each.requires_grad]
    found = [None] * len(inputs)
    if outputs and inputs:
        found = torch.autograd.grad(outputs, inputs, list(map(_upstream_gradient, outputs)), allow_unused=True)
    gradients = (torch.zeros_like(x) if each is None else each for x, each in zip(inputs, found, strict=True))
    for seen in observations:
        seen.gradients = [next(gradients) for each in seen.inputs if each.requires_grad]
    return observations


def observe(sample, *, widen=False, through=lambda function: function):
    inputs = sample.inputs(widen=widen)
    return differentiate([Observation(inputs, sample.call(inputs, widen=widen, through=through))])[0]


def strides(tensor):
    """Those that address something."""
    if tensor.layout != torch.strided or not all(isinstance(size, int) for size in tensor.shape):
        return None
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def compiling(backend, *, dynamic=False):
    """Compiles a function as a user would: Dynamo traces the call, and breaks the graph where it must."""

    def compiled(function):
        torch.compiler.reset()
        return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), backend=backend, dynamic=dynamic)

    return compiled


def observe_together(samples, backend):
    """Compiles all as one graph, which costs far less. Dynamo leaves the tracing of the calls to AOTAutograd."""
    inputs, counts = [sample.inputs() for sample in samples], []

    @torch.compiler.allow_in_graph
    def calls(*tensors):
        remaining = iter(tensors)
        results = [sample.call([next(remaining) for _ in own]) for sample, own in zip(samples, inputs, strict=True)]
        counts[:] = map(len, results)
        for sample, outputs in zip(samples, results, strict=True):
            sample.traced_strides = sample.traced_strides or list(map(strides, outputs))
        return tuple(each for outputs in results for each in outputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: calls(*tensors), backend=backend, dynamic=False, fullgraph=True)
    outputs = iter(compiled(*(each for own in inputs for each in own)))
    pairs = zip(inputs, counts, strict=True)
    return differentiate([Observation(own, [next(outputs) for _ in range(count)]) for own, count in pairs])
