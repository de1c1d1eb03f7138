"""Checks of the arguments that every public function shares. Dynamo traces these."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh

from fusewright.support.errors import FusewrightError, OptionError

LAYOUTS = ("head_tail", "contiguous")
EXCHANGES = ("ring", "all_gather")


class ShardingError(FusewrightError, ValueError):
    """Tensors or arguments that cannot be split over ranks as asked."""


def process_group(group: Any) -> Any:
    """The process group that None, a one-dimensional device mesh or a process group stands for."""
    if not dist.is_initialized():
        raise ShardingError("context parallelism needs torch.distributed.init_process_group to be called first")
    if group is None:
        return dist.group.WORLD
    if isinstance(group, DeviceMesh):
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ShardingError(f"group must be a process group that has this rank in it, or a device mesh, not {group}")
    return group


def check_choice(what: str, choice: str, known: tuple[str, ...]) -> None:
    if choice not in known:
        raise OptionError(f"unknown {what} {choice!r}; the known ones are {', '.join(known)}")


def check_no_tangents(*tensors: Tensor) -> None:
    """Refuses forward-mode derivatives, since PyTorch takes that of a custom operator for zero."""
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise ShardingError("context parallelism has no forward-mode derivatives, such as jvp: use backward")
