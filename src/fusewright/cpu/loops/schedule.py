"""Chooses a kernel's loops for a CPU: what is vectorised, tiled, cut into pieces and shared."""

from collections.abc import Sequence

from fusewright.cpu.loops.locals import place_locals
from fusewright.cpu.loops.partition import cuts, pieces
from fusewright.cpu.loops.prefetch import with_prefetches
from fusewright.cpu.loops.tree import AxisLoop, Node, Reduction, Schedule, Shared, Statements, Transpose
from fusewright.cpu.transpose import WIDEST_BLOCK
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Compound, Index, Var, atoms, coefficient, hint, variables
from fusewright.ir.axes import blocks_of
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.handle import WORK_PER_THREAD
from fusewright.ir.kernel import Kernel, Stage, Statement, largest_points
from fusewright.ir.rewrite import Rewriter
from fusewright.llvm.target import Target

_MOST_PIECES = 32
_ENOUGH_TO_SHARE = 64
_LONGEST_BLOCK = 4096
# Rows and columns of a tile. From memory, the transposed operand needs longer runs to stream well.
_CACHED_TILE, _UNCACHED_TILE = (32, 256), (128, 256)
_SHORTEST_TILED_AXIS = 8
_SHORTEST_STREAMED_RUN = 128
_ACCESS_COSTS: dict[Index | None, float] = {0: 0.25, 1: 1, -1: 2, 2: 3}


def schedule(kernel: Kernel, target: Target) -> Schedule:
    return _Scheduler(kernel, target).run()


def _typical_extent(axis: Var) -> int:
    return max(hint(axis.extent), 1)


def _stride(index: Index, axis: Var) -> Index | None:
    """The step of an index along an axis, once the axis is cut where the index wraps or is clamped."""
    step = coefficient(index, axis)
    if step is None:
        inner = [atom for atom in atoms(index) if isinstance(atom, Compound) and axis in atom.variables]
        if inner and not expr.lookup_values(index):
            middle = _typical_extent(axis) // 2
            here, there = (hint(Rewriter({axis: at}).index(index)) for at in (middle, middle + 1))
            return there - here or 1
    return step


