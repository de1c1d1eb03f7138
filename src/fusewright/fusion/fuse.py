"""Sorts definitions into groups, greedily and in program order, and keeps the groups in a valid order."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias

from fusewright.fusion.build import build_kernel
from fusewright.fusion.epilogue import EpilogueGroup
from fusewright.fusion.group import Group, Refusal
from fusewright.ir.alike import OnceForAlike
from fusewright.ir.buffer import Buffer
from fusewright.ir.collective import gives_arrivals
from fusewright.ir.ordered import Ordered
from fusewright.ir.program import Call, Definition, LoopProgram, Step, Value, values_in
from fusewright.ir.rounded_image import RoundedImage
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.ir.routines.compaction import Listing
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.paged import Paged
from fusewright.ir.routines.selection import Selection
from fusewright.ir.steps import FusedStep
from fusewright.support.trace import Trace

# How far back to look for a sibling or to move a kernel. It bounds the work per definition.
_REACH = 8

_Content: TypeAlias = Group | Attention | AttentionBackward | Selection | Listing | Paged | Ordered | Call


@dataclass(eq=False)
class _Slot:
    content: _Content
    position: int
    first: Step
    joined: list[tuple[Definition, bool]] = field(default_factory=list)  # each with whether it came as a cousin
    needs: set[_Slot] = field(default_factory=set)


def fuse(program: LoopProgram, trace: Trace) -> list[FusedStep]:
    fuser = _Fuser(trace)
    for step in program.steps:
        fuser.add(step)
    returned = set(values_in(program.outputs))
    steps: list[FusedStep] = []
    kernels = OnceForAlike()
    for slot in fuser.slots:
        if isinstance(slot.content, Group):
            members = slot.content.members
            escaping = [each for each in members if each in returned or fuser.readers[each].keys() - {slot}]
            # A group has loop variables of its own, but follows from the steps that it was made of.
            given = slot.first, slot.joined, escaping
            steps.append(kernels.result(given, functools.partial(_kernel_of, slot.content, set(escaping))))
        else:
            steps.append(slot.content)
    return steps


def _kernel_of(group: Group, escaping: set[Buffer]) -> FusedStep:
    return group.build(escaping) if isinstance(group, EpilogueGroup) else build_kernel(group, escaping)


def _content(step: Step) -> _Content:
    if isinstance(step, Definition) and not isinstance(step, Ordered):
        return Group(step)
    return EpilogueGroup(step) if isinstance(step, Contraction) else step


class _Fuser:
    def __init__(self, trace: Trace) -> None:
        self.slots: list[_Slot] = []
        self.readers: dict[Value, dict[_Slot, None]] = defaultdict(dict)
        self._writer: dict[Value, _Slot] = {}
        self._barrier = -1
        self._arriving: set[Value] = set()
        self._trace = trace

    def add(self, step: Step) -> None:
        reads = step.reads
        needs = {self._writer[value] for value in (*reads, *step.writes) if value in self._writer}
        needs.update(reader for value in step.writes for reader in self.readers[value])
        # The first reader of a collective's result joins no earlier kernel, which can then run while it travels.
        if gives_arrivals(step):
            self._arriving.update(step.writes)
        elif not self._arriving.isdisjoint(reads):
            self._arriving.difference_update(reads)
            self._barrier = len(self.slots)
        slot = self._join(step, needs) if isinstance(step, Definition) and not isinstance(step, Ordered) else None
        if slot is None and isinstance(step, RoundedImage):
            for each in step.in_two_passes():
                self.add(each)
            return
        if slot is None:
            slot = _Slot(_content(step), len(self.slots), step)
            self.slots.append(slot)
        # Nothing moves above a call that learns or asserts a size, or may have effects of its own.
        if isinstance(step, Call) and (step.bindings or step.may_keep_arguments or not values_in(step.results)):
            self._barrier = slot.position
        slot.needs |= needs - {slot}
        for value in reads:
            self.readers[value][slot] = None
        for value in step.writes:
            self._writer[value] = slot

    def _join(self, definition: Definition, needs: set[_Slot]) -> _Slot | None:
        reads = definition.reads
        producers = {self._writer[value] for value in reads if value in self._writer}
        siblings = [slot for slot in self.slots[-_REACH:] if any(slot in self.readers[value] for value in reads)]
        candidates = [*sorted(producers, key=lambda slot: -slot.position), *reversed(siblings)]
        for slot in dict.fromkeys([*candidates, *self._cousins(definition, producers)]):
            if not isinstance(slot.content, EpilogueGroup if isinstance(definition, RoundedImage) else Group):
                continue
            is_cousin = slot not in candidates
            try:
                hoisted = self._must_precede(slot, needs)
                slot.content.join(definition, is_cousin=is_cousin)
            except Refusal as refusal:
                self._record(definition, "does not join", slot.content, f": {refusal}")
                continue
            self._record(definition, "joins", slot.content, "")
            slot.joined.append((definition, is_cousin))
            self._hoist(hoisted, slot)
            return slot
        return None

    def _cousins(self, definition: Definition, producers: set[_Slot]) -> list[_Slot]:
        """Kernels that the second step of a split reduction may join: those that read its first step's kernel too."""
        is_second_step = definition.combine is not None and definition.value.buffer is not None
        if not is_second_step or [type(each.content) for each in producers] != [Group]:
            return []
        return [slot for slot in reversed(self.slots[-_REACH:]) if slot.needs >= producers]

    def _record(self, definition: Definition, verb: str, group: Group, reason: str) -> None:
        first = next(iter(group.members))
        self._trace.record(
            "fusion.txt", "fusion", lambda: f"{definition.buffer.name} {verb} the kernel of {first.name}{reason}"
        )

    def _must_precede(self, slot: _Slot, needs: set[_Slot]) -> set[_Slot]:
        """The later kernels that would have to move above `slot` for it to satisfy `needs`."""
        if slot.position < self._barrier:
            raise Refusal("a call with effects lies between them")
        later = {other for other in needs if other.position > slot.position}
        pending = list(later)
        while pending:
            other = pending.pop()
            if slot in other.needs:
                raise Refusal("it also needs something computed from that kernel's results")
            if isinstance(other.content, Call) or other.position > slot.position + _REACH:
                raise Refusal("it also needs something computed later")
            found = {each for each in other.needs if each.position > slot.position} - later
            later |= found
            pending += found
        return later

    def _hoist(self, hoisted: set[_Slot], above: _Slot) -> None:
        start, stop = above.position, max((slot.position + 1 for slot in hoisted), default=0)
        for position, slot in enumerate(sorted(self.slots[start:stop], key=lambda slot: slot not in hoisted), start):
            self.slots[position] = slot
            slot.position = position
