"""Which part of a sequence each rank holds.

`contiguous` gives rank r the r-th of as many chunks as there are ranks. `head_tail` cuts twice as many, and gives it
the r-th from the front and the r-th from the back, so that causal attention costs every rank the same.
"""

from typing import Any

import torch
import torch.distributed as dist

from fusewright.distributed.agreement import agree
from fusewright.distributed.groups import LAYOUTS, ShardingError, check_choice, check_no_tangents, process_group
from fusewright.support import torch_private

_collectives = torch_private.functional_collectives


def shard_sequence(tensor: torch.Tensor, dim: int, *, group: Any = None, layout: str = "head_tail") -> torch.Tensor:
    """This rank's part of a tensor that every rank holds whole, as a copy. It involves no communication."""
    check_choice("layout", layout, LAYOUTS)
    group = process_group(group)
    rank = dist.get_rank(group)
    ranks = dist.get_world_size(group)
    length = tensor.size(dim)
    chunks = 2 * ranks if layout == "head_tail" else ranks
    if length % chunks != 0:
        raise ShardingError(
            f"a sequence of length {length} does not divide into the {chunks} chunks that the {layout} layout needs "
            f"on {ranks} ranks: pad it to a multiple of {chunks}"
        )
    own = [rank, chunks - 1 - rank] if layout == "head_tail" else [rank]
    size = length // chunks
    return torch.cat([tensor.narrow(dim, chunk * size, size) for chunk in own], dim)


def unshard_sequence(tensor: torch.Tensor, dim: int, *, group: Any = None, layout: str = "head_tail") -> torch.Tensor:
    """The whole sequence, in order, on every rank. A shard's gradient is the sum of what all ranks pass back."""
    check_choice("layout", layout, LAYOUTS)
    group = process_group(group)
    ranks = dist.get_world_size(group)
    length = tensor.size(dim)
    dim %= tensor.dim()
    check_no_tangents(tensor)
    if layout == "head_tail" and length % 2 != 0:
        raise ShardingError(f"a head_tail shard has two equal halves, so its length cannot be {length}")
    shard = _agreed(tensor.movedim(dim, 0), group.group_name, f"unshard_sequence ({layout}, dimension {dim})")
    whole = _Gather.apply(shard, ranks, group.group_name)  # type: ignore[no-untyped-call]
    if layout == "head_tail":
        halves = whole.unflatten(0, (ranks, 2, length // 2))
        whole = torch.cat([halves[:, 0], halves[:, 1].flip(0)]).flatten(0, 1)
    ordered: torch.Tensor = whole.movedim(0, dim).contiguous()
    return ordered


@torch.library.custom_op("fusewright::agreed", mutates_args=())
def _agreed(tensor: torch.Tensor, group: str, purpose: str) -> torch.Tensor:
    """A contiguous copy, once every rank is known to hold the same shape for the same purpose."""
    agree(group, f"{purpose} on {tensor.dtype}{list(tensor.shape)}")
    return tensor.clone(memory_format=torch.contiguous_format)


_agreed.register_fake(lambda tensor, *_: tensor.new_empty(tensor.shape))
_agreed.register_autograd(lambda _, grad: (grad, None, None))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: torch.Tensor, ranks: int, group: str) -> Any:
        context.ranks = ranks
        context.group = group
        return _collectives.wait_tensor(_collectives.all_gather_into_tensor(shard, ranks, group))

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> Any:
        whole = _agreed(grad, context.group, "the backward of unshard_sequence")
        summed = _collectives.reduce_scatter_tensor(whole, "sum", context.ranks, context.group)
        return _collectives.wait_tensor(summed), None, None
