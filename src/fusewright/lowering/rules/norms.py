"""Layer, RMS, group and batch normalisation."""

import functools
from collections.abc import Sequence

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, product, typical
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply
from fusewright.ir.ops import Op
from fusewright.lowering.rules.pointwise import rsqrt
from fusewright.lowering.rules.reductions import count, total
from fusewright.lowering.table import Lowering, Point, aten, math_type, read, require, require_elements, reshaped, rule

_FEWEST_PIXELS_BY_CHANNEL = 32
_WORTH_SAMPLING = 1 << 20
_SAMPLED_ONE_IN = 16


def _mean_and_variance(
    op: Lowering, x: Strided, dims: Sequence[int], sample: Strided | None = None
) -> tuple[Strided, Strided]:
    """The moments of `x`, from its deviations from a rough mean: that of `sample`, or else of all of it."""
    sample = sample or x
    require_elements(*(x.sizes[dim] for dim in dims))
    dtype = math_type(x.dtype)
    elements = count(x, dims, dtype)
    summed = op.reduce(Combine.SUM, dtype, sample, dims, functools.partial(read, sample))
    rough = op.compute(dtype, summed, lambda point: read(summed, point) / count(sample, dims, dtype))

    def deviation(point: Point) -> Expr:
        return read(x, point, dtype) - read(rough, point)

    # The deviations' own mean is the first pass's rounding error; a constant row must have none.
    linear = total(op, x, dims, dtype, deviation)
    square = total(op, x, dims, dtype, lambda point: deviation(point) * deviation(point))
    error = op.compute(dtype, summed, lambda point: linear(point) / elements)
    return (
        op.compute(dtype, summed, lambda at: read(rough, at) + read(error, at)),
        op.compute(
            dtype, summed, lambda at: apply(Op.MAXIMUM, square(at) / elements - read(error, at) * read(error, at), 0)
        ),
    )


def _inverse_deviation(op: Lowering, variance: Strided, eps: float) -> Strided:
    dtype = math_type(variance.dtype)
    return op.compute(dtype, variance, lambda point: rsqrt(read(variance, point, dtype) + eps))


def _affine(value: Expr, weight: Strided | None, bias: Strided | None, point: Point) -> Expr:
    scale = value.like(1) if weight is None else read(weight, point, value.dtype)
    return value * scale if bias is None else apply(Op.FMA, value, scale, read(bias, point, value.dtype))


def _save(op: Lowering, result: Buffer, statistic: Strided) -> None:
    op.define(result, lambda point: read(statistic, reshaped(point, result.sizes, statistic.sizes)))


@rule(aten.native_layer_norm)
def _layer_norm(
    op: Lowering, x: Strided, shape: list[Index], weight: Strided | None, bias: Strided | None, eps: float
) -> None:
    mean, variance = _mean_and_variance(op, x, range(x.rank - len(shape), x.rank))
    scale = _inverse_deviation(op, variance, eps)
    op.define(
        op.result, lambda at: _affine((read(x, at, mean.dtype) - read(mean, at)) * read(scale, at), weight, bias, at)
    )
    _save(op, op.nth_result(1), mean)
    _save(op, op.nth_result(2), scale)


@rule(aten._fused_rms_norm)
def _rms_norm(op: Lowering, x: Strided, shape: list[Index], weight: Strided | None, eps: float | None) -> None:
    dims = range(x.rank - len(shape), x.rank)
    dtype = math_type(x.dtype)
    squares = op.reduce(Combine.SUM, dtype, x, dims, lambda at: read(x, at, dtype) * read(x, at, dtype))
    mean_square = op.compute(dtype, squares, lambda point: read(squares, point) / count(x, dims, dtype))
    scale = _inverse_deviation(op, mean_square, torch.finfo(dtype).eps if eps is None else eps)
    op.define(op.result, lambda at: _affine(read(x, at, dtype) * read(scale, at), weight, None, at))
    _save(op, op.nth_result(1), scale)


@rule(aten.native_group_norm)
def _group_norm(
    op: Lowering, x: Strided, weight: Strided | None, bias: Strided | None, *shape_groups_eps: float
) -> None:
    *_, groups, eps = shape_groups_eps
    per_group = arith.exact_quotient(x.sizes[1], groups) if isinstance(groups, int) else None
    require(per_group is not None, "the size of a group is not known")
    assert per_group is not None and isinstance(groups, int)
    if _has_interleaved_groups(op, x, groups):
        _group_norm_by_channels(op, x, weight, bias, (groups, per_group), eps)
        return
    grouped = _in_groups(x, groups, per_group)
    mean, variance = _mean_and_variance(op, grouped, range(2, grouped.rank))
    scale = _inverse_deviation(op, variance, eps)

    def body(point: Point) -> Expr:
        group = [point[0], arith.floor_div(point[1], per_group), *point[1:]]
        normalised = (read(x, point, mean.dtype) - read(mean, group)) * read(scale, group)
        return _affine(normalised, weight, bias, [point[1]])

    op.define(op.result, body)
    _save(op, op.nth_result(1), mean)
    _save(op, op.nth_result(2), scale)


def _in_groups(x: Strided, groups: Index, per_group: Index) -> Strided:
    sizes = (x.sizes[0], groups, per_group, *x.sizes[2:])
    return Strided(x.buffer, sizes, (x.strides[0], x.strides[1] * per_group, *x.strides[1:]), x.offset)


