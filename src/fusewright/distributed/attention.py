"""`ring_attention`: checks its arguments and brings them to the operator's form. Dynamo traces this."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusewright.distributed import ops
from fusewright.distributed.groups import LAYOUTS, ShardingError, check_choice, check_no_tangents, process_group


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    layout: str = "head_tail",
) -> Tensor:
    """This rank's shard of `scaled_dot_product_attention` over the whole sequence.

    Each argument is this rank's shard, `[batch, head, position, depth]`, as `shard_sequence` cuts it for `layout`.
    Keys and values may have fewer heads than queries. Every rank of the group must make the same call.
    """
    check_choice("layout", layout, LAYOUTS)
    group = process_group(group)
    return attend(q, k, v, group.group_name, dist.get_world_size(group), is_causal, scale, layout, "ring")


def attend(
    q: Tensor, k: Tensor, v: Tensor, group: str, ranks: int, is_causal: bool, scale: Any, layout: str, exchange: str
) -> Tensor:
    """Checks the shards, brings them to four dimensions, and calls the operator. `group` is the group's name."""
    if isinstance(q, DTensor) or isinstance(k, DTensor) or isinstance(v, DTensor):
        local = attend(*_local_heads(q, k, v), group, ranks, is_causal, scale, layout, exchange)
        like: Any = q
        return DTensor.from_local(local, like.device_mesh, like.placements, run_check=False)
    if torch.is_autocast_enabled(q.device.type):
        narrow = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(narrow) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))
    _check(q, k, v, is_causal)
    check_no_tangents(q, k, v)
    if is_causal and layout == "head_tail" and ranks > 1 and q.size(-2) % 2 != 0:
        raise ShardingError(
            f"a head_tail shard has two equal halves, so its length cannot be {q.size(-2)}: "
            f"the whole length must divide by {2 * ranks}"
        )
    leading = q.shape[:-3]
    operands = [_four_dimensions(x, leading) for x in (q, k, v)]
    result, _, ticket = ops.sharded_attention(*operands, group, bool(is_causal), scale, layout, exchange)
    if torch.compiler.is_compiling():
        ops.keep(ticket)
    shaped: Tensor = result if q.dim() == 4 else result.reshape(*q.shape[:-1], v.size(-1))
    return shaped


def _check(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> None:
    fault = None
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype or not q.device == k.device == v.device:
        fault = "query, key and value must have one floating dtype and one device"
    elif q.dim() < 2 or not q.dim() == k.dim() == v.dim():
        fault = "query, key and value must all be [..., position, depth]"
    elif k.shape[:-1] != v.shape[:-1] or q.size(-1) != k.size(-1):
        fault = "key must match query in depth, and value in all else"
    elif any(own != 1 and own != wanted for own, wanted in zip(k.shape[:-3], q.shape[:-3], strict=True)):
        fault = "query and key differ in batch size"
    elif q.dim() > 2 and (k.size(-3) == 0 or q.size(-3) % k.size(-3) != 0):
        fault = "the heads of key must divide those of query"
    elif is_causal and q.size(-2) != k.size(-2):
        fault = "causal attention over shards needs as many queries as keys"
    elif k.size(-2) == 0 and q.size(-2) != 0:
        fault = "there are no keys"
    if fault is not None:
        given = ", ".join([f"{x.dtype}{list(x.shape)} on {x.device}" for x in (q, k, v)])
        raise ShardingError(f"{fault}, but got {given}")


def _four_dimensions(x: Tensor, leading: torch.Size) -> Tensor:
    if x.dim() < 4:
        return x[None] if x.dim() == 3 else x[None, None]
    if x.shape[:-3] != leading:
        x = x.expand(*leading, *x.shape[-3:])
    return x.flatten(0, -4)


def _local_heads(*tensors: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The local tensors of a query, key and value that are DTensors.

    Under tensor parallelism each rank has whole heads, or whole samples, and attends to those alone.
    """
    q, k, v = tensors
    if not all(isinstance(x, DTensor) and x.placements == q.placements for x in tensors):
        raise ShardingError("query, key and value must all be DTensors with the same placements, or none of them")
    for mesh_dim, placement in enumerate(q.placements):
        dims = [dim for dim in range(q.dim() - 2) if placement.is_shard(dim)]
        is_even = all(x.size(dim) % q.device_mesh.size(mesh_dim) == 0 for dim in dims for x in tensors)
        if not placement.is_replicate() and not (dims and is_even):
            raise ShardingError(f"a DTensor must be replicated, or evenly sharded by batch or head, not {placement}")
    return q.to_local(), k.to_local(), v.to_local()
