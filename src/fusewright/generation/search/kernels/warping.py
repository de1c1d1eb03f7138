"""Temperature, top-k, top-p and min-p, and the normalising of scores.

Each cut keeps the scores from some floor up, so nothing is sorted. A floor is found by bisecting the floats, over a
copy of only those scores that top-k may keep.
"""

import math
from collections.abc import Callable

from fusewright.cpu.math.exponential import exp
from fusewright.cpu.math.logarithm import log
from fusewright.generation.search.kernels.constraints import Choice
from fusewright.generation.search.kernels.rows import LANES, VECTOR, Row
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import F32, F64, I32, I64, Value

_INFINITY_BITS = 0x7F800000
_GROUPS_PER_KEPT = 4


def warp(choice: Choice) -> None:
    builder = choice.builder
    scores = choice.scores
    settings = choice.settings
    with builder.when(settings.number("do_sample").ne(0)):
        temperature = settings.number("temperature").to(F32)
        with builder.when(temperature.ne(1)):
            for chunk in scores.chunks():
                scores[chunk] = scores[chunk] / temperature
        top_k = builder.max(settings.integer("top_k"), choice.fewest)
        has_top_k = (settings.integer("top_k") > 0) & (top_k < scores.count)
        with builder.when(has_top_k | (settings.number("top_p") < 1) | (settings.number("min_p") > 0)):
            _cut(choice, top_k, has_top_k)


def normalise(choice: Choice) -> None:
    """Makes log-probabilities of the scores."""
    scores = choice.scores
    highest = scores.highest()
    logarithm = log(scores.total(lambda chunk: exp(scores[chunk] - highest)).to(F32))
    for chunk in scores.chunks():
        scores[chunk] = scores[chunk] - highest - logarithm


def _cut(choice: Choice, top_k: Value, has_top_k: Value) -> None:
    builder = choice.builder
    scores = choice.scores
    floor = builder.variable(builder.constant(F32, -math.inf))
    with builder.when(has_top_k):
        floor.value = _kth_highest(_group_maxima(scores, top_k, choice.room), top_k)
    candidates = _copied_from(scores, floor.value, choice.room)
    with builder.when(has_top_k):
        floor.value = _kth_highest(candidates, top_k)
    highest = candidates.highest()
    highest_floor = builder.variable(highest)
    with builder.when(choice.fewest > 1):
        highest_floor.value = _kth_highest(candidates, choice.fewest)
    with builder.when(choice.settings.number("top_p") < 1):
        floor.value = _top_p(choice, candidates, highest, floor.value, highest_floor.value)
    min_p_floor = (highest.to(F64) + log(choice.settings.number("min_p"))).to(F32)
    floor.value = builder.max(builder.min(min_p_floor, highest_floor.value), floor.value)
    for chunk in scores.chunks():
        scores[chunk] = builder.select(scores[chunk] < floor.value, -math.inf, scores[chunk])


def _top_p(choice: Choice, candidates: Row, highest: Value, floor: Value, highest_floor: Value) -> Value:
    """The floor below which at most `1 - top_p` of the probability lies.

    If the cut falls among equal scores, this also bans the first of those, which a stable sort would put below it.
    """
    builder = choice.builder
    weights = Row(choice.room.advance(F32, candidates.count), candidates.count)
    for chunk in candidates.chunks():
        weights[chunk] = builder.select(candidates[chunk] >= floor, exp(candidates[chunk] - highest), 0)

    def weight_below(bound: Value) -> Value:
        return weights.total(lambda chunk: builder.select(candidates[chunk] < bound, builder.max(weights[chunk], 0), 0))

    share = (1 - choice.settings.number("top_p")).to(F32).to(F64)
    spare = share * weight_below(builder.constant(F32, math.inf))
    cut = builder.min(_highest_where(builder, lambda bound: weight_below(bound) <= spare), highest_floor)
    affordable = (spare - weight_below(cut)) / exp(cut - highest).to(F64)
    dispensable = candidates.count_from(cut) - choice.fewest
    ties = builder.variable(builder.min(affordable, dispensable.to(F64)).to(I64))
    with builder.when(ties.value > 0), builder.loop(0, choice.scores.count) as token:
        is_dropped = choice.scores[token].eq(cut) & (ties.value > 0)
        with builder.when(is_dropped, rarely=True):
            choice.scores[token] = -math.inf
            ties.value = ties.value - 1
    return builder.max(cut, floor)


def _group_maxima(scores: Row, kept: Value, room: Value) -> Row:
    """The highest score of each of a few times `kept` groups. Few scores but the `kept` highest reach as many of these.

    The groups interleave, since likely tokens tend to have numbers close together.
    """
    builder = room.builder
    whole = scores.count & -LANES
    groups = builder.min((kept * _GROUPS_PER_KEPT + LANES) & -LANES, whole)
    with builder.loop(0, groups, LANES) as first:
        maxima = builder.variable(builder.constant(VECTOR, -math.inf))
        with builder.loop(first, whole, groups) as at:
            maxima.value = builder.max(builder.load(VECTOR, scores.pointer.advance(F32, at)), maxima.value)
        builder.store(maxima.value, room.advance(F32, first))
    return Row(room, groups)


def _copied_from(scores: Row, floor: Value, room: Value) -> Row:
    """A copy of the scores that reach the floor and are not banned."""
    builder = room.builder
    copy = Row(room, scores.count)
    count = builder.variable(builder.integer(0))

    def is_kept(score: Value) -> Value:
        return (score >= floor) & (score > -math.inf)

    for chunk in scores.chunks():
        end = builder.min(chunk.at + LANES, scores.count)
        with builder.when(builder.any(is_kept(scores[chunk]))), builder.loop(chunk.at, end) as token:
            score = scores[token]
            copy[count.value] = score
            count.value = count.value + is_kept(score).to(I64)
    return Row(room, count.value)


def _kth_highest(row: Row, k: Value) -> Value:
    return _highest_where(k.builder, lambda bound: row.count_from(bound) >= k)


def _highest_where(builder: Builder, holds: Callable[[Value], Value]) -> Value:
    """The highest finite float for which something holds that also holds for all below, or else minus infinity."""

    def float_at(rank: Value) -> Value:
        magnitude = builder.max(rank, -rank).to(I32).bitcast(F32)
        return builder.select(rank < 0, -magnitude, magnitude)

    low = builder.variable(builder.integer(-_INFINITY_BITS))
    high = builder.variable(builder.integer(_INFINITY_BITS))
    with builder.repeat(lambda: high.value - low.value > 1):
        middle = (low.value + high.value) >> 1
        is_held = holds(float_at(middle))
        low.value = builder.select(is_held, middle, low.value)
        high.value = builder.select(is_held, high.value, middle)
    return float_at(low.value)
