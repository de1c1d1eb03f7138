"""Has a product of few rows say which of its weights a share will read, so that a waiting thread can fetch them.

Such a product's time goes on reading its weights, and those do not depend on the launches that it waits for.
`KernelHandle` says how the question is asked.
"""

from collections.abc import Callable

from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import Quantised
from fusewright.ir.routines.quantised import PANEL
from fusewright.llvm.ssa import I8, I32, PTR, Value

SPANS_OF_A_PRODUCT = 2
# With more, a product has time to fetch its own weights while it multiplies.
_MOST_ROWS = 32
# Less is likely to stay in a cache from one call to the next.
_FEWEST_WEIGHTS = 1 << 16
# From the first column of some tiles and the one after their last, where each span of their weights starts and stops.
Spans = Callable[[Value, Value], list[tuple[Value, Value]]]


def has_large_weights(contraction: Contraction) -> bool:
    return contraction.batch == 1 and hint(contraction.columns * contraction.terms) >= _FEWEST_WEIGHTS


def answer_with_spans(
    frame: KernelFrame,
    contraction: Contraction,
    tile: tuple[int, int],
    most_rows: int,
    spans: Spans,
    shared_rows: Index | None = None,
) -> None:
    """Emits the answer, for a product whose tasks are those of `TileFrame.each_task`. It must come first in a kernel.

    Up to `most_rows` rows are one block, of tiles with so many rows and columns. `shared_rows` are
    those that tasks are made of, if that is not all.
    """
    most_rows = min(most_rows, _MOST_ROWS)
    if less_equal(most_rows + 1, contraction.rows) or not has_large_weights(contraction):
        return
    builder = frame.builder
    index = frame.values.index
    mr, nr = tile
    frame.lists_spans = True
    with builder.when(frame.threads < 0, rarely=True):
        down = index(arith.ceil_div(contraction.rows if shared_rows is None else shared_rows, mr))
        start, stop = frame.share(down * index(arith.ceil_div(contraction.columns, nr)), -frame.threads)
        with builder.when((start < stop) & (index(contraction.rows) <= most_rows)):
            found = spans(start // down * nr, builder.min(((stop - 1) // down + 1) * nr, index(contraction.columns)))
            for number, address in enumerate(each for span in found for each in span):
                builder.store(address, frame.scratch.advance(PTR, number))
            builder.leave(builder.constant(I32, len(found)))
        builder.leave(builder.constant(I32, 0))


def quantised_spans(frame: KernelFrame, stored: Quantised, first: Value, stop: Value) -> list[tuple[Value, Value]]:
    """The scales and the codes of some columns."""
    panels = first // PANEL, (stop + (PANEL - 1)) // PANEL
    found = []
    for view in (stored.scales, stored.codes):
        start = frame.values.address(view.buffer, view.offset)
        panel_bytes = hint(view.numel) // hint(view.sizes[0]) * view.dtype.itemsize
        found.append((start.advance(I8, panels[0] * panel_bytes), start.advance(I8, panels[1] * panel_bytes)))
    return found
