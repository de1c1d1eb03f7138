"""Has the ranks compare what they are about to do, before any message whose size depends on it.

They do so from host to host. To read the answer off a GPU, they would first have to wait for all that is queued there.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from fusewright.ir.collective import Collective
from fusewright.runtime.collectives import CollectiveError, InFlight, find_group
from fusewright.support import torch_private

_MESSAGE_BYTES = 384
_counters: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def agree(group_name: str, intent: str) -> int:
    """Raises on every rank unless all have the same intent. Returns this agreement's number, the same on all."""
    group = find_group(group_name)
    number = next(_counters.setdefault(group, itertools.count()))
    if group.size() > 1:
        message = intent.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        has_cpu = torch_private.serves_cpu(group)
        for rank, theirs in enumerate(_gather(group, message) if has_cpu else _gather_in_store(group, message, number)):
            if theirs != message:
                other = theirs.decode(errors="replace").strip()
                raise CollectiveError(
                    f"ranks disagree: rank {group.rank()} runs {intent}, but rank {rank} runs {other}"
                )
    return number


def _gather(group: Any, message: bytes) -> list[bytes]:
    own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
    everyone = own.repeat(group.size(), 1)
    InFlight(Collective("all_gather", group.group_name), [own], [everyone]).wait()
    return [row.tobytes() for row in everyone.numpy()]


def _gather_in_store(group: Any, message: bytes, number: int) -> list[bytes]:
    """Exchanges the messages through the group's store, for a group that has only a backend such as NCCL."""
    store = group.get_group_store()

    def key(number: int, rank: int) -> str:
        return f"fusewright/agreement/{number}/{rank}"

    try:
        store.set(key(number, group.rank()), message)
        messages: list[bytes] = store.multi_get([key(number, rank) for rank in range(group.size())])
        # Every rank has come this far, so none still reads the messages before.
        store.delete_key(key(number - 1, group.rank()))
    except RuntimeError as error:
        raise CollectiveError(
            f"rank {group.rank()} of {group.size()} did not hear from all the others. One may have died, or be "
            f"running other collectives. The store says: {error}"
        ) from error
    return messages
