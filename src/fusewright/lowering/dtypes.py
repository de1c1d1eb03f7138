"""Leaves an op to ATen, which raises, if eager refuses its dtypes. Tracing accepts `1 - mask`, or `&` of floats."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.ir.algebra.index import Symbolic
from fusewright.ir.buffer import Strided
from fusewright.ir.program import leaves, map_leaves
from fusewright.lowering.table import Unsupported, aten, math_type, overloads, require

_LOSSES = {*overloads(aten.nll_loss_forward, aten.nll_loss2d_forward)}
# Like pointwise ops, these take tensors of one element whatever their other arguments are.
_ANY_SIZE = {
    *overloads(aten.hardsigmoid, aten.hardswish, aten.gelu, aten._prelu_kernel, aten.argmax, aten.argmin),
    *overloads(aten._softmax, aten._safe_softmax, aten._log_softmax),
    *_LOSSES,
}
_FOR_FLOATS = {
    *overloads(aten.var, aten.var_mean, aten.std, aten.std_mean),
    *overloads(aten.native_layer_norm, aten.native_group_norm, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
}


def require_eager_dtypes(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    tensors = [each for each in leaves(args) if isinstance(each, Strided)]
    dtypes = [each.dtype for each in tensors]
    # The trial runs on the CPU, whose softmax refuses a half type that a GPU's converts.
    is_on_cpu = all(each.buffer.device.type == "cpu" for each in tensors)
    if op in _FOR_FLOATS:
        first = dtypes[0]
        fit = first.is_floating_point and {*dtypes} <= {first, math_type(first)}
        require(fit, "eager refuses these dtypes")
    elif (op in _ANY_SIZE and is_on_cpu) or (
        torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    ):
        _try_one_element(op, args, kwargs)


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