def _has_interleaved_groups(op: Lowering, x: Strided, groups: int) -> bool:
    """Whether a group norm's input is large and channels-last, and so is better reduced channel by channel.

    A pass over one group would use a little of each cache line that it fetches.
    """
    is_large = typical(product(x.sizes[2:])) >= _FEWEST_PIXELS_BY_CHANNEL
    return groups > 1 and x.strides[1] == 1 and is_large


def _group_norm_by_channels(
    op: Lowering, x: Strided, weight: Strided | None, bias: Strided | None, grouping: tuple[Index, Index], eps: float
) -> None:
    """A group norm from the statistics of each channel.

    A group's variance is the mean of its channels' variances, plus the variance of their means.
    """
    means, variances = _mean_and_variance(op, x, range(2, x.rank))
    mean, between = _mean_and_variance(op, _in_groups(means, *grouping), [2])
    dtype = mean.dtype
    grouped = _in_groups(variances, *grouping)
    within = total(op, grouped, [2], dtype, functools.partial(read, grouped))
    variance = op.compute(dtype, mean, lambda at: read(between, at) + within(at) / count(grouped, [2], dtype))
    inverse = _inverse_deviation(op, variance, eps)

    def of_group(statistic: Strided, point: Point) -> Expr:
        return read(statistic, [point[0], arith.floor_div(point[1], grouping[1]), *point[1:]])

    centre = op.compute(dtype, means, functools.partial(of_group, mean))
    scale = op.compute(dtype, means, lambda at: _affine(of_group(inverse, at), weight, None, at[1:2]))

    def body(point: Point) -> Expr:
        scaled = (read(x, point, dtype) - read(centre, point)) * read(scale, point)
        return _affine(scaled, None, bias, point[1:2])

    op.define(op.result, body)
    _save(op, op.nth_result(1), mean)
    _save(op, op.nth_result(2), inverse)


def _per_channel(statistic: Strided) -> Strided:
    return Strided(statistic.buffer, statistic.sizes[1:2], statistic.strides[1:2], statistic.offset)


def _normalise_channels(
    op: Lowering, x: Strided, weight: Strided | None, bias: Strided | None, mean: Strided, inverse: Strided
) -> None:
    dtype = inverse.dtype
    scale = op.compute(dtype, inverse, lambda point: _affine(read(inverse, point), weight, None, point))

    def body(point: Point) -> Expr:
        return _affine(read(x, point, dtype) - read(mean, point[1:2], dtype), scale, bias, point[1:2])

    op.define(op.result, body)


@rule(aten._native_batch_norm_legit_no_training)
def _batch_norm_inference(
    op: Lowering,
    x: Strided,
    weight: Strided | None,
    bias: Strided | None,
    mean: Strided,
    variance: Strided,
    _momentum: float,
    eps: float,
) -> None:
    inverse = _inverse_deviation(op, variance, eps)
    _normalise_channels(op, x, weight, bias, mean, inverse)
    _save(op, op.nth_result(1), mean)
    _save(op, op.nth_result(2), inverse)


@rule(aten._native_batch_norm_legit.no_stats)
def _batch_norm_training(
    op: Lowering, x: Strided, weight: Strided | None, bias: Strided | None, training: bool, _: float, eps: float
) -> None:
    require(training, "it has no statistics to use")
    _normalise_batch(op, x, weight, bias, eps)


def _sample_of_batch(op: Lowering, x: Strided) -> Strided | None:
    """The first few images of a large batch on a GPU, whose mean saves a pass over the rest.

    The mean of one part in n is within the root of n standard deviations of the whole's, whatever the data. So the
    variance loses at most a factor of n in precision, and next to nothing if the batch is shuffled.
    """
    batch, *others = x.sizes
    if op.products.is_for_cpu or not isinstance(batch, int) or typical(product(x.sizes)) < _WORTH_SAMPLING:
        return None
    return Strided(x.buffer, (-(-batch // _SAMPLED_ONE_IN), *others), x.strides, x.offset)


def _normalise_batch(
    op: Lowering, x: Strided, weight: Strided | None, bias: Strided | None, eps: float
) -> tuple[Strided, Strided]:
    mean, variance = map(_per_channel, _mean_and_variance(op, x, [0, *range(2, x.rank)], _sample_of_batch(op, x)))
    inverse = _inverse_deviation(op, variance, eps)
    _normalise_channels(op, x, weight, bias, mean, inverse)
    _save(op, op.nth_result(1), mean)
    _save(op, op.nth_result(2), inverse)
    return mean, variance


@rule(aten._native_batch_norm_legit_functional)
def _batch_norm_tracking(
    op: Lowering,
    x: Strided,
    weight: Strided | None,
    bias: Strided | None,
    running_mean: Strided,
    running_variance: Strided,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    if not training:
        _batch_norm_inference(op, x, weight, bias, running_mean, running_variance, momentum, eps)
        for number, kept in ((3, running_mean), (4, running_variance)):
            op.define(op.nth_result(number), functools.partial(read, kept))
        return
    mean, variance = _normalise_batch(op, x, weight, bias, eps)
    elements = count(x, [0, *range(2, x.rank)], mean.dtype)

    def blend(new: Strided, factor: Expr, old: Strided, point: Point) -> Expr:
        return read(new, point) * factor * momentum + read(old, point, new.dtype) * (1 - momentum)

    op.define(op.nth_result(3), functools.partial(blend, mean, expr.const(1, mean.dtype), running_mean))
    op.define(op.nth_result(4), functools.partial(blend, variance, elements / (elements - 1), running_variance))
