"""Non-maximum suppression. The boxes come best first, and the host walks them:

for each box:
    if it is still kept:                  the host loads that
        kept[later] &= not overlapping    one vector loop, to the end of the box's group
"""

import functools

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Var, hint
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.control import for_loop, load_integer
from fusewright.ir.expr import Expr, where
from fusewright.ir.ordered import Scan
from fusewright.ir.rewrite import lookup
from fusewright.ir.routines.selection import Selection
from fusewright.lowering.control import row_of
from fusewright.lowering.learning import Learning, learns_size
from fusewright.lowering.rules.counted.chosen import Chosen
from fusewright.lowering.rules.vision import operators
from fusewright.lowering.table import RULES_BY_NAME, Body, Lowering, Point, read, require, rule

_CORNERS = _LEFT, _TOP, _RIGHT, _BOTTOM = range(4)


def _exceeds(value: Expr, threshold: float) -> Expr:
    """Compares as in float64, without widening."""
    rounded = value.like(threshold)
    return value >= rounded if rounded.number > threshold else value > rounded


def _overlap(best: list[Expr], other: list[Expr]) -> Expr:
    """The intersection of two boxes over their union. It is NaN, which suppresses nothing, if either has one."""

    def shared(low: int, high: int) -> Expr:
        start = where(best[low] < other[low], other[low], best[low])
        end = where(other[high] < best[high], other[high], best[high])
        return where(end - start > 0, end - start, 0)

    def area(box: list[Expr]) -> Expr:
        return (box[_RIGHT] - box[_LEFT]) * (box[_BOTTOM] - box[_TOP])

    intersection = shared(_LEFT, _RIGHT) * shared(_TOP, _BOTTOM)
    return intersection / (area(best) + area(other) - intersection)


def _later_in_group(op: Lowering, groups: Strided) -> Strided:
    """For each element, how many follow it in its run of equal ones."""
    (count,) = groups.sizes
    from_end = Var(count)
    at = count - 1 - from_end
    is_last = read(groups, [at]).ne(read(groups, [arith.minimum(at + 1, count - 1)]))
    lasts = op.temporary(torch.int64, [count])
    own_or_none = where(is_last, expr.of_index(at), expr.of_index(count - 1))
    op.steps.append(Scan(lasts, (), from_end, own_or_none, (op.origin,), Combine.MIN, (from_end,)))
    return op.compute(torch.int64, groups, lambda at: read(lasts.whole, [count - 1 - at[0]]) - expr.of_index(at[0]))


def _suppress(op: Lowering, boxes: Strided, coordinate: Body, groups: Strided | None, threshold: float) -> Strided:
    """Gives 1 for each box that is kept, and 0 for the others. `coordinate` reads `boxes`, with the best first."""
    require(op.device.type == "cpu", "it walks the boxes one by one")
    count = boxes.sizes[0]
    kept = op.define(op.temporary(torch.int64, [count]), lambda _: expr.of_index(1))
    if count in (0, 1):
        return kept
    planes = op.define(op.temporary(boxes.dtype, [4, count]), lambda at: coordinate(at[::-1]))
    box = Symbol("box", 0, 0)
    is_kept = Symbol("is_kept", 0, 1)
    step = op.part("box")
    later: Index = count - 1 - box
    if groups is not None:
        later = Symbol("later", 0, max(hint(count) // 2, 2))
        step.steps.append(load_integer(later, row_of(_later_in_group(op, groups), box), op.origin))

    def stays(at: Point) -> Expr:
        other = box + 1 + at[0]
        corners = ([read(planes, [corner, each]) for corner in _CORNERS] for each in (box, other))
        return where(_exceeds(_overlap(*corners), threshold), 0, read(kept, [other]))

    step.update(Strided(kept.buffer, (later,), (1,), box + 1), stays)
    body = [load_integer(is_kept, row_of(kept, box), op.origin), for_loop(is_kept, step.steps, op.origin)]
    op.steps.append(for_loop(count, body, op.origin, box))
    return kept


def _require_boxes(boxes: Strided) -> None:
    require(boxes.dtype in operators.BOX_TYPES, "the boxes are not float32 or float64")


@rule(operators.unsuppressed)
def _unsuppressed(op: Lowering, boxes: Strided, groups: Strided | None, threshold: float) -> None:
    _require_boxes(boxes)
    kept = _suppress(op, boxes, functools.partial(read, boxes), groups, threshold)
    op.define(op.result, functools.partial(read, kept))


@rule(operators.nms)
@learns_size
def _nms(op: Learning, boxes: Strided, scores: Strided, threshold: float) -> None:
    _require_boxes(boxes)
    require(boxes.dtype == scores.dtype, "eager refuses these dtypes")
    (count,) = scores.sizes
    if count == 0:
        op.size_results(0)
        return
    order = op.temporary(torch.int64, [count]).whole
    op.steps.append(Selection(order, scores, (op.origin,), descending=True, stable_from=0))
    kept = _suppress(op, boxes, lambda at: read(boxes, [lookup(read(order, at[:1]), count), at[1]]), None, threshold)
    chosen = Chosen(op, [count], lambda at: read(kept, at, torch.bool))
    ranks = chosen.positions(op.size_results(chosen.count, most=count))
    op.define(op.result, lambda at: read(order, [lookup(read(ranks, at), count)]))


RULES_BY_NAME[operators.TORCHVISION_NMS] = _nms
