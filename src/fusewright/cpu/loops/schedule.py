"""Builds a kernel's loop nest for a CPU, from the outside in.

    parallel for some leading row axes        if there is work for more than one thread
      for each other row axis                 the last may be vectorised; `tiling.py` may block two, `jam.py` unroll one
        for each stage, in order
          for each of the stage's axes        the last is vectorised, unless a row axis is
            the stage's statements

Any of these loops may be cut into pieces by `partition.py`. Each piece is another copy of the code inside it, so
`most_pieces` is divided among them on the way in.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusewright.cpu.loops.interleave import with_channels_unrolled
from fusewright.cpu.loops.jam import gains_from_prefetches, jammed
from fusewright.cpu.loops.locals import place_locals
from fusewright.cpu.loops.partition import cuts, pieces
from fusewright.cpu.loops.prefetch import along_rows, with_prefetches
from fusewright.cpu.loops.streaming import elements_per_line, large_stores, starts_on_lines
from fusewright.cpu.loops.tiling import Tiling, axis_that_hides_tiling, find_tiling
from fusewright.cpu.loops.tree import AxisLoop, Node, Reduction, Schedule, Shared, Statements, TransposingLoop, Variant
from fusewright.cpu.loops.vectorise import (
    SHORTEST_USEFUL_AXIS,
    lanes_for,
    typical_extent,
    vector_row_axis,
    vector_stage_axis,
    woven,
)
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, coefficient, hint, symbols, typical, variables
from fusewright.ir.axes import blocks_of, joined
from fusewright.ir.buffer import Buffer
from fusewright.ir.handle import FEWEST_SMALL_SHARES, WORK_PER_SHARE, WORK_PER_THREAD
from fusewright.ir.kernel import Kernel, Stage, Statement, largest_points
from fusewright.ir.rewrite import Rewriter
from fusewright.llvm.target import Target

_MOST_PIECES = 32
# A parallel loop of this many iterations divides evenly enough among any usual number of threads.
_ENOUGH_TASKS = 64
_LONGEST_BLOCK = 4096
_SHORTEST_STREAMED_RUN = 128
# An example with less work than this is quick under any schedule.
_WORTH_A_VARIANT = 1 << 13


def schedule(kernel: Kernel, target: Target) -> list[Variant]:
    """The loop nests of a kernel, of which each call runs one.

    Symbolic sizes are taken to be of some length. An example that is short where that matters gets a variant too.
    """
    kernel = woven(kernel)
    usual = vector_row_axis(kernel, target, typical)
    examples = vector_row_axis(kernel, target, hint)
    long = _schedule(kernel, target, usual)
    if usual is not examples and hint(kernel.work) >= _WORTH_A_VARIANT:
        within_row = (vector_stage_axis(kernel, stage, target) for stage in kernel.stages if stage.axes)
        for axis in within_row if usual is None else [usual]:
            if symbols(axis.extent) and not variables(axis.extent):
                limit = max(hint(axis.extent), SHORTEST_USEFUL_AXIS - 1)
                is_long = arith.clamp(axis.extent - limit, 2)
                return [Variant(is_long, long), Variant(1 - is_long, _schedule(kernel, target, examples))]
    return [Variant(1, long)]


def _schedule(kernel: Kernel, target: Target, row_axis: Var | None) -> Schedule:
    """The nests with vectors along `row_axis`. Every thread runs them all, so all are shared out or none is."""
    # Tasks of one vector of rows each slow a reduction a little, which only much work makes up for.
    reduces_columns = row_axis is not None and any(stage.axes for stage in kernel.stages)
    least_work = 2 * WORK_PER_THREAD if reduces_columns else FEWEST_SMALL_SHARES * WORK_PER_SHARE
    parallel = bool(kernel.rows) and (not isinstance(kernel.work, int) or kernel.work >= least_work)
    if row_axis is not None and (unrolled := with_channels_unrolled(kernel, row_axis)) is not None:
        return _Scheduler(unrolled, target, row_axis, is_jammed=True).run(parallel)
    if row_axis is None or (parts := jammed(kernel, row_axis, target)) is None:
        return _Scheduler(kernel, target, row_axis).run(parallel)
    most = _Scheduler(parts.side_by_side, target, row_axis, is_jammed=True).run(parallel)
    if parts.rest is None:
        return most
    rest = _Scheduler(parts.rest, target, row_axis).run(parallel)
    # Only tiles need scratch here, and the two nests have theirs at different times.
    scratch = most.scratch | rest.scratch
    nbytes = arith.maximum(most.scratch_bytes, rest.scratch_bytes)
    return Schedule(most.body + rest.body, most.locals | rest.locals, scratch, nbytes, most.rows_per_vector)


class _Scheduler:
    def __init__(self, kernel: Kernel, target: Target, row_axis: Var | None, *, is_jammed: bool = False) -> None:
        self._kernel = kernel
        self._target = target
        self._vector_row_axis = row_axis
        self._is_jammed = is_jammed
        self._tiles: list[Buffer] = []
        self._rows_per_vector = 1

    def run(self, parallel: bool) -> Schedule:
        kernel = self._kernel
        axis = self._vector_row_axis
        body = self._nest(kernel, axis, _MOST_PIECES, parallel)
        rows_per_vector: Index = self._rows_per_vector
        if rows_per_vector != 1:  # lanes beyond the last row are masked, and need no room
            rows_per_vector = arith.minimum(rows_per_vector, largest_points(() if axis is None else (axis,)))
        offsets, scratch_bytes = place_locals(kernel, self._tiles, rows_per_vector)
        if not self._is_jammed or gains_from_prefetches(kernel, self._target):
            body = with_prefetches(body, kernel, self._target)
        return Schedule(body, frozenset(kernel.locals), offsets, scratch_bytes, rows_per_vector)

    def _nest(self, kernel: Kernel, axis: Var | None, most_pieces: int, parallel: bool) -> tuple[Node, ...]:
        """The loops of the kernel or of a piece of it, with vectors along the row axis `axis`."""
        rows = kernel.rows
        has_short_rows = len(rows) > 1 and typical_extent(rows[-1]) < SHORTEST_USEFUL_AXIS
        if has_short_rows and (longer := _with_longer_rows(kernel, most_pieces)):
            return tuple(
                node
                for piece in longer
                for node in self._nest(
                    piece, vector_row_axis(piece, self._target, typical), most_pieces // len(longer), parallel
                )
            )
        if axis is not None:
            rows = (*(row for row in rows if row is not axis), axis)
        return self._row_loops(rows, kernel.stages, most_pieces, parallel=parallel, vectorised=axis is not None)

    def _row_loops(
        self, rows: tuple[Var, ...], stages: Sequence[Stage], most_pieces: int, *, parallel: bool, vectorised: bool
    ) -> tuple[Node, ...]:
        """Loops over `rows` round the stages. One is to be `parallel`, and the last is to be `vectorised`."""
        if vectorised and (tiling := find_tiling(rows, stages, self._target)) is not None:
            return self._tile_loops(tiling, parallel)
        if vectorised and (axis := axis_that_hides_tiling(rows, stages, most_pieces, self._target)) is not None:
            return self._cut_loops(axis, rows, stages, most_pieces, parallel=parallel, vectorised=True)
        if parallel:
            return self._parallel_loops(rows, stages, most_pieces, vectorised)
        if not rows:
            return tuple(node for stage in stages for node in self._stage(stage, most_pieces))

        nodes: list[Node] = []
        places = cuts(rows[0], stages, most_pieces)
        each_may_have = most_pieces // (len(places) + 1)
        is_vector_axis = vectorised and len(rows) == 1
        for piece_axes, rewriter in pieces(rows[0], places) if places else [(rows[:1], Rewriter())]:
            piece = [stage.rewritten(rewriter) for stage in stages]
            inner = tuple(map(rewriter.var, rows[1:]))
            if not piece_axes:
                # One point still gets a loop, so that values computed from this row's locals end with the row.
                inner_vectorised = vectorised and not is_vector_axis
                body = self._row_loops(inner, piece, each_may_have, parallel=False, vectorised=inner_vectorised)
                nodes.append(AxisLoop(Var(1), body))
            elif is_vector_axis:
                nodes.append(self._vector_row_loop(piece_axes[0], piece, each_may_have))
            else:
                body = self._row_loops(inner, piece, each_may_have, parallel=False, vectorised=vectorised)
                nodes.append(AxisLoop(piece_axes[0], body))
        return tuple(nodes)

    def _cut_loops(
        self,
        axis: Var,
        rows: tuple[Var, ...],
        stages: Sequence[Stage],
        most_pieces: int,
        *,
        parallel: bool,
        vectorised: bool,
        is_last_cut: bool = False,
    ) -> tuple[Node, ...]:
        """A whole nest for each piece of an axis."""
        nodes: list[Node] = []
        places = cuts(axis, stages, most_pieces)
        at = rows.index(axis)
        each_may_have = 1 if is_last_cut else most_pieces // (len(places) + 1)
        for piece_axes, rewriter in pieces(axis, places):
            axes = (*rows[:at], *piece_axes, *map(rewriter.var, rows[at + 1 :]))
            piece = [stage.rewritten(rewriter) for stage in stages]
            has_vectors = vectorised and (bool(piece_axes) or axis is not rows[-1])
            nodes += self._row_loops(axes, piece, each_may_have, parallel=parallel, vectorised=has_vectors)
        return tuple(nodes)

    def _parallel_loops(
        self, rows: tuple[Var, ...], stages: Sequence[Stage], most_pieces: int, vectorised: bool
    ) -> tuple[Node, ...]:
        """Collapses leading axes into one parallel loop.

        If too few come before an axis that must be cut, that cut is made first, and each piece is a parallel loop.
        """
        uncut = next((at for at, axis in enumerate(rows) if cuts(axis, stages, most_pieces)), len(rows))
        leading = _leading_axes(rows[: min(uncut, len(rows) - 1 if vectorised else len(rows))])
        if hint(arith.points(leading)) >= _ENOUGH_TASKS or (uncut == len(rows) and not vectorised):
            inner = rows[len(leading) :]
            return (
                Shared(leading, self._row_loops(inner, stages, most_pieces, parallel=False, vectorised=vectorised)),
            )
        if uncut == len(rows):
            return (self._parallel_blocks(rows, stages, most_pieces),)
        is_vector_axis = vectorised and uncut == len(rows) - 1
        return self._cut_loops(
            rows[uncut], rows, stages, most_pieces, parallel=True, vectorised=vectorised, is_last_cut=is_vector_axis
        )

    def _parallel_blocks(self, rows: tuple[Var, ...], stages: Sequence[Stage], most_pieces: int) -> Shared:
        """Makes tasks of blocks of the vectorised axis too, where the outer axes make too few."""
        axis = rows[-1]
        size = self._row_lanes(axis, stages)
        if not any(stage.axes for stage in stages):
            while size < _LONGEST_BLOCK and size * _ENOUGH_TASKS < typical(arith.points(rows)):
                size *= 2
        block, within = blocks_of(axis.extent, size)
        rewriter = Rewriter({axis: block * size + within})
        loop = self._vector_row_loop(within, [stage.rewritten(rewriter) for stage in stages], most_pieces)
        # Short axes that come after the vectorised one in memory stay inside its blocks, which are then read once.
        inside = [row for row in rows[:-1] if _moves_less(row, axis, stages)]
        for row in reversed(inside):
            loop = AxisLoop(row, (loop,))
        return Shared((*(row for row in rows[:-1] if row not in inside), block), (loop,))

    def _tile_loops(self, tiling: Tiling, parallel: bool) -> tuple[Node, ...]:
        if tiling.is_one_pass:
            statements = Statements(tiling.stage.statements, along_rows(tiling.stage, tiling.column, self._kernel))
            body: tuple[Node, ...] = (TransposingLoop(tiling.transposes[0], tiling.row, tiling.column, (statements,)),)
        else:
            self._tiles += [each.tile for each in tiling.transposes]
            columns = self._vector_row_loop(tiling.column, [tiling.stage], most_pieces=1)
            body = (*tiling.transposes, AxisLoop(tiling.row, (columns,)))
        if parallel:
            return (Shared(tiling.outer, body),)
        for axis in reversed(tiling.outer):
            body = (AxisLoop(axis, body),)
        return body

    def _row_lanes(self, axis: Var, stages: Sequence[Stage]) -> int:
        """The lanes along a row axis. Jammed rows hide latency as wide vectors do, and take as many registers."""
        return self._target.lanes(32) if self._is_jammed else lanes_for(axis, stages, self._target)

    def _vector_row_loop(self, axis: Var, stages: Sequence[Stage], most_pieces: int) -> AxisLoop:
        lanes = self._row_lanes(axis, stages)
        body = tuple(node for stage in stages for node in self._stage(stage, most_pieces))
        if any(stage.axes for stage in stages):
            self._rows_per_vector = max(self._rows_per_vector, lanes)
            return AxisLoop(axis, body, lanes)
        return AxisLoop(axis, body, lanes, self._streamed(axis, stages))

    def _stage(self, stage: Stage, most_pieces: int) -> tuple[Node, ...]:
        axes = stage.axes
        lanes = 1
        if axes and self._vector_row_axis is None:
            best = vector_stage_axis(self._kernel, stage, self._target)
            axes = (*(axis for axis in axes if axis is not best), best)
            lanes = lanes_for(best, [stage], self._target)
        body = self._stage_loops(axes, stage, most_pieces, lanes)
        reductions = tuple(statement for statement in stage.statements if statement.combine is not None)
        if not reductions or not axes:
            return body
        terms_per_lane = largest_points(axes[:-1]) * arith.ceil_div(largest_points(axes[-1:]), lanes)
        return (Reduction(reductions, body, lanes, terms_per_lane),)

    def _stage_loops(self, axes: tuple[Var, ...], stage: Stage, most_pieces: int, lanes: int) -> tuple[Node, ...]:
        """The loops over a stage's axes, of which the last takes `lanes` points at a time."""
        if not axes:
            return (Statements(stage.statements),)
        nodes: list[Node] = []
        places = cuts(axes[0], [stage], most_pieces)
        for piece_axes, rewriter in pieces(axes[0], places) if places else [(axes[:1], Rewriter())]:
            piece = Stage((), stage.statements).rewritten(rewriter)
            body = self._stage_loops(axes[1:], piece, most_pieces // (len(places) + 1), lanes)
            if not piece_axes:
                nodes += body
            elif len(axes) == 1 and lanes > 1:
                nodes.append(AxisLoop(piece_axes[0], body, lanes, self._streamed(piece_axes[0], [piece])))
            else:
                nodes.append(AxisLoop(piece_axes[0], body))
        return tuple(nodes)

    def _streamed(self, axis: Var, stages: Sequence[Stage]) -> tuple[Statement, ...]:
        statements = [statement for stage in stages for statement in stage.statements]
        # Peeling up to an aligned address would make a sum's order depend on that address.
        if any(statement.combine for statement in statements):
            return ()
        if self._is_jammed:  # its rows would seldom be aligned all at once
            return ()
        large = large_stores(statements, self._kernel.outputs, axis, self._target)
        is_long = typical_extent(axis) >= _SHORTEST_STREAMED_RUN
        return large if is_long or all(_fills_cache_lines(each, axis) for each in large) else ()


def _fills_cache_lines(store: Statement, axis: Var) -> bool:
    """Whether each run along the axis is several whole lines, so that even a short one has no ends to peel off."""
    per_line = elements_per_line(store)
    is_whole = starts_on_lines(store, axis) and arith.is_multiple(axis.extent, per_line)
    return is_whole and typical_extent(axis) > per_line


def _moves_less(axis: Var, other: Var, stages: Sequence[Stage]) -> bool:
    """Whether, in a pointwise kernel, a step along one axis moves the last store less far than along the other."""
    steps = [coefficient(stages[-1].statements[-1].index, each) for each in (axis, other)]
    return not any(stage.axes for stage in stages) and hint(steps[0] or 0) < hint(steps[1] or 0)


def _with_longer_rows(kernel: Kernel, most_pieces: int) -> list[Kernel]:
    """The pieces of a pointwise kernel, if in each of them its short last axis joins the one before. Else nothing.

    A `cat` of two `[n, 3]` tensors is two plain copies, once it is cut where the first ends.
    """
    *outer, before, last = kernel.rows
    if any(stage.axes for stage in kernel.stages) or not (places := cuts(before, kernel.stages, most_pieces)):
        return []
    found = []
    for piece_axes, rewriter in pieces(before, places):
        stages = [stage.rewritten(rewriter) for stage in kernel.stages]
        axes, joining = joined((*piece_axes, last), [index for stage in stages for index in stage.indices])
        if len(axes) > 1:
            return []
        found.append(replace(kernel, rows=(*outer, *axes), stages=tuple(each.rewritten(joining) for each in stages)))
    return found


def _leading_axes(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    """The fewest axes that share out evenly. Each costs a division per point, and symbols may shrink."""
    for count in range(1, len(axes)):
        points = arith.points(axes[:count])
        if isinstance(points, int) and points >= 4 * _ENOUGH_TASKS:
            return axes[:count]
    return axes
