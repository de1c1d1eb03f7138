"""Computes values where they are going to be copied to.

A functional graph mutates `x` as `y = copy of x; update y; ...; x = y`. If nothing needs the old `x` meanwhile, `y` can
be `x` itself, and both copies go. The same holds for a part of `x`, and for a chain of updates of a temporary.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from fusewright.fusion.alignment import keeps_alignment
from fusewright.ir import expr
from fusewright.ir.algebra.index import Index, variables
from fusewright.ir.axes import counted_axes, from_position
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Call, Definition, LoopProgram, Step, Value, is_pointwise, updated_by, values_in
from fusewright.ir.rewrite import Rewriter
from fusewright.support.trace import Trace


def write_in_place(program: LoopProgram, trace: Trace) -> LoopProgram:
    if not any(_is_kernel_update(step) for step in program.steps):
        return program
    forwarder = _Forwarder(program)
    count = -1
    while count != len(forwarder.steps):
        count = len(forwarder.steps)
        # Last first, so that a copy which has just become an update of `x` is looked at next.
        obstacles = [forwarder.forward(number) for number in reversed(list(forwarder.steps))]
    for obstacle in filter(None, obstacles):
        trace.record("fusion.txt", "fusion", obstacle.__str__)
    return replace(program, steps=tuple(forwarder.steps.values()))


def _is_kernel_update(step: Step) -> bool:
    return not isinstance(step, Call) and bool(updated_by(step))


def _copied(step: Step | None) -> Buffer | None:
    """The buffer that a step copies elements of, if that is all it does."""
    if not isinstance(step, Definition) or not is_pointwise(step) or step.value.children:
        return None
    return step.value.buffer


class _Forwarder:
    def __init__(self, program: LoopProgram) -> None:
        self.steps = dict(enumerate(program.steps))
        self._readers: dict[Value, set[int]] = defaultdict(set)
        self._writers: dict[Value, set[int]] = defaultdict(set)
        for number in self.steps:
            self._note(number, set.add)
        # A call may have returned a view of these, which would see a write that comes early.
        calls = [step for step in program.steps if isinstance(step, Call) and step.may_keep_arguments]
        self._aliased = {value for call in calls for value in call.reads}
        self._pinned: set[Value] = {*program.inputs, *program.constants, *values_in(program.outputs), *self._aliased}

    def _note(self, number: int, change: Callable[[set[int], int], None]) -> None:
        step = self.steps[number]
        for values, users in ((step.reads, self._readers), (step.writes, self._writers)):
            for value in values:
                change(users[value], number)

    def _replace(self, number: int, step: Step | None) -> None:
        self._note(number, set.discard)
        if step is None:
            del self.steps[number]
        else:
            self.steps[number] = step
            self._note(number, set.add)

    def forward(self, number: int) -> str | None:
        """Removes step `number` if it copies a whole temporary that could be computed there, or says why not."""
        copy = self.steps.get(number)
        if not isinstance(copy, Definition) or (source := _copied(copy)) is None:
            return None
        order = counted_axes(copy.value.index, source.numel)
        if source in self._pinned or not source.is_dense or order is None or {*order} != {*copy.axes}:
            return None
        if source is copy.buffer or not self._is_worth_moving(source, copy):
            return None

        def place(element: Index) -> Index:
            return element + shift if is_shift else Rewriter(from_position(order, element)).index(copy.index)

        shift = copy.index - copy.value.index
        is_shift = not variables(shift)
        if (obstacle := self._obstacle(source, number, place, is_shift)) is not None:
            return f"{source.name} is copied to {copy.buffer.name}: {obstacle}"
        self._replace(number, None)
        for user in sorted(self._readers[source] | self._writers[source]):
            self._replace(user, _moved(self.steps[user], source, copy, place))
        return None

    def _is_worth_moving(self, source: Buffer, copy: Definition) -> bool:
        """Whether moving saves a copy. What only pointwise loops touch stays in registers, and fuses better."""
        writers = [self.steps[number] for number in self._writers[source]]
        if not writers or not all(isinstance(step, Definition) or _is_kernel_update(step) for step in writers):
            return False
        first = self.steps[min(self._writers[source])]
        if len(writers) > 1:
            return is_pointwise(first)
        read_from_memory = not all(is_pointwise(self.steps[number]) for number in self._readers[source])
        is_relay = _copied(first) is not None and len(self._readers[source]) == 1
        return copy.is_update and is_pointwise(first) and (read_from_memory or is_relay)

    def _obstacle(self, source: Buffer, number: int, place: Callable[[Index], Index], is_shift: bool) -> str | None:
        copy = self.steps[number]
        start = min(self._writers[source])
        first = self.steps[start]
        users = self._readers[source] | self._writers[source]
        assert isinstance(copy, Definition) and isinstance(first, Definition)
        target = copy.buffer
        end = max(users)
        if not copy.is_update and not (is_shift and target.is_dense):
            return "their layouts differ"
        if target in self._aliased or any(start < at < number for at in self._readers[target]):
            return "the old values are still needed"
        if (
            any(start < at <= end and at != number for at in self._writers[target])
            or max(self._writers[source]) > number
        ):
            return "one is overwritten while the other is in use"
        if any(buffer is target and index != place(first.index) for buffer, index in first.loads):
            return "an element depends on others"
        if not is_shift and not all(isinstance(self.steps[at], Definition) for at in users):
            return "it is read as a tensor with its own layout"
        if any(isinstance(self.steps[at], Call) for at in users) and not keeps_alignment(target, place(0)):
            return "ATen reads it, and may need it aligned"
        return None


def _moved(step: Step, source: Buffer, copy: Definition, place: Callable[[Index], Index]) -> Step | None:
    """The step with `source` in the place that it was to be copied to, or None if that leaves nothing to do."""
    target = copy.buffer
    if not isinstance(step, Definition):
        return step.with_views(
            lambda view: replace(view, buffer=target, offset=place(view.offset)) if view.buffer is source else view
        )
    step = step.rewritten(
        Rewriter(on_load=lambda buffer, at: expr.load(target, place(at)) if buffer is source else expr.load(buffer, at))
    )
    if step.buffer is not source:
        return step
    step = replace(step, buffer=target, index=place(step.index), is_update=step.is_update or copy.is_update)
    return None if is_pointwise(step) and step.value is expr.load(target, step.index) else step