class _Scheduler:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self._native = target.lanes(32)
        self._tiles: list[Buffer] = []
        self._rows_per_vector = 1
        self._vector_rows = False

    def run(self) -> Schedule:
        kernel = self._kernel
        rows = kernel.rows
        if (axis := self._vector_row_axis()) is not None:
            rows, self._vector_rows = (*(row for row in rows if row is not axis), axis), True
        shared = not isinstance(kernel.work, int) or kernel.work >= 2 * WORK_PER_THREAD
        body = self._rows(rows, kernel.stages, _MOST_PIECES, share=shared and bool(rows), vector=self._vector_rows)
        side_by_side: Index = self._rows_per_vector
        if side_by_side != 1:  # lanes beyond the last row are masked, and need no room
            side_by_side = arith.minimum(side_by_side, largest_points(rows[-1:]))
        offsets, scratch_bytes = place_locals(kernel, self._tiles, side_by_side)
        return Schedule(with_prefetches(body, kernel, self._target), offsets, scratch_bytes, side_by_side)

    def _stage_cost(self, stage: Stage, axis: Var) -> float:
        """Rough instructions per point with lanes along `axis`."""
        accesses = [index for buffer, index in stage.accesses if buffer not in self._kernel.locals]
        per_vector = stage.cost + sum(_ACCESS_COSTS.get(_stride(index, axis), self._native) for index in accesses)
        return per_vector * -(-_typical_extent(axis) // self._native) / _typical_extent(axis)

    def _vector_row_axis(self) -> Var | None:
        """The row axis to put in lanes, or None if each stage does better with one of its own."""
        stages, rows = self._kernel.stages, self._kernel.rows
        ragged = {var for stage in stages for axis in (*rows, *stage.axes) for var in variables(axis.extent)}
        candidates = [row for row in reversed(rows) if row not in ragged]
        if not any(stage.axes for stage in stages):
            # Stores stay adjacent unless the last axis is too short to fill a vector.
            if candidates and _typical_extent(candidates[0]) >= _SHORTEST_TILED_AXIS:
                return candidates[0]
            return min(candidates, key=lambda axis: self._stage_cost(stages[0], axis), default=None)

        def total(axis: Var | None) -> float:
            cost = 0.0
            for stage in stages:
                points = hint(arith.points(stage.axes))
                if axis is not None:
                    cost += points * self._stage_cost(stage, axis)
                else:
                    folds = sum(statement.combine is not None for statement in stage.statements)
                    best = min((self._stage_cost(stage, own) for own in stage.axes), default=stage.cost)
                    cost += points * best + folds * self._native
            return cost

        return min([None, *candidates], key=total)

    def _lanes(self, axis: Var, stages: Sequence[Stage]) -> int:
        """Several registers at a time hide latency, as long as the registers last."""
        nodes = list(expr.walk(value for stage in stages for value in stage.values))
        lanes = self._native * (4 if self._target.registers >= 32 else 2)
        if any(node.dtype.itemsize == 8 and axis in node.variables for node in nodes):
            lanes //= 2
        if max(stage.cost for stage in stages) > 80:
            lanes //= 2
        while lanes > self._native and isinstance(axis.extent, int) and lanes > axis.extent:
            lanes //= 2
        return max(lanes, self._native)

    def _rows(
        self, rows: tuple[Var, ...], stages: Sequence[Stage], budget: int, *, share: bool, vector: bool
    ) -> tuple[Node, ...]:
        """Loops over `rows`, the last in lanes if `vector`, round the stages."""
        if vector and (tiled := self._tiled(rows, stages, share)) is not None:
            return tiled
        whole = next((at for at, axis in enumerate(rows) if cuts(axis, stages, budget)), len(rows))
        if share:
            leading = _leading_axes(rows[: min(whole, len(rows) - vector)])
            if hint(arith.points(leading)) >= _ENOUGH_TO_SHARE or (whole == len(rows) and not vector):
                rest = self._rows(rows[len(leading) :], stages, budget, share=False, vector=vector)
                return (Shared(leading, rest),)
            if whole == len(rows):
                return self._shared_blocks(rows, stages, budget)
        if not rows:
            return tuple(node for stage in stages for node in self._stage(stage, budget))
        axis, nodes = rows[0], list[Node]()
        places = cuts(axis, stages, budget)
        for own, rewriter in pieces(axis, places) if places else [((axis,), Rewriter())]:
            piece = [stage.rewritten(rewriter) for stage in stages]
            rest_axes, left = tuple(map(rewriter.var, rows[1:])), budget // (len(places) + 1)
            in_lanes = vector and len(rows) == 1
            if not own:
                # A loop of one turn, so that values computed from this row's locals end with the row.
                body = self._rows(rest_axes, piece, left, share=share, vector=vector and not in_lanes)
                nodes.append(AxisLoop(Var(1), body))
            elif share and places:
                nodes += self._rows(own + rest_axes, piece, 1 if in_lanes else left, share=True, vector=vector)
            elif in_lanes:
                nodes.append(self._vector_rows_loop(own[0], piece, left))
            else:
                nodes.append(AxisLoop(own[0], self._rows(rest_axes, piece, left, share=share, vector=vector)))
        return tuple(nodes)

    def _vector_rows_loop(self, axis: Var, stages: Sequence[Stage], budget: int) -> AxisLoop:
        lanes = self._lanes(axis, stages)
        body = self._rows((), stages, budget, share=False, vector=False)
        if any(stage.axes for stage in stages):
            self._rows_per_vector = max(self._rows_per_vector, lanes)
            return AxisLoop(axis, body, lanes)
        return AxisLoop(axis, body, lanes, self._streamed(axis, stages))

    def _shared_blocks(self, rows: tuple[Var, ...], stages: Sequence[Stage], budget: int) -> tuple[Node, ...]:
        """Too few outer points to share, so the vectorised axis is shared too, in blocks."""
        axis = rows[-1]
        size = self._lanes(axis, stages)
        if not any(stage.axes for stage in stages):
            while size < _LONGEST_BLOCK and size * _ENOUGH_TO_SHARE < hint(arith.points(rows)):
                size *= 2
        block, within = blocks_of(axis.extent, size)
        rewriter = Rewriter({axis: block * size + within})
        loop = self._vector_rows_loop(within, [stage.rewritten(rewriter) for stage in stages], budget)
        return (Shared((*rows[:-1], block), (loop,)),)

    def _stage(self, stage: Stage, budget: int) -> tuple[Node, ...]:
        axes, vector = stage.axes, bool(stage.axes) and not self._vector_rows
        if vector:
            best = min(reversed(axes), key=lambda axis: self._stage_cost(stage, axis))
            axes = (*(axis for axis in axes if axis is not best), best)
        lanes = self._lanes(axes[-1], [stage]) if vector else 1
        body = self._inner(axes, stage, budget, lanes)
        reductions = tuple(statement for statement in stage.statements if statement.combine is not None)
        if not reductions:
            return body
        terms = largest_points(axes[:-1]) * arith.ceil_div(largest_points(axes[-1:]), lanes)
        return (Reduction(reductions, body, lanes, terms),)

    def _inner(self, axes: tuple[Var, ...], stage: Stage, budget: int, lanes: int) -> tuple[Node, ...]:
        if not axes:
            return (Statements(stage.statements),)
        places, nodes = cuts(axes[0], [stage], budget), list[Node]()
        for own, rewriter in pieces(axes[0], places) if places else [(axes[:1], Rewriter())]:
            piece = Stage((), stage.statements).rewritten(rewriter)
            body = self._inner(axes[1:], piece, budget // (len(places) + 1), lanes)
            if not own:
                nodes += body
            elif len(axes) == 1 and lanes > 1:
                nodes.append(AxisLoop(own[0], body, lanes, self._streamed(own[0], [piece])))
            else:
                nodes.append(AxisLoop(own[0], body))
        return tuple(nodes)

    def _streamed(self, axis: Var, stages: Sequence[Stage]) -> tuple[Statement, ...]:
        """Stores too large to stay in cache skip it, which saves reading each line before writing it."""
        statements = [statement for stage in stages for statement in stage.statements]
        read = {buffer for buffer, _ in expr.loads(statement.value for statement in statements)}
        # Peeling up to an aligned address would make a sum's order depend on that address.
        if not self._target.is_x86 or any(statement.combine for statement in statements):
            return ()
        large = [
            statement
            for statement in statements
            if statement.buffer in self._kernel.outputs
            and statement.buffer not in read
            and hint(statement.buffer.nbytes) >= self._target.l3_bytes // 2
            and coefficient(statement.index, axis) == 1
        ]
        return tuple(large) if _typical_extent(axis) >= _SHORTEST_STREAMED_RUN else ()

    def _tiled(self, rows: tuple[Var, ...], stages: Sequence[Stage], share: bool) -> tuple[Node, ...] | None:
        """Loops over tiles, if some loads run along another axis than the stores do."""
        if len(stages) > 1 or stages[0].axes or _typical_extent(rows[-1]) < _SHORTEST_TILED_AXIS:
            return None
        columns, (stage,) = rows[-1], stages
        across = [
            (buffer, index)
            for buffer, index in expr.loads(stage.values)
            if coefficient(index, columns) not in (None, *_ACCESS_COSTS) and not expr.lookup_values(index)
        ]
        for axis in reversed(rows[:-1]):
            crossing = [(buffer, index) for buffer, index in across if coefficient(index, axis) == 1]
            if crossing and _typical_extent(axis) >= _SHORTEST_TILED_AXIS:
                break
        else:
            return None
        height, width = _UNCACHED_TILE if hint(crossing[0][0].nbytes) > self._target.l3_bytes // 4 else _CACHED_TILE
        (row_block, row), (column_block, column) = blocks_of(axis.extent, height), blocks_of(columns.extent, width)
        corner = Rewriter({axis: row_block * height, columns: column_block * width})
        # A pitch that is not a power of two spreads a tile's columns over the cache's sets.
        pitch = width + WIDEST_BLOCK
        tiles: dict[tuple[Buffer, Index], Transpose] = {}
        for buffer, index in crossing:
            tile = Buffer(f"{buffer.name}.tile", buffer.dtype, (height * pitch,), (1,))
            self._tiles.append(tile)
            start, stride = corner.index(index), coefficient(index, columns) or 0
            tiles[buffer, index] = Transpose(tile, pitch, buffer, start, stride, row.extent, column.extent)

        def from_tile(buffer: Buffer, index: Index) -> Expr:
            found = tiles.get((buffer, index))
            return expr.load(found.tile, row * pitch + column) if found else expr.load(buffer, index)

        inside = Rewriter({axis: row_block * height + row, columns: column_block * width + column})
        stage = stage.rewritten(Rewriter(on_load=from_tile)).rewritten(inside)
        body: tuple[Node, ...] = (*tiles.values(), AxisLoop(row, (self._vector_rows_loop(column, [stage], 1),)))
        outer = (*(each for each in rows[:-1] if each is not axis), row_block, column_block)
        if share:
            return (Shared(outer, body),)
        for each in reversed(outer):
            body = (AxisLoop(each, body),)
        return body


def _leading_axes(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    """The fewest axes that share out evenly. Each costs a division per point, and symbols may shrink."""
    for count in range(1, len(axes)):
        points = arith.points(axes[:count])
        if isinstance(points, int) and points >= 4 * _ENOUGH_TO_SHARE:
            return axes[:count]
    return axes
