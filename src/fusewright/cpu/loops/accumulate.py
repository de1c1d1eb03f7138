"""Emits the running value of a reduction."""

from fusewright.cpu.dtypes import register_type
from fusewright.cpu.elementwise import apply
from fusewright.ir.combine import Combine
from fusewright.ir.kernel import Statement
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import F64, Value

# A float sum moves its partial result to a float64 total after this many terms per lane.
TERMS_PER_PARTIAL = 16


class Accumulator:
    """The partial result of a reduction. With `across_lanes` the lanes are parts of one; otherwise each is its own."""

    def __init__(
        self, builder: Builder, statement: Statement, lanes: int, *, across_lanes: bool, is_long: bool
    ) -> None:
        assert statement.combine is not None
        self._builder = builder
        self._combine = statement.combine
        self._across_lanes = across_lanes
        self._type = register_type(statement.buffer.dtype).times(lanes)
        self._identity = statement.combine.identity(statement.buffer.dtype).number
        self._partial = builder.variable(builder.constant(self._type, self._identity))
        self._total = None
        if is_long and self._type.is_float and statement.combine is Combine.SUM:
            kept = min(lanes, builder.target.lanes(32)) if across_lanes else lanes
            self._total = builder.variable(builder.constant(F64.times(kept), 0))

    @property
    def needs_flushing(self) -> bool:
        return self._total is not None

    def _join(self, left: Value, right: Value) -> Value:
        return apply(self._combine.op, [left, right])

    def add(self, value: Value, mask: Value | None) -> None:
        if mask is not None and self._across_lanes:
            value = self._builder.select(mask, value, self._identity)
        lanes = value.type.lanes
        partial = self._partial.value
        if lanes == self._type.lanes or not self._across_lanes:
            self._partial.value = self._join(partial, value)
        elif lanes == 1:
            self._partial.value = partial.with_lane(0, self._join(partial.lane(0), value))
        else:
            width = self._type.lanes
            joined = self._join(partial.shuffle(range(lanes)), value).shuffle([at % lanes for at in range(width)])
            self._partial.value = joined.shuffle([at if at < lanes else width + at for at in range(width)], partial)

    def flush(self) -> None:
        if self._total is not None:
            partial = self._builder.fold(self._partial.value, self._join, self._total.type.lanes)
            self._total.value = self._total.value + partial.to(F64)
            self._partial.value = self._builder.constant(self._type, 0)

    def result(self) -> Value:
        self.flush()
        value = (self._total or self._partial).value
        return (self._builder.fold(value, self._join) if self._across_lanes else value).to(self._type)
