"""Computes sets of rows in the new graph, and moves tensors into and out of their packed form.

The packed form of a tensor has one row for each member of a set, and then all its own dimensions, with the axes of the
rows divided out. So `[batch, heads, length, width]`, packed by tokens, is `[tokens, 1, heads, 1, width]`.
"""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import fx

from fusewright.demand.axes import Axes, Shape, factors, sizes_of, without
from fusewright.demand.builder import Builder
from fusewright.demand.facts import dtype_of
from fusewright.demand.peaks import Formula, evaluate
from fusewright.demand.regions import Part
from fusewright.demand.rows import (
    HIDING_PENALTY,
    UNDERFLOW,
    Closure,
    Either,
    Graded,
    Indexed,
    Keys,
    Masking,
    Recast,
    Rows,
    Shifted,
    Strip,
    Visible,
    Where,
    Window,
    WithEmpty,
    are_pairs,
)
from fusewright.ir.algebra.index import Index, product
from fusewright.lowering.rules.counted.packed_rows import take_rows
from fusewright.lowering.table import aten, math_type

# Two scores may lie twice their bound apart. The rest is room for rounding, and for the rounding of a large bias.
_BOUNDS_APART = 2.5
_ROUNDING = 2**-6


class Marks:
    """`early` gives the new graph's copy of an early node. `peak` bounds the scores of attention."""

    def __init__(self, builder: Builder, early: Callable[[fx.Node], fx.Node], peak: Formula) -> None:
        self._builder = builder
        self._peak = functools.cache(lambda: evaluate(peak, builder, early, {}))
        self._early = early
        self.flags = self._once(self._flags)
        self.positions = self._once(self._positions)
        self._slots = self._once(self._find_slots)
        self._visible = functools.cache(self._find_visible)

    def _once(self, compute: Callable[[Rows], fx.Node]) -> Callable[[Rows], fx.Node]:
        @functools.cache
        def cached(rows: Rows) -> fx.Node:
            with self._builder.on_behalf_of(rows.cause, is_shared=True):
                return compute(rows)

        return cached

    def pack(self, x: fx.Node, part: Part) -> fx.Node:
        build = self._builder
        row = without(build.sizes(x), part.axes)
        taken = self.take(self._rows_first(x, part.axes), self.positions(part.rows), len(part.axes))
        return build.reshape(taken, (build.sizes(taken)[0], *row))

    def unpack(self, packed: fx.Node, part: Part, shape: Shape) -> fx.Node:
        """The other rows are zero."""
        build = self._builder
        rest = [axis for axis in factors(shape, part.axes) if axis not in part.axes]
        rows = build.reshape(packed, (build.sizes(packed)[0], *sizes_of(rest)))
        taken = self.take(rows, build.reshape(self._slots(part.rows), sizes_of(part.axes)))
        order = [[*part.axes, *rest].index(axis) for axis in factors(shape, part.axes)]
        return self.cleared(build.reshape(build.permute(taken, order), shape), self.spread(part, shape))

    def take(self, x: fx.Node, positions: fx.Node, row_dims: int = 1) -> fx.Node:
        sizes = (*self._builder.sizes(positions), *self._builder.sizes(x)[row_dims:])
        return self._builder.call(take_rows, (x, positions, row_dims), sizes, dtype_of(x))

    def cleared(self, x: fx.Node, kept: fx.Node, fill: float = 0) -> fx.Node:
        return self._builder.pointwise(aten.where.self, kept, x, self._builder.full((), fill, dtype_of(x)))

    def spread(self, part: Part, shape: Shape) -> fx.Node:
        """Which elements of a tensor of this shape are in the rows."""
        build = self._builder
        every = factors(shape, part.axes)
        flags = build.reshape(self.flags(part.rows), sizes_of(part.axes))
        flags = build.permute(flags, [part.axes.index(axis) for axis in every if axis in part.axes])
        flags = build.reshape(flags, [axis.size if axis in part.axes else 1 for axis in every])
        dims = {axis.dim for axis in part.axes}
        flags = build.expand(flags, tuple(axis.size if axis.dim in dims else 1 for axis in every))
        return build.expand(build.reshape(flags, [size if dim in dims else 1 for dim, size in enumerate(shape)]), shape)

    def _rows_first(self, x: fx.Node, axes: Axes) -> fx.Node:
        """A view whose first dimensions are these axes."""
        every = factors(self._builder.sizes(x), axes)
        order = [*map(every.index, axes), *(at for at, axis in enumerate(every) if axis not in axes)]
        return self._builder.permute(self._builder.reshape(x, sizes_of(every)), order)

    def _positions(self, rows: Rows) -> fx.Node:
        """The rows of a set, in order."""
        build = self._builder
        if not isinstance(rows, Strip):
            return build.rows_of(self.flags(rows))
        start, length, step, _ = rows.window
        return build.pointwise(aten.add.Tensor, build.pointwise(aten.mul.Tensor, build.arange(length), step), start)

    def _find_slots(self, rows: Rows) -> fx.Node:
        """Where each row is in the packed form. One that is not there has the place of another."""
        build = self._builder
        if isinstance(rows, Strip):
            start, length, step, size = rows.window
            distance = build.pointwise(aten.sub.Tensor, build.arange(size), start)
            return build.pointwise(
                aten.clamp.default, build.pointwise(aten.floor_divide.default, distance, step), 0, length - 1
            )
        counts = build.call(aten.cumsum.default, (self.flags(rows), 0), (rows.total,), torch.int64)
        return build.pointwise(aten.clamp_min.default, build.pointwise(aten.sub.Tensor, counts, 1), 0)

    def _flags(self, rows: Rows) -> fx.Node:
        """Whether each row is in a set. An empty set gets the first, so no op needs a case for having none."""
        build = self._builder
        flags = build.reshape(self._members(rows), (rows.total,))
        if isinstance(rows, Strip | WithEmpty | Indexed | Recast | Either | Closure) or are_pairs(rows):
            return flags
        is_first = build.pointwise(aten.eq.Scalar, build.arange(rows.total), 0, dtype=torch.bool)
        return self._or(flags, self._and(is_first, self._not(self._any(flags, 0))))

    def _members(self, rows: Rows) -> fx.Node:
        build = self._builder
        match rows:
            case WithEmpty(rows=Where(axes=axes)):
                flags = build.reshape(self._members(rows.rows), sizes_of(axes))
                in_order = sorted(range(len(axes)), key=lambda at: axes[at].dim)
                empty = [self._not(self._any(flags, at)) for at in in_order[1:] or in_order]
                return functools.reduce(self._or, empty, flags)
            case Where():
                mask = self._rows_first(self._early(rows.mask), rows.axes)
                mask = build.first_along(mask, range(len(rows.axes), len(build.sizes(mask))))
                return build.pointwise(
                    aten.eq.Scalar if rows.equals else aten.ne.Scalar, mask, rows.value, dtype=torch.bool
                )
            case Graded():
                return functools.reduce(self._or, itertools.starmap(self._nonzero_rows, rows.gradients))
            case Strip():
                return self._placed(build.full((1, rows.window.length, 1), True, torch.bool), rows.window)
            case Indexed():
                return self._indexed(rows)
            case Recast():
                order = [old for _, old in rows.places if old is not None]
                flags = build.permute(build.reshape(self.flags(rows.rows), rows.sizes), order)
                flags = build.reshape(flags, [1 if old is None else size for size, old in rows.places])
                return build.expand(flags, tuple(size for size, _ in rows.places))
            case Shifted(window=window):
                before = window.size if rows.into_slice else window.length
                flags = build.reshape(self.flags(rows.rows), (rows.outer, before, rows.inner))
                return build.slice(flags, 1, *window[:3]) if rows.into_slice else self._placed(flags, window)
            case Either():
                return functools.reduce(self._or, map(self.flags, rows.parts))
            case Visible(sizes=sizes):
                return build.expand(self._visible(rows), (sizes[0], *sizes[2:]))
            case Keys(visible=Visible(sizes=sizes)):
                shape = sizes[0], 1, sizes[2]
                queries = None if rows.queries is None else build.reshape(self.flags(rows.queries), shape)
                return build.expand(self._seen(self._visible(rows.visible), queries), (sizes[0], 1, sizes[3]))
        assert isinstance(rows, Closure)
        return self._closure(rows)

    def _nonzero_rows(self, node: fx.Node, axes: Axes) -> fx.Node:
        build = self._builder
        flags = build.pointwise(aten.ne.Scalar, self._rows_first(self._early(node), axes), 0, dtype=torch.bool)
        sizes = build.sizes(flags)
        return self._any(build.reshape(flags, (product(sizes[: len(axes)]), product(sizes[len(axes) :]))), 1)

    def _placed(self, flags: fx.Node, window: Window) -> fx.Node:
        outer, _, inner = self._builder.sizes(flags)
        sizes = outer, window.size, inner
        stop = window.start + window.length * window.step
        arguments = self._builder.full(sizes, False, torch.bool), flags, 1, window.start, stop, window.step
        return self._builder.call(aten.slice_scatter.default, arguments, sizes, torch.bool)

    def _indexed(self, rows: Indexed) -> fx.Node:
        build = self._builder
        none = build.full(rows.shape, False, torch.bool)
        given = list(map(self._early, rows.indices))
        # A bad index is left for the user's own op to report.
        if rows.dim is None:
            indices = [self._clamped(index, -size, size - 1) for index, size in zip(given, rows.shape, strict=True)]
            arguments = none, indices, build.full((), True, torch.bool)
            return build.call(aten.index_put.default, arguments, rows.shape, torch.bool)
        alike = [dim for dim, size in enumerate(rows.shape) if size == 1 and dim != rows.dim]
        index = self._clamped(build.first_along(given[0], alike), 0, rows.shape[rows.dim] - 1)
        return build.call(aten.scatter.value, (none, rows.dim, index, True), rows.shape, torch.bool)

    def _clamped(self, index: fx.Node, least: Index, most: Index) -> fx.Node:
        return self._builder.pointwise(aten.clamp.default, self._builder.cast(index, torch.int64), least, most)

    def _closure(self, rows: Closure) -> fx.Node:
        """The queries and what they see. In a sequence where those see yet others, it is all that any query sees."""
        sequences, _, length, _ = rows.layers[0].sizes
        visible = functools.reduce(self._or, map(self._visible, rows.layers))
        queries = self._builder.reshape(self.flags(rows.queries), (sequences, 1, length))
        near = self._or(queries, self._seen(visible, queries))
        is_open = self._any(self._and(self._seen(visible, near), self._not(near)), 2)
        return self._or(near, self._and(is_open, self._seen(visible, None)))

    def _seen(self, visible: fx.Node, queries: fx.Node | None) -> fx.Node:
        """Which keys these queries see. Both are `[sequences, 1, length]`."""
        if queries is None:
            return self._any(visible, 1)
        if self._builder.sizes(visible)[1] == 1:
            return self._and(visible, self._any(queries, 2))
        return self._any(self._and(visible, self._builder.permute(queries, (0, 2, 1))), 1)

    def on_scores(self, step: Masking, sizes: Shape) -> fx.Node:
        """A mask as `[sequences, heads, queries, keys]`, with a size of 1 wherever it does not vary."""
        build = self._builder
        mask = build.reshape(build.expand(self._early(step.mask), step.shape), sizes)
        mask = build.first_along(mask, [dim for dim, varies in enumerate(step.varies) if not varies])
        return mask if step.hides_where else self._not(mask)

    def _find_visible(self, rows: Visible) -> fx.Node:
        """It is `[sequences, queries, keys]`, or has a size of 1 where it does not vary."""
        build = self._builder
        steps = [self._scaled(step, rows) for step in rows.steps]
        if rows.is_causal:
            queries = build.reshape(build.arange(rows.sizes[2]), (1, 1, rows.sizes[2], 1))
            steps.append(
                (build.pointwise(aten.gt.Tensor, build.arange(rows.sizes[3]), queries, dtype=torch.bool), -math.inf)
            )
        if rows.zeroes_masked_rows and all(fill == -math.inf for _, fill in steps):
            hidden = functools.reduce(self._or, (mask for mask, _ in steps))
        else:
            hidden = self._hidden_by_penalties(rows, steps)
        visible = self._any(self._not(hidden), 1)
        sizes = build.sizes(visible)
        return build.reshape(visible, (sizes[0], *sizes[2:]))

    def _scaled(self, step: Masking, rows: Visible) -> tuple[fx.Node, float | None]:
        """A mask and its fill, or a bias and None, as they reach the softmax."""
        build = self._builder
        mask = self.on_scores(step, rows.sizes)
        if step.fill is not None:
            return mask, step.fill * step.factor
        bias = build.cast(mask, math_type(dtype_of(rows.cause)))
        return (bias if step.factor == 1 else build.pointwise(aten.mul.Tensor, bias, step.factor)), None

    def _hidden_by_penalties(self, rows: Visible, steps: list[tuple[fx.Node, float | None]]) -> fx.Node:
        """A key is hidden by how far its penalty lies below the query's best. So if all are masked, none is hidden."""
        build = self._builder
        dtype = math_type(dtype_of(rows.cause))
        penalty = build.full((1, 1, 1, 1), 0, dtype)
        for mask, fill in steps:
            if fill is None:
                penalty = build.pointwise(aten.add.Tensor, penalty, mask)
            else:
                penalty = build.pointwise(aten.where.self, mask, build.full((), fill, dtype), penalty)
        best = build.reduce(aten.amax.default, penalty, [3])
        hidden = build.pointwise(aten.eq.Scalar, penalty, -math.inf, dtype=torch.bool)
        if not rows.zeroes_masked_rows:
            hidden = self._and(hidden, build.pointwise(aten.gt.Scalar, best, -math.inf, dtype=torch.bool))
        gap = build.pointwise(aten.sub.Tensor, best, penalty)
        if rows.is_moderate:
            hidden = self._or(hidden, build.pointwise(aten.ge.Scalar, gap, HIDING_PENALTY, dtype=torch.bool))
        if rows.is_bounded:
            apart = build.pointwise(aten.mul.Tensor, build.cast(self._peak(), dtype), _BOUNDS_APART)
            rounding = build.pointwise(aten.mul.Tensor, build.pointwise(aten.abs.default, best), _ROUNDING)
            needed = build.pointwise(aten.add.Tensor, rounding, build.pointwise(aten.add.Tensor, apart, UNDERFLOW))
            hidden = self._or(hidden, build.pointwise(aten.gt.Tensor, gap, needed, dtype=torch.bool))
        return hidden

    def _and(self, one: fx.Node, other: fx.Node) -> fx.Node:
        return self._builder.pointwise(aten.bitwise_and.Tensor, one, other)

    def _or(self, one: fx.Node, other: fx.Node) -> fx.Node:
        return self._builder.pointwise(aten.bitwise_or.Tensor, one, other)

    def _not(self, flags: fx.Node) -> fx.Node:
        return self._builder.pointwise(aten.logical_not.default, flags)

    def _any(self, flags: fx.Node, dim: int) -> fx.Node:
        return flags if self._builder.sizes(flags)[dim] == 1 else self._builder.reduce(aten.any.dims, flags, [dim])
