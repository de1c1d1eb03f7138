"""What Fusewright asks of PyTorch's dispatcher through private names: operators and their kernels."""

import contextlib
import functools
import importlib
import operator
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fusewright.support import torch_private

# Their functions compute results in Python. Other modules' are the machinery of tracing, checks and messages.
_COMPUTING_MODULES = ("_tensor", "functional", "nn", "linalg", "special", "fft", "masked", "signal", "_lowrank")
_DECOMPOSING_MODULES = (
    "torch._refs",
    "torch._refs.nn.functional",
    "torch._prims",
    "torch._prims_common",
    "torch._meta_registrations",
    "torch._decomp.decompositions",
)
_COMPUTING_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd")


def is_composite(op: Any) -> bool:
    """Whether an operator is written in terms of others, as `reshape` is."""
    return bool(op._can_decompose())


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ code that writes an operator in terms of others, whatever Python has put in its place."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def is_composite_everywhere(op: Any) -> bool:
    """Whether every device runs an operator as other operators."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, _COMPUTING_KEYS))


def has_python_kernel(namespace: str, name: str) -> bool:
    """Whether Python code computes some overload of an operator."""
    pattern = re.compile(rf"{namespace}/{name}(\.\w+)?/({'|'.join(_COMPUTING_KEYS)})")
    return any(map(pattern.fullmatch, torch.library._impls))


def call_below_modes(op: Any, tensors: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """Enters an operator's own code without passing the dispatch modes, which then see the calls that it makes."""
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors))
    return op.redispatch(keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python), *args, **kwargs)


@contextlib.contextmanager
def python_kernels(op: Any, kernels: Mapping[Any, Any]) -> Iterator[None]:
    """Replaces, by dispatch key, all the kernels that tracing runs in place of an operator's own."""
    original = op.py_kernels
    op.py_kernels = dict(kernels)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels = original
        op._dispatch_cache.clear()


def _operators(prefix: str) -> Iterator[Any]:
    for name in torch_private.all_operator_names():
        if name.startswith(prefix):
            namespace, _, name = name.partition("::")
            packet, _, overload = name.partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def uncounted_writers() -> list[Any]:
    """The fused optimizers and the collectives, as far as PyTorch does not count their updates."""
    fused = [op for op in _operators("aten::_fused_") if op._opname.endswith("_")]
    collectives = [op for op in _operators("c10d::") if op._opname.endswith("_")]
    is_counted = torch._C._dispatch_has_kernel_for_dispatch_key
    return [op for op in (*fused, *collectives) if not is_counted(op.name(), "ADInplaceOrView")]


def call_below_version_counting(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Goes on from a kernel for `ADInplaceOrView`, which was given the `keys`."""
    return op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **kwargs)


@functools.cache
def operator_names() -> list[str]:
    """The names of ATen's operators, with their overloads, as in `aten::add.Tensor`."""
    return [name for name in torch_private.all_operator_names() if name.startswith("aten::")]


def kernel_registrations() -> object:
    """A value that changes whenever Python registers or removes a kernel, or a library or package may have."""
    packages = frozenset(name for name in list(sys.modules) if "." not in name and name not in sys.stdlib_module_names)
    return frozenset(torch.library._impls), frozenset(torch.ops.loaded_libraries), packages


def computes_in_python(module: str) -> bool:
    package, _, rest = module.partition(".")
    return package == "torch" and rest.partition(".")[0] in _COMPUTING_MODULES


def decomposition_modules() -> list[Any]:
    return list(map(importlib.import_module, _DECOMPOSING_MODULES))


def tracing_kernels() -> list[Any]:
    """The Python that tracing runs in place of ATen's operators."""
    tables = torch_private.decomposition_table, torch_private.meta_table
    kernels = [kernel for table in tables for op, kernel in table.items() if getattr(op, "namespace", "") == "aten"]
    packets = (getattr(torch.ops.aten, name) for name in torch.ops.aten._dir)
    overloads = (getattr(packet, name) for packet in packets for name in packet._dir)
    return [*kernels, *(kernel for op in overloads for kernel in op.py_kernels.values())]


def is_own_callable_object(value: object) -> bool:
    """Whether a value is one of the few callables in PyTorch's modules that are no function, class or operator."""
    return type(value).__module__ == "typing" or isinstance(value, torch_private.HigherOrderOperator)
