"""One rank's view of a sharded attention: which of its queries see which keys of another rank."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from fusewright.distributed.agreement import agree
from fusewright.ir.algebra.arith import floor_div
from fusewright.ir.collective import Collective, Kind
from fusewright.runtime.collectives import CollectiveError, find_group


class Part(Enum):
    """A part of a rank's shard: all of it, or one half under the `head_tail` layout."""

    ALL = auto()
    HEAD = auto()
    TAIL = auto()


class Pairing(NamedTuple):
    """Queries that see all of some keys, with no mask."""

    queries: Part
    keys: Part


class Run(NamedTuple):
    """Consecutive steps of the ring that do the same work. The keys of the ring's last step are not passed on."""

    pairing: Pairing | None
    passes_on: bool
    steps: int


@dataclass(frozen=True)
class Plan:
    """The settings of one sharded attention, and this rank's place in its group."""

    group: str
    rank: int
    ranks: int
    is_causal: bool
    scale: float
    layout: str
    exchange: str

    @classmethod
    def of(cls, depth: int, group: str, is_causal: bool, scale: float | None, layout: str, exchange: str) -> "Plan":
        found = find_group(group)
        scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
        return cls(group, found.rank(), found.size(), is_causal, scale, layout, exchange)

    @property
    def is_halved(self) -> bool:
        return self.is_causal and self.layout == "head_tail"

    def pairing_with(self, other: int) -> Pairing | None:
        """Which of this rank's queries see which keys of another rank, or None if they see none."""
        if self.is_halved:
            return Pairing(Part.ALL, Part.HEAD) if other < self.rank else Pairing(Part.TAIL, Part.ALL)
        return None if self.is_causal and other > self.rank else Pairing(Part.ALL, Part.ALL)

    @property
    def runs(self) -> list[Run]:
        """The ring's steps after the rank's own block. There are at most three runs, however many ranks there are."""
        steps = [(self.pairing_with((self.rank - n) % self.ranks), n < self.ranks - 1) for n in range(1, self.ranks)]
        return [Run(*step, len(list(equal))) for step, equal in itertools.groupby(steps)]

    def collective(self, kind: Kind) -> Collective:
        return Collective(kind, self.group, "sum" if kind == "reduce_scatter" else None, is_agreed=True)

    def received_sizes(self, kind: Kind, sent: Sequence[Any]) -> tuple[Any, ...]:
        rows = {"all_gather": sent[0] * self.ranks, "reduce_scatter": floor_div(sent[0], self.ranks)}
        return rows.get(kind, sent[0]), *sent[1:]

    def __repr__(self) -> str:
        return f"{'causal ' * self.is_causal}attention ({self.layout}, {self.exchange}, scale {self.scale})"


def agree_on(
    plan: Plan, device: torch.device, dtype: torch.dtype, shapes: Sequence[Sequence[int]], ticket: torch.Tensor | None
) -> torch.Tensor:
    """Checks that all ranks run the same attention. The ticket that forward gets tells one backward from another."""
    group = find_group(plan.group)
    if (group.rank(), group.size()) != (plan.rank, plan.ranks):
        raise CollectiveError(
            f"a graph compiled for rank {plan.rank} of {plan.ranks} runs on rank {group.rank()} of {group.size()}: "
            "call torch.compiler.reset() after replacing a process group"
        )
    direction = "forward" if ticket is None else f"backward of call {int(ticket)}"
    query, key, value = map(list, shapes)
    intent = f"the {direction} of {plan} on {device.type} {dtype} query {query}, key {key} and value {value}"
    return torch.tensor(agree(plan.group, intent), device="cpu")
