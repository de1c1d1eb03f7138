"""Leaves an op to ATen, which raises, if eager refuses its dtypes. Tracing accepts `1 - mask`, or `&` of floats."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.ir.algebra.index import Symbolic, hint
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import HALF_TYPES
from fusewright.ir.program import leaves, map_leaves
from fusewright.lowering.table import Unsupported, aten, math_type, overloads, require
from fusewright.support import torch_private

_LOSSES = {*overloads(aten.nll_loss_forward, aten.nll_loss2d_forward)}
# Like pointwise ops, these take tensors of one element whatever their other arguments are.
_ANY_SIZE = {
    *overloads(aten.hardsigmoid, aten.hardswish, aten.gelu, aten._prelu_kernel, aten.argmax, aten.argmin),
    *overloads(aten.rsub),
    *overloads(aten._softmax, aten._safe_softmax, aten._log_softmax),
    *_LOSSES,
}
_FOR_FLOATS = {
    *overloads(aten.var, aten.var_mean, aten.std, aten.std_mean),
    *overloads(aten.native_layer_norm, aten.native_group_norm, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
}
# These need sizes that fit their other arguments, so they are tried at the example's own.
_EXAMPLE_SIZE = {
    *overloads(aten.avg_pool2d, aten.avg_pool3d, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices),
    *overloads(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, aten.im2col, aten.col2im, aten.grid_sampler_2d),
    *overloads(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d),
    *overloads(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d),
    *overloads(aten._cdist_forward, aten._pdist_forward),
}
# Each op with the dtypes that it took in a trial, so that a process pays for that once.
_accepted: set[tuple[Any, ...]] = set()


def require_eager_dtypes(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    tensors = [each for each in leaves(args) if isinstance(each, Strided)]
    dtypes = [each.dtype for each in tensors]
    # The trial runs on the CPU, whose softmax refuses a half type that a GPU's converts.
    is_on_cpu = all(each.buffer.device.type == "cpu" for each in tensors)
    if op in _FOR_FLOATS:
        first = dtypes[0]
        fit = first.is_floating_point and {*dtypes} <= {first, math_type(first)}
        require(fit, "eager refuses these dtypes")
    elif op in _EXAMPLE_SIZE:
        require(not eager_refuses(op, args, kwargs), "eager refuses these dtypes")
    elif (op in _ANY_SIZE and is_on_cpu) or (
        torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    ):
        _try_one_element(op, args, kwargs)


def unless_eager_refuses(decompositions: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Has each rewrite decline dtypes that eager refuses, which the ops that it is made of would promote."""

    def checked(op: Any, rewrite: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: NotImplemented if eager_refuses(op, args, kwargs) else rewrite(*args, **kwargs)

    # Autograd calls a backward op with dtypes that fit.
    return {op: each if "backward" in op.name() else checked(op, each) for op, each in decompositions.items()}


def eager_refuses(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tries the op on zeros of the example's sizes, unless its tensors are all of one ordinary float dtype."""
    given = [each for each in leaves((args, kwargs)) if isinstance(each, Strided | torch.Tensor)]
    tensors = [each.buffer if isinstance(each, Strided) else each for each in given]
    dtypes = [each.dtype for each in tensors]
    # The trial runs on the CPU, which lacks some kernels for half types that a GPU has.
    is_on_cpu = all(each.device.type == "cpu" for each in tensors)
    ordinary = {torch.float32, torch.float64, *(() if is_on_cpu else HALF_TYPES)}
    if (len({*dtypes}) <= 1 and {*dtypes} <= ordinary) or (op, *dtypes) in _accepted:
        return False
    try:
        with torch_private.disable_current_modes():
            call: Any = with_stand_ins((args, kwargs), torch.zeros, "cpu")
            op(*call[0], **call[1])
    except RuntimeError:
        return True
    _accepted.add((op, *dtypes))
    return False


def with_stand_ins(arguments: object, make: Callable[..., torch.Tensor], device: str) -> Any:
    """Traced or lowered arguments as the example has them, with each tensor replaced by one that `make` fills."""

    def stand_in(leaf: object) -> object:
        if isinstance(leaf, Strided):
            return make([*map(hint, leaf.sizes)], dtype=leaf.dtype, device=device)
        if isinstance(leaf, torch.Tensor):
            return make([*map(torch_private.example_of, leaf.shape)], dtype=leaf.dtype, device=device)
        if isinstance(leaf, torch.SymInt | torch.SymFloat):
            return torch_private.symbolic_parts(leaf)[2] or 0
        return hint(leaf) if isinstance(leaf, Symbolic) else leaf

    return map_leaves(stand_in, arguments)


def _try_one_element(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    def stand_in(leaf: object) -> object:
        if isinstance(leaf, Strided):
            # 0 is the only class, and 1 a valid divisor.
            return torch.full((1,) * leaf.rank, op not in _LOSSES, dtype=leaf.dtype, device="cpu")
        return 1 if isinstance(leaf, Symbolic) else leaf

    call: Any = map_leaves(stand_in, (args, kwargs))
    try:
        op(*call[0], **call[1])
    except (RuntimeError, IndexError) as error:
        raise Unsupported(f"eager refuses it: {error}") from error
