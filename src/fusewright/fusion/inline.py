"""Decides for each definition between storing it and recomputing it where it is read."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fusewright.fusion.alignment import keeps_alignment
from fusewright.ir import expr, ops
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import (
    Compound,
    Index,
    IndexOp,
    Var,
    atoms,
    coefficient,
    hint,
    variables,
    written_length,
)
from fusewright.ir.axes import counted_axes, from_position
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.origin import Origin, merge_origins
from fusewright.ir.program import Call, Definition, LoopProgram, Step, Value, updated_by, values_in
from fusewright.ir.rewrite import Rewriter
from fusewright.support.trace import Trace

# Bounding an expression keeps the pass linear. A longer chain is stored, and then fused in registers.
_MOST_NODES = 64
# Reshapes, pads and gathers add no node, but each nests its reader's index in its own, often more than once.
_LONGEST_INDEX = 64
# Costs are in simple vector instructions per element.
_COST_PER_BYTE_READ = 0.5
_COST_PER_BYTE_WRITTEN = 1.0
_STRIDED_READ_PENALTY = 4
# A reader in another order transposes each load. Beyond so many, it is cheaper to transpose the stored result.
_MOST_TILED_LOADS = 3
# A tensor that is broadcast this many times, such as a norm's weight, comes from cache.
_READS_THAT_STAY_CACHED = 64
_CACHED_READ_DISCOUNT = 0.25


@dataclass(frozen=True)
class Prices:
    """The costs that differ between devices. `launch` is that of a kernel which would not otherwise run."""

    instruction: float = 1
    launch: float = 0


def inline(program: LoopProgram, trace: Trace, prices: Callable[[torch.device], Prices]) -> LoopProgram:
    return replace(program, steps=tuple(_Inliner(program, trace, prices).run()))


def _element_cost(definition: Definition, prices: Prices) -> float:
    total = 0.0
    for node in expr.walk([definition.value]):
        if node.buffer is None:
            total += ops.cost(node.op) * prices.instruction
        elif variables(node.index) >= {*definition.axes[-1:]}:
            adjacent = not definition.axes or coefficient(node.index, definition.axes[-1]) in (1, None)
            cached = hint(node.buffer.numel) * _READS_THAT_STAY_CACHED <= hint(definition.buffer.numel)
            factor = _STRIDED_READ_PENALTY if not adjacent else _CACHED_READ_DISCOUNT if cached else 1
            total += node.dtype.itemsize * _COST_PER_BYTE_READ * factor
    return total


def _gathers_across(definition: Definition) -> bool:
    """Whether its loads suit vectors along its last axis, but are too many or too irregular to tile along others."""
    indices = [index for _, index in definition.loads]
    if not definition.axes:
        return False
    if sum(_is_run_of_a_matrix(index, definition.axes) for index in indices) > _MOST_TILED_LOADS:
        return True
    if any(coefficient(index, definition.axes[-1]) not in (0, 1) for index in indices):
        return False
    return sum(any(coefficient(index, axis) is None for axis in definition.axes) for index in indices) > 1


def _is_run_of_a_matrix(index: Index, axes: tuple[Var, ...]) -> bool:
    """Whether a load takes each or every other element of a row, and another row at each outer point."""
    return coefficient(index, axes[-1]) in (1, 2) and not variables(index).isdisjoint(axes[:-1])


def _repeats_elements(definition: Definition) -> bool:
    """Whether a load divides its last axis, as where each channel takes the mean of its group."""
    return any(
        isinstance(atom, Compound)
        and atom.function is IndexOp.FLOOR_DIV
        and not atom.variables.isdisjoint(definition.axes[-1:])
        for _, index in definition.loads
        for atom in atoms(index)
    )


def _reads_along(reader: Definition, index: Index) -> bool:
    return bool(reader.axes) and coefficient(index, reader.axes[-1]) == 1


def _reads_across(reader: Definition, index: Index) -> bool:
    return bool(reader.axes) and not reader.reduced and coefficient(index, reader.axes[-1]) not in (None, 0, 1)


def _at_position(axes: tuple[Var, ...], position: Index) -> Rewriter:
    return Rewriter(from_position(axes, position))


class _Inliner:
    def __init__(self, program: LoopProgram, trace: Trace, prices: Callable[[torch.device], Prices]) -> None:
        self._steps = program.steps
        self._trace = trace
        self._prices = prices
        self._defined = {step.buffer for step in program.steps if isinstance(step, Definition)}
        self._uses: dict[Buffer, list[tuple[int, Definition, Index]]] = defaultdict(list)
        self._in_memory: set[Value] = set()
        self._needs_own_storage: set[Value] = set(values_in(program.outputs))
        self._read_by_aten: set[Value] = set()
        self._maybe_unaligned: set[Value] = {*program.inputs, *program.constants}
        self._updates: dict[Value, list[int]] = defaultdict(list)
        for number, step in enumerate(program.steps):
            if isinstance(step, Definition):
                for buffer, index in step.loads:
                    self._uses[buffer].append((number, step, index))
            elif isinstance(step, Call):
                (self._needs_own_storage if step.may_keep_arguments else self._in_memory).update(step.reads)
                self._read_by_aten.update(step.reads)
                self._maybe_unaligned.update(values_in(step.results) if step.may_keep_arguments else ())
            else:
                self._in_memory.update(step.reads)
            for value in updated_by(step):
                self._updates[value].append(number)
        self._needs_own_storage.update(self._updates)
        self._inlined: dict[Buffer, Definition] = {}
        self._aliases: dict[Buffer, tuple[Buffer, Index]] = {}
        self._stored: dict[object, Buffer] = {}
        self._canonical_vars: dict[tuple[int, Index], Var] = {}
        # Alike layers share their indices, so a rewriter that is used again has little left to work out.
        self._at_position = functools.cache(_at_position)
        self._canonical: dict[tuple[Var, ...], tuple[Rewriter, tuple[Var, ...]]] = {}

    def run(self) -> list[Step]:
        steps: list[Step] = []
        for number, step in enumerate(self._steps):
            if not isinstance(step, Definition):
                steps.append(step.with_views(self._unalias))
                continue
            definition = self._expand(step)
            if not self._eliminate(definition, number):
                steps.append(definition)
        return steps

    def _unalias(self, leaf: Strided) -> Strided:
        if leaf.buffer not in self._aliases:
            return leaf
        buffer, offset = self._aliases[leaf.buffer]
        return Strided(buffer, leaf.sizes, leaf.strides, leaf.offset + offset)

    def _expand(self, definition: Definition) -> Definition:
        origins: list[tuple[Origin, ...]] = []

        def on_load(buffer: Buffer, index: Index) -> Expr:
            if buffer in self._aliases:
                return expr.load(self._aliases[buffer][0], index + self._aliases[buffer][1])
            if (producer := self._inlined.get(buffer)) is None:
                return expr.load(buffer, index)
            origins.append(producer.origins)
            return self._at_position(producer.axes, index).expr(producer.value)

        expanded = definition.rewritten(Rewriter(on_load=on_load))
        return replace(expanded, origins=merge_origins(*origins, definition.origins))

    def _is_overwritten(self, definition: Definition, after: int, until: int) -> bool:
        return any(after < at <= until for value in definition.reads for at in self._updates.get(value, ()))

    def _eliminate(self, definition: Definition, number: int) -> bool:
        buffer = definition.buffer
        if buffer in self._needs_own_storage or not buffer.is_dense or type(definition) is not Definition:
            return False
        reads_updated = self._is_overwritten(definition, number, len(self._steps))
        key = None if reads_updated else self._key(definition)
        if key is not None and (alias := self._equal_to(definition, key)) is not None:
            self._aliases[buffer] = alias
            return True
        if definition.is_elementwise and buffer not in self._in_memory:
            reason = self._reason_to_store(definition, number)
            if reason is None:
                self._inlined[buffer] = definition
                return True
            self._trace.record("fusion.txt", "fusion", lambda: f"{buffer.name} is not inlined: {reason}")
        if key is not None:
            self._stored[key] = buffer
        return False

    def _key(self, definition: Definition) -> object:
        """Equal for definitions of equal values, whichever loop variables they use."""
        own = definition.axes + definition.reduced
        if own not in self._canonical:
            shared = tuple(
                self._canonical_vars.setdefault((at, var.extent), Var(var.extent)) for at, var in enumerate(own)
            )
            self._canonical[own] = Rewriter(dict(zip(own, shared, strict=True))), shared
        rewriter, shared = self._canonical[own]
        value = rewriter.expr(definition.value)
        storage = definition.buffer.device, definition.buffer.rounding
        return value, storage, definition.combine, len(definition.axes), shared

    def _equal_to(self, definition: Definition, key: object) -> tuple[Buffer, Index] | None:
        """Memory that already holds these values: the source of a plain copy, or an equal definition."""
        value = definition.value
        if definition.is_elementwise and value.buffer is not None:
            offset = value.index - definition.index
            if not variables(offset) and not value.children:
                is_aligned = value.buffer not in self._maybe_unaligned and keeps_alignment(value.buffer, offset)
                if is_aligned or definition.buffer not in self._read_by_aten:
                    return value.buffer, offset
        twin = self._stored.get(key)
        return None if twin is None else (twin, 0)

    def _reason_to_store(self, definition: Definition, number: int) -> str | None:
        uses = self._uses[definition.buffer]
        numel = definition.buffer.numel
        if self._is_overwritten(definition, number, max((at for at, _, _ in uses), default=0)):
            return "an input is overwritten before its last use"
        nodes = list(expr.walk([definition.value]))
        if len(nodes) > _MOST_NODES:
            return "its expression is long"
        if any(written_length(node.index) > _LONGEST_INDEX for node in nodes):
            return "an index in it is long"
        if expr.can_fault([definition.value]) and all(counted_axes(at, numel) is None for _, _, at in uses):
            return "elements that nothing reads must still be checked"
        if _gathers_across(definition) and any(_reads_across(user, at) for _, user, at in uses):
            return "its loads would be gathers in the order of a reader"
        evaluations = sum(hint(arith.points(user.axes + user.reduced)) for _, user, _ in uses)
        if evaluations >= hint(numel) * _READS_THAT_STAY_CACHED and _repeats_elements(definition):
            if any(_reads_along(user, at) for _, user, at in uses):
                return "it is broadcast, and would cut a reader's vectors short"
        prices = self._prices(definition.buffer.device)
        cost = _element_cost(definition, prices)
        size = definition.buffer.dtype.itemsize
        storing = hint(numel) * (cost + size * _COST_PER_BYTE_WRITTEN) + evaluations * size * _COST_PER_BYTE_READ
        if self._defined.isdisjoint(definition.reads):  # so there is no kernel for it to join
            storing += prices.launch
        return "recomputing costs more than storing" if evaluations * cost >= storing else None
