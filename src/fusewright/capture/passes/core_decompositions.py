"""Core and common ATen ops that are rewritten into ops with rules.

An op belongs here only if its rewrite keeps eager's accuracy and its checks of data, which `binary_cross_entropy`'s
and `erfc`'s, for example, would not.
"""

import functools
from typing import Any

import torch

from fusewright.lowering.table import aten, math_type
from fusewright.support import torch_private

_DECOMPOSED = (
    "hardshrink softshrink heaviside logit logit_backward logaddexp logaddexp2 sinc special_entr special_xlog1py "
    "log_sigmoid_forward log_sigmoid_backward glu_backward huber_loss "
    "huber_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss_backward "
    "addr linalg_cross trace dist norm _euclidean_dist diagonal_backward "
    "diagonal_copy expand_copy narrow_copy permute_copy squeeze_copy t_copy "
    "transpose_copy unbind_copy unfold_copy unsqueeze_copy"
)
# Beyond so many candidates eager's sorting takes less work than comparing with each.
_MOST_CANDIDATES = 32


def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    """Gives the nth chosen element the nth of the source. A source that is too short gives a bad index.

    The CPU has a rule instead, for which the host learns how many are chosen.
    """
    if (
        x.device.type == "cpu"
        or mask.dtype != torch.bool
        or source.dtype != x.dtype
        or not torch_private.statically_known_true(source.numel() > 0)
    ):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    chosen = mask.reshape(-1)
    taken = source.reshape(-1).index_select(0, torch.where(chosen, chosen.cumsum(0) - 1, 0))
    return torch.where(chosen, taken, x.reshape(-1)).view(x.shape)


def _isin(x: torch.Tensor, candidates: torch.Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    is_few = torch_private.statically_known_true(candidates.numel() <= _MOST_CANDIDATES)
    if not is_few or x.dtype != candidates.dtype or x.dtype == torch.bool:
        return NotImplemented
    found = (x.contiguous().unsqueeze(-1) == candidates.reshape(-1)).any(-1)
    return ~found if invert else found


def _batch_norm_with_update(x: torch.Tensor, *parameters: Any) -> Any:
    """The same as the form that has a rule, but for an empty reserve."""
    if x.device.type != "cpu":
        return NotImplemented
    *tensors, momentum, eps = parameters
    results = aten._native_batch_norm_legit_functional(x, *tensors, True, momentum, eps)
    return *results[:3], x.new_empty(0, dtype=torch.uint8), *results[3:]


def _weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> Any:
    """Weight normalisation. PyTorch's own rewrite takes one norm of a vector, where eager takes one of each element."""
    wide = direction.to(math_type(direction.dtype))
    others = [each for each in range(direction.dim()) if each != dim]
    norm = torch.linalg.vector_norm(wide, 2, others, keepdim=True) if others else wide.abs()
    return (wide * (length.reshape(norm.shape) / norm)).to(direction.dtype), norm.reshape(length.shape)


def _channel_shuffle(x: torch.Tensor, groups: int) -> Any:
    """Shuffles channels and keeps the memory format, as eager does and PyTorch's own rewrite does not."""
    if not torch_private.statically_known_true(x.numel() > 0):
        return NotImplemented
    shuffled = x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    return shuffled.clone(memory_format=torch_private.suggest_memory_format(x))


def _loss_of_input_shape(decomposition: Any, x: torch.Tensor, *args: Any) -> Any:
    """Rewrites a loss unless an operand would broadcast the input, which eager, working in place, refuses."""
    shapes = (each.shape for each in args if isinstance(each, torch.Tensor))
    return decomposition(x, *args) if torch.broadcast_shapes(x.shape, *shapes) == x.shape else NotImplemented


@functools.cache
def core_decompositions() -> dict[Any, Any]:
    losses = [aten.binary_cross_entropy_with_logits.default, aten.soft_margin_loss.default]
    return {
        **{
            op: functools.partial(_loss_of_input_shape, each)
            for op, each in torch_private.get_decompositions(losses).items()
        },
        **torch_private.get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split()]),
        aten.masked_scatter.default: _masked_scatter,
        aten._batch_norm_with_update_functional.default: _batch_norm_with_update,
        aten._weight_norm_interface.default: _weight_norm,
        aten.channel_shuffle.default: _channel_shuffle,
        aten.isin.Tensor_Tensor: _isin,
    }
