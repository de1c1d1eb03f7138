"""Answers a call in which `squeeze` drops a size from data, although the version was compiled for its keeping it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.host.ir import CallAten, HostProgram
from fusewright.lowering.preconditions import RANK_FROM_DATA


def may_meet_other_rank(host: HostProgram) -> bool:
    """Whether the program has a check for that, from lowering or from `capture/export/squeezes.py`."""
    texts: list[object] = []
    for instruction in host.walk():
        texts += instruction.args if isinstance(instruction, CallAten) else ()
        texts += (check.message for check in getattr(instruction, "checks", ()))
    return any(isinstance(each, str) and RANK_FROM_DATA in each for each in texts)


def or_else_unfused(
    compiled: Callable[[], list[Any]], unfused: Callable[[], list[Any]], updated: Sequence[torch.Tensor]
) -> list[Any]:
    """Starts the call again op by op if such a check fails, with the `updated` tensors as they were."""
    before = [each.clone() for each in updated]
    try:
        return compiled()
    except RuntimeError as error:
        if RANK_FROM_DATA not in str(error):
            raise
    for tensor, values in zip(updated, before, strict=True):
        tensor.copy_(values)
    return unfused()
