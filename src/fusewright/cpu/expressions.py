"""Emits scalar expressions, loads and stores at the current point of a loop nest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright.cpu import dtypes, elementwise
from fusewright.cpu.indices import emit_compound, emit_index
from fusewright.cpu.periods import Period, is_one_run, period_of
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Atom, Compound, Index, Lookup, Var, atoms, coefficient
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Fault, Op
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import I32, I64, U64, Value


@dataclass(frozen=True)
class Lanes:
    """The vectorised axis, whose own value is that of the first lane."""

    axis: Var
    count: int
    mask: Value | None
    active: Value | int | None = None  # if the mask is that of so many first lanes
    is_aligned: bool = False  # whether the first lane's value is a multiple of their number


def _every_other(mask: Value | None, start: int) -> Value | None:
    """The mask of adjacent elements from `start` on, where lane `n` of `mask` wants element `2 * n`."""
    if mask is None:
        return None
    count = mask.type.lanes
    lanes = [count if at % 2 else at // 2 for at in range(start, start + count)]
    return mask.shuffle(lanes, mask.like(False))


class ExpressionEmitter:
    """Emits each expression once, and reuses it for as long as that dominates. What no lane changes stays scalar."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.status = builder.variable(builder.constant(I32, 0))
        self.pointers: dict[Buffer, Value] = {}
        self.interleaving: dict[Buffer, Index] = {}
        self.lanes: Lanes | None = None
        self.known: dict[Expr | Atom, Value] = {}
        self._per_lane: dict[Atom, Value] = {}
        builder.branch_scope = self.scope

    @contextmanager
    def scope(self, lanes: Lanes | None = None) -> Iterator[None]:
        saved = self.known, self._per_lane, self.lanes
        self.known = dict(self.known)
        self._per_lane = dict(self._per_lane)
        self.lanes = lanes or self.lanes
        yield
        self.known, self._per_lane, self.lanes = saved

    @contextmanager
    def at(self, point: Mapping[Var, Value], lanes: Lanes | None = None) -> Iterator[None]:
        """A scope in which some variables have the given values."""
        with self.scope(lanes):
            self.known.update(point.items())
            yield

    def hoist(self, roots: Iterable[Expr], indices: Iterable[Index], changing: set[Buffer]) -> None:
        """Emits whatever is already determined, ahead of a loop that writes `changing`."""
        ready: set[Expr] = set()
        pending = list(indices)
        for node in expr.walk(roots):
            pending.append(node.index)
            bound = all(var in self.known for var in node.variables)
            if bound and node.buffer not in changing and ready.issuperset(node.children):
                ready.add(node)
                self.value(node)
        for index in pending:
            for atom in atoms(index):
                if all(var in self.known for var in atom.variables) and ready.issuperset(expr.lookup_values(atom)):
                    self._atom(atom)

    def index(self, index: Index) -> Value:
        """The index in every lane: a vector if they differ."""
        return emit_index(self.builder, index, self._atom)

    def extent(self, index: Index) -> Value | int:
        return index if isinstance(index, int) else self.index(index)

    def _first_lane(self, atom: Atom) -> Value:
        return self.known[atom] if isinstance(atom, Var) else self._atom(atom)

    def _atom(self, atom: Atom) -> Value:
        if self.lanes is not None and atom is self.lanes.axis and self.lanes.count > 1:
            if atom not in self._per_lane:
                self._per_lane[atom] = self.known[atom] + self.builder.vector(I64, range(self.lanes.count))
            return self._per_lane[atom]
        if atom not in self.known:
            if isinstance(atom, Compound):
                self.known[atom] = emit_compound(self.builder, atom, self._atom)
            else:
                assert isinstance(atom, Lookup), "a variable or symbol is used outside its scope"
                position = self.value(atom.value)
                valid = position.to(U64) < self.index(atom.bound).to(U64)
                self._report(Fault.BAD_INDEX, ~valid)
                self.known[atom] = self.builder.select(valid, position, 0)
        return self.known[atom]

    def _report(self, fault: Fault, failed: Value) -> None:
        if self.lanes is not None and self.lanes.mask is not None and failed.type.lanes > 1:
            failed &= self.lanes.mask
        self.status.value = self.status.value | self.builder.any(failed).to(I32) * int(fault)

    def value(self, node: Expr) -> Value:
        if node not in self.known:
            self.known[node] = self._compute(node)
        return self.known[node]

    def _compute(self, node: Expr) -> Value:
        if node.buffer is not None:
            return dtypes.from_memory(self._load(node.buffer, node.index), node.dtype)
        args = [self.value(arg) for arg in node.args]
        match node.op:
            case Op.CONST:
                return self.builder.constant(dtypes.register_type(node.dtype), node.number)
            case Op.INDEX:
                return self.index(node.index)
            case Op.NONNEGATIVE:
                return self._nonnegative(node.index)
            case Op.CAST:
                return dtypes.cast(args[0], node.args[0].dtype, node.dtype)
            case Op.NONZERO_DIVISOR:
                self._report(Fault.ZERO_DIVISOR, args[0].eq(0))
                return args[0]
        return elementwise.apply(node.op, args)

    def _locate(self, buffer: Buffer, index: Index) -> tuple[Value, int | None]:
        """The first lane's address and the constant step between lanes, or every lane's address and None."""
        element = dtypes.memory_type(buffer.dtype)
        pointer = self.pointers[buffer]
        lanes = self.lanes
        spread = self.interleaving.get(buffer, 1)
        index *= spread
        if lanes is None or lanes.count == 1:
            return pointer.advance(element, self.index(index)), 0
        step = coefficient(index, lanes.axis)
        # Data that picks a position may differ between lanes without naming their axis.
        uniform = all(self.value(value).type.lanes == 1 for value in expr.lookup_values(index))
        if isinstance(step, int) and uniform:
            return pointer.advance(element, emit_index(self.builder, index, self._first_lane)), step + (spread != 1)
        if lanes.is_aligned and spread == 1 and is_one_run(index, lanes.axis, lanes.count):
            return pointer.advance(element, self._in_lane(index, 0)), 1
        offsets = self.index(index).splat(lanes.count)
        if spread != 1:
            offsets += self.builder.vector(I64, range(lanes.count))
        return pointer.advance(element, offsets), None

    def _load(self, buffer: Buffer, index: Index) -> Value:
        element = dtypes.memory_type(buffer.dtype)
        if buffer not in self.interleaving and (period := self._period(index)) is not None:
            assert self.lanes is not None
            if self.lanes.count <= period.length:
                return self._load_lane_by_lane(buffer, index)
            count = self.lanes.count // period.length
            runs = []
            for lane in range(period.length):
                pointer = self.pointers[buffer].advance(element, self._in_lane(index, lane))
                runs.append(self._load_run(buffer, pointer, period.step, count, self._mask_of_run(lane, period)))
            return self._woven(runs)
        pointer, step = self._locate(buffer, index)
        if step == 0 or self.lanes is None:
            return self.builder.load(element, pointer)
        return self._load_run(buffer, pointer, step, self.lanes.count, self.lanes.mask)

    def _period(self, index: Index) -> Period | None:
        """The pattern that an index repeats across the lanes. None too for an index that is one even run."""
        if self.lanes is None or self.lanes.count == 1 or coefficient(index, self.lanes.axis) is not None:
            return None
        return period_of(index, self.lanes.axis)

    def _load_lane_by_lane(self, buffer: Buffer, index: Index) -> Value:
        """Loads a vector that is too short to weave, as the tail of a loop may be."""
        assert self.lanes is not None
        element = dtypes.memory_type(buffer.dtype)
        count = self.lanes.count
        mask = self.lanes.mask
        loaded = self.builder.constant(element.times(count), 0)
        for lane in range(count):
            pointer = self.pointers[buffer].advance(element, self._in_lane(index, lane))
            is_active = None if mask is None else mask.shuffle([lane] * count)
            loaded = loaded.with_lane(lane, self._load_run(buffer, pointer, 0, count, is_active).lane(0))
        return loaded

    def _mask_of_run(self, first: int, period: Period) -> Value | None:
        if (lanes := self.lanes) is None or lanes.mask is None:
            return None
        if lanes.active is None:  # shuffling a mask is slow
            return lanes.mask.shuffle(range(first, lanes.count, period.length))
        active = (lanes.active + (period.length - 1 - first)) // period.length
        return self.builder.first_lanes(active, lanes.count // period.length)

    def _in_lane(self, index: Index, lane: int) -> Value:
        assert self.lanes is not None
        first = Var(self.lanes.axis.extent)
        with self.at({first: self.known[self.lanes.axis]}):
            return self.index(arith.substitute(index, {self.lanes.axis: first + lane}))

    def _woven(self, runs: Sequence[Value]) -> Value:
        """The first lane of each, then the second of each, and so on."""
        count = runs[0].type.lanes
        return self.builder.concatenate(runs).shuffle(
            [run * count + at for at in range(count) for run in range(len(runs))]
        )

    def _nonnegative(self, index: Index) -> Value:
        period = self._period(index)
        if self.lanes is None or period is None or period.step or self.lanes.count <= period.length:
            return self.index(index) >= 0
        count = self.lanes.count // period.length
        return self._woven([(self._in_lane(index, lane) >= 0).splat(count) for lane in range(period.length)])

    def _load_run(self, buffer: Buffer, pointer: Value, step: int | None, count: int, mask: Value | None) -> Value:
        builder = self.builder
        element = dtypes.memory_type(buffer.dtype)
        if step == 0:
            if mask is None:
                return builder.load(element, pointer).splat(count)
            only_first = mask.shuffle([0, count], mask.like(False))
            return builder.load(element.times(2), pointer, only_first).shuffle([0] * count)
        if step == -1:
            backward = range(count - 1, -1, -1)
            mask = None if mask is None else mask.shuffle(backward)
            return builder.load(element.times(count), pointer.advance(element, 1 - count), mask).shuffle(backward)
        if step == 2:
            # The second half is read one element early, so that nothing beyond the last lane is touched.
            low, high = (
                builder.load(element.times(count), pointer.advance(element, start), _every_other(mask, start))
                for start in (0, count - 1)
            )
            return low.shuffle([2 * lane + (2 * lane >= count) for lane in range(count)], high)
        if step not in (1, None) and mask is None:
            # Many CPUs gather in microcode, which takes longer than a load for each lane.
            lanes = builder.constant(element.times(count), 0)
            for lane in range(count):
                lanes = lanes.with_lane(lane, builder.load(element, pointer.advance(element, lane * step)))
            return lanes
        return builder.load(element.times(count), self._spread(buffer, pointer, step, count), mask)

    def _spread(self, buffer: Buffer, pointer: Value, step: int | None, count: int) -> Value:
        if step in (1, None):
            return pointer
        offsets = self.builder.vector(I64, [lane * (step or 0) for lane in range(count)])
        return pointer.advance(dtypes.memory_type(buffer.dtype), offsets)

    def address(self, buffer: Buffer, index: Index) -> Value:
        return self._locate(buffer, index)[0]

    def store(self, buffer: Buffer, index: Index, value: Value, *, streamed: bool = False) -> None:
        pointer, step = self._locate(buffer, index)
        count, mask = (self.lanes.count, self.lanes.mask) if self.lanes else (1, None)
        value = dtypes.to_memory(value.splat(count), buffer.dtype)
        if streamed:
            self.builder.stream(value, pointer)
        else:
            self.builder.store(value, self._spread(buffer, pointer, step, count) if count > 1 else pointer, mask)
