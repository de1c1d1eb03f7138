"""Starts collectives and waits for them, for the interpreter and native host code alike."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fusewright.ir.collective import Collective
from fusewright.support import torch_private
from fusewright.support.errors import FusewrightError

_counters: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


class CollectiveError(FusewrightError):
    """Ranks disagree, or one of them is gone."""


def find_group(name: str) -> Any:
    try:
        return torch_private.resolve_process_group(name)
    except RuntimeError as error:
        raise CollectiveError(f"there is no process group named {name!r}: was it destroyed?") from error


class InFlight:
    """A collective that has started. Until `wait` returns, another thread or device may be using its tensors."""

    def __init__(
        self,
        collective: Collective,
        sources: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor],
        splits: Sequence[Sequence[int]] = (),
    ) -> None:
        self._collective = collective
        self._group = find_group(collective.group)
        self._claim: str | None = None
        pairs = list(zip(sources or targets, targets, strict=True))
        with self._explaining_failure():
            if not collective.is_agreed:
                self._compare_with_other_ranks([source for source, _ in pairs])
            if len(pairs) > 1 and not collective.is_agreed:
                self._works = [self._start_coalesced([*sources], [*targets])]
            else:
                self._works = [self._start(source, target, splits) for source, target in pairs]

    def wait(self) -> None:
        with self._explaining_failure():
            for work in self._works:
                work.wait()
            if self._claim is not None:
                self._group.get_group_store().delete_key(self._claim)
        self._works.clear()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except CollectiveError:
            raise
        except RuntimeError as error:
            raise CollectiveError(
                f"{self._collective} failed on rank {self._group.rank()} of {self._group.size()}. Another rank may "
                f"have died, or be running other collectives. The backend says: {error}"
            ) from error

    def _start(self, source: torch.Tensor, target: torch.Tensor, splits: Sequence[Sequence[int]]) -> Any:
        group = self._group
        option = self._collective.option
        how: dict[str, Any] = {"group": group, "async_op": True}
        flat = target.view(-1), source.view(-1)
        match self._collective.kind:
            case "all_reduce":
                return dist.all_reduce(target, _reduction(self._collective), **how)
            case "broadcast":
                return dist.broadcast(target, group_src=int(option or 0), **how)
            case "all_gather":
                return _renamed("all_gather_single", "all_gather_into_tensor")(*flat, **how)
            case "reduce_scatter":
                return _renamed("reduce_scatter_single", "reduce_scatter_tensor")(
                    *flat, _reduction(self._collective), **how
                )
            case "all_to_all":
                received, sent = map(list, splits)
                return dist.all_to_all_single(target, source, received, sent, **how)
            case "rotate":
                received = [0] * group.size()
                sent = [0] * group.size()
                received[group.rank() - 1] = source.numel()
                sent[(group.rank() + 1) % group.size()] = source.numel()
                return dist.all_to_all_single(*flat, received, sent, **how)

    def _start_coalesced(self, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> Any:
        """Starts the collective with one message for all tensors, as a rank that runs in eager would."""
        group = self._group
        kind = self._collective.kind
        if kind == "all_gather":
            return group.allgather_into_tensor_coalesced(targets, sources)
        options: Any = (
            dist.distributed_c10d.AllreduceCoalescedOptions() if kind == "all_reduce" else dist.ReduceScatterOptions()
        )
        options.reduceOp = _reduction(self._collective)
        if kind == "all_reduce":
            return group.allreduce_coalesced(targets, options)
        return group.reduce_scatter_tensor_coalesced(targets, sources, options)

    def _compare_with_other_ranks(self, sources: Sequence[torch.Tensor]) -> None:
        """Raises if another rank runs a different collective at this point.

        Gloo aborts the process, or returns garbage, when ranks disagree. So the first to arrive leaves a note.

        The note goes through the store and nobody waits for one, so a rank that runs in eager can still take part.
        """
        group = self._group
        if not sources or (started := torch_private.gloo_operations(group, sources[0].device)) is None:
            return
        # Either count alone can drift apart between ranks that agree, and would then pair unrelated collectives.
        key = f"fusewright/{started}/{next(_counters.setdefault(group, itertools.count()))}"
        is_ragged = self._collective.kind == "all_to_all"
        amounts = (f"rows of {x.shape[1:].numel()}" if is_ragged else x.numel() for x in sources)
        what = " and ".join(f"{amount} {x.dtype}" for amount, x in zip(amounts, sources, strict=True))
        own = f"rank {group.rank()} runs {self._collective} on {what}"
        first = group.get_group_store().compare_set(key, "", own).decode()
        if first == own:
            self._claim = key
        elif first.partition(" runs ")[2] != own.partition(" runs ")[2]:
            raise CollectiveError(f"ranks disagree on a collective: {first}, but {own}")


def _reduction(collective: Collective) -> Any:
    return getattr(dist.ReduceOp, str(collective.option).upper())


def _renamed(new: str, old: str) -> Any:
    return getattr(dist, new, None) or getattr(dist, old)
