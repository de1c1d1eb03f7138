"""Random ops. An element is a function of the op's seed and of its own row-major position, so they fuse like any other.

`capture/passes/random.py` rewrites further ops into these.
"""

import functools
import math
from collections.abc import Callable

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr, apply
from fusewright.ir.ops import Op
from fusewright.lowering.table import Lowering, Operand, Point, Scalar, aten, checked, math_type, read, require, rule

_LARGEST = 2**63 - 1


def _bits(op: Lowering, point: Point, stream: int = 0) -> Expr:
    assert op.seed is not None
    counter = expr.of_index(arith.flatten(point, op.result.sizes))
    return apply(Op.RANDOM_BITS, op.seed + stream if stream else op.seed, counter)


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _fraction(bits: Expr, digits: int, dtype: torch.dtype) -> Expr:
    """A multiple of `2 ** -digits` in [0, 1), from the lowest bits."""
    whole = bits.to(torch.int32 if digits < 32 else torch.int64) & ((1 << digits) - 1)
    return whole.to(dtype) * math.ldexp(1, -digits)


def _uniform(op: Lowering, point: Point, dtype: torch.dtype) -> Expr:
    """A uniform number in [0, 1), with no more digits than `dtype` has, so that it cannot round to 1."""
    return _fraction(_bits(op, point), _digits(dtype), math_type(dtype))


def _gaussian(op: Lowering, point: Point) -> Expr:
    """A standard normal number, by the Box-Muller transform."""
    dtype = math_type(op.result.dtype)
    bits = _bits(op, point)
    more = _bits(op, point, 1) if dtype == torch.float64 else apply(Op.SHIFT_RIGHT, bits, 32)
    first, second = (_fraction(each, _digits(dtype), dtype) for each in (bits, more))
    return apply(Op.SQRT, apply(Op.LOG, 1 - first) * -2) * apply(Op.COS, second * math.tau)


def _require_default_generator(generator: object) -> None:
    require(generator is None, "it draws from a generator of its own")


def _floats(draw: Callable[[Lowering, Point], Expr], op: Lowering, *_: object, **__: object) -> None:
    require(op.result.dtype.is_floating_point, "eager refuses the dtype")
    op.define(op.result, functools.partial(draw, op))


rule(aten.rand.default, aten.rand_like.default)(
    functools.partial(_floats, lambda op, point: _uniform(op, point, op.result.dtype))
)
rule(aten.randn.default)(functools.partial(_floats, _gaussian))


@rule(aten.randint.low)
def _randint(op: Lowering, low: Index, high: Index, *_: object, **__: object) -> None:
    dtype = op.result.dtype
    if dtype.is_floating_point or dtype == torch.bool:
        least, most = (0, 1) if dtype == torch.bool else (-(2 ** _digits(dtype)), 2 ** _digits(dtype))
    else:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    fits = all(less_equal(*pair) for pair in ((least, low), (high - 1, most), (high - low, _LARGEST)))
    is_size = dtype == torch.int64 and not isinstance(high, int) and less_equal(0, low)
    require(less_equal(low + 1, high) and (fits or is_size), "the range may be empty or too wide")
    span = expr.of_index(high - low)
    start = expr.of_index(low)
    op.define(op.result, lambda point: apply(Op.FMOD, _bits(op, point) & _LARGEST, span) + start)


rule(aten.randint.default)(lambda op, high, _, **__: _randint(op, 0, high))


@rule(aten.normal.float_float, aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal(op: Lowering, mean: Operand, deviation: Operand, *_: object, generator: object, **__: object) -> None:
    _require_default_generator(generator)
    require(
        isinstance(deviation, Strided) or (isinstance(deviation, int | float) and deviation >= 0), "eager refuses it"
    )
    dtype = math_type(op.result.dtype)

    def draw(op: Lowering, point: Point) -> Expr:
        scale = read(deviation, point, dtype)
        scale = checked(scale, scale >= 0) if isinstance(deviation, Strided) else scale
        return apply(Op.FMA, _gaussian(op, point), scale, read(mean, point, dtype))

    _floats(draw, op)


def _happens(op: Lowering, point: Point, chance: Expr) -> Expr:
    return _uniform(op, point, chance.dtype) < chance


def _bernoulli(op: Lowering, chances: Operand, generator: object) -> None:
    _require_default_generator(generator)
    if not isinstance(chances, Strided):
        require(isinstance(chances, int | float) and 0 <= chances <= 1, "eager refuses the probability")
        op.define(op.result, lambda point: _happens(op, point, read(chances, [], torch.float32)))
        return
    require(chances.dtype.is_floating_point, "eager refuses the probabilities")
    require(chances.sizes == op.result.sizes or chances.numel == 1, "the probabilities have another shape")

    def body(point: Point) -> Expr:
        chance = read(chances, point, math_type(chances.dtype))
        return _happens(op, point, checked(chance, (chance >= 0) & (chance <= 1)))

    op.define(op.result, body)


rule(aten.bernoulli.default)(_bernoulli)
rule(aten.bernoulli.p, aten.bernoulli.Tensor)(lambda op, _, chances, generator: _bernoulli(op, chances, generator))


@rule(aten.native_dropout.default)
def _dropout(op: Lowering, x: Strided, p: Scalar, train: bool | None) -> None:
    require(x.dtype.is_floating_point and isinstance(p, int | float) and 0 <= p <= 1, "eager refuses it")
    assert isinstance(p, int | float)
    keep = 1 if train is False else 1 - p
    dtype = math_type(x.dtype)
    chance = expr.const(keep, torch.float32)
    mask = op.define(op.nth_result(1), lambda at: _happens(op, at, chance) if keep < 1 else chance.to(torch.bool))
    # As in eager, a NaN that is dropped stays NaN.
    op.define(op.result, lambda at: read(x, at, dtype) * read(mask, at, dtype) * (1 / keep if keep else 0))
