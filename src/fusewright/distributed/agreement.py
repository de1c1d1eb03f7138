"""Has the ranks compare what they are about to do, before any message whose size depends on it."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from fusewright.host.collectives import CollectiveError, InFlight, find_group
from fusewright.ir.collective import Collective

_MESSAGE_BYTES = 384
_counters: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def agree(group_name: str, device: torch.device, intent: str) -> int:
    """Raises on every rank unless all have the same intent. Returns a number that all give to this agreement."""
    group = find_group(group_name)
    if group.size() > 1:
        message = intent.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
        everyone = own.repeat(group.size(), 1)
        InFlight(Collective("all_gather", group_name), [own], [everyone]).wait()
        for rank, row in enumerate(everyone.cpu().numpy()):
            if (theirs := row.tobytes()) != message:
                other = theirs.decode(errors="replace").strip()
                raise CollectiveError(
                    f"ranks disagree: rank {group.rank()} runs {intent}, but rank {rank} runs {other}"
                )
    return next(_counters.setdefault(group, itertools.count()))
