"""Answers a call whose data is not what its version was compiled for.

Either `squeeze` drops a size from data that the version keeps, or an image has outliers that bytes cannot hold.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.host.ir import CallAten, HostProgram
from fusewright.lowering.integer.rules import OUTLIERS
from fusewright.lowering.preconditions import RANK_FROM_DATA


def _asks_for_it(message: str) -> bool:
    return RANK_FROM_DATA in message or OUTLIERS in message


def may_start_again(host: HostProgram) -> bool:
    """Whether the program has a check for that, from lowering or from `capture/export/squeezes.py`."""
    texts: list[object] = []
    for instruction in host.walk():
        texts += instruction.args if isinstance(instruction, CallAten) else ()
        texts += (check.message for check in getattr(instruction, "checks", ()))
    return any(isinstance(each, str) and _asks_for_it(each) for each in texts)


def or_else_unfused(
    compiled: Callable[[], list[Any]], unfused: Callable[[], list[Any]], updated: Sequence[torch.Tensor]
) -> list[Any]:
    """Starts the call again op by op if such a check fails, with the `updated` tensors as they were."""
    before = [each.clone() for each in updated]
    try:
        return compiled()
    except RuntimeError as error:
        if not _asks_for_it(str(error)):
            raise
    for tensor, values in zip(updated, before, strict=True):
        tensor.copy_(values)
    return unfused()
