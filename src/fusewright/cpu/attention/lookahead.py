"""Fetches the next head's operands while this head is multiplied.

A head's rows are short pieces of a projection's, which the hardware's prefetcher does not follow, and a short sequence
uses each too few times to make up for the wait.
"""

from collections.abc import Callable, Sequence

from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.cpu.families import family_of
from fusewright.ir.algebra.index import typical
from fusewright.ir.buffer import Strided
from fusewright.llvm.ssa import F32, Value

# Of each view, during one product. More would compete with that product's own loads.
_FLOATS_AT_ONCE = 64
_MOST_ROWS_AT_ONCE = 2


class Lookahead:
    def __init__(self, values: ExpressionEmitter, views: Sequence[Strided]) -> None:
        self._values = values
        self._builder = values.builder
        target = values.builder.target
        head_bytes = sum(typical(view.sizes[-2] * view.sizes[-1]) * view.dtype.itemsize for view in views)
        self._views = views if head_bytes <= target.l2_bytes // 4 and family_of(target).prefetches_next_head else ()
        self._rows_at_once = min(max(_FLOATS_AT_ONCE // typical(views[0].sizes[-1]), 1), _MOST_ROWS_AT_ONCE)
        self._row = self._builder.variable(self._builder.integer(0))
        self._starts: list[Value] = []

    def aim(self, first_row: Callable[[Strided], Value]) -> None:
        """Starts on another head."""
        self._starts = list(map(first_row, self._views))
        self._row.value = self._builder.integer(0)

    def next_rows(self) -> Callable[[Value], None]:
        """Moves on, as far as the last row. The result asks for element `k` of the new rows."""
        builder = self._builder
        index = self._values.index
        row = self._row.value
        places = [
            start.advance(F32, builder.min(row + at, index(view.sizes[-2] - 1)) * index(view.strides[-2]))
            for view, start in zip(self._views, self._starts, strict=True)
            for at in range(self._rows_at_once)
        ]
        self._row.value = row + self._rows_at_once

        def prefetch(k: Value) -> None:
            for place in places:
                builder.prefetch(place.advance(F32, k), level=2)

        return prefetch
