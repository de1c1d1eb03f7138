"""Error bounds and special values of the transcendental functions. docs/numerics.md lists the bounds."""

import functools
import math

import mpmath
import pytest
import torch
from lane_harness import RUNNABLE, assert_same, emitter, one_thread, run  # noqa: F401

from fusewright.cpu.math import exp_nonpositive
from fusewright.ir.ops import TRANSCENDENTALS, Op

# The largest error in ULP, for float32 and float64.
BOUNDS = {
    Op.EXP: (2.0, 1.5),
    Op.EXP2: (1.5, 1.5),
    Op.EXPM1: (2.0, 2.0),
    Op.LOG: (2.0, 1.5),
    Op.LOG2: (2.0, 2.0),
    Op.LOG10: (2.0, 2.0),
    Op.LOG1P: (2.5, 2.0),
    Op.POW: (1.0, 1.0),
    Op.SIGMOID: (4.0, 3.0),
    Op.TANH: (3.0, 3.0),
    Op.ERF: (3.5, 3.0),
    Op.SIN: (2.0, 2.0),
    Op.COS: (2.0, 2.0),
    Op.TAN: (4.0, 4.0),
    Op.ASIN: (2.5, 2.5),
    Op.ACOS: (1.5, 1.5),
    Op.ATAN: (2.0, 2.0),
    Op.ATAN2: (2.5, 2.5),
    Op.SINH: (2.5, 2.5),
    Op.COSH: (2.0, 2.0),
    Op.ASINH: (3.0, 3.0),
    Op.ACOSH: (3.0, 3.0),
    Op.ATANH: (3.0, 3.0),
}
BINARY = (Op.POW, Op.ATAN2)
EXACT = {
    Op.EXP2: lambda x: 2**x,
    Op.LOG2: lambda x: mpmath.log(x, 2),
    Op.POW: mpmath.power,
    Op.SIGMOID: lambda x: 1 / (1 + mpmath.exp(-x)),
}

pytestmark = pytest.mark.usefixtures("one_thread")
each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def samples(dtype, count, seed=0):
    """Random bit patterns, uniform ranges up to overflow, and numbers near 1 and near multiples of pi/2."""
    generator = torch.Generator().manual_seed(seed)

    def uniform():
        return torch.rand(count, dtype=torch.float64, generator=generator) * 2 - 1

    patterns = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    ranges = [uniform() * reach for reach in (0.25, 1, 4, 20, 105 if dtype == torch.float32 else 750, 2e6)]
    near_one = 1 + uniform() * 2 ** (uniform() * 10 - 10)
    near_roots = (2 ** (uniform() * 11 + 11)).round() * (math.pi / 2)
    values = torch.cat([patterns, *(part.to(dtype) for part in (*ranges, near_one, near_roots))])
    return values[torch.randperm(len(values), generator=generator)]


def special_values(dtype):
    info = torch.finfo(dtype)
    magnitudes = [
        0,
        info.tiny * info.eps,
        info.tiny,
        0.5,
        1,
        2,
        3,
        1e3,
        1e5 + 1,
        1e9,
        1e30,
        info.max,
        math.inf,
    ]
    return torch.tensor([math.nan, *(sign * float(m) for m in magnitudes for sign in (1, -1))], dtype=dtype)


def rounding_error(op, point, rounded):
    if not all(map(math.isfinite, (*point, rounded))) or rounded == 0 or 0 in point:
        return 0.0
    with mpmath.workprec(100):
        exact = (EXACT.get(op) or getattr(mpmath, op.value))(*map(mpmath.mpf, point))
        return float((mpmath.re(exact) - rounded) / math.ulp(rounded))


@functools.cache
def reference(op, dtype, count):
    """Inputs, eager's float64 results, and how many ULP the exact results lie above those."""
    special = special_values(dtype)
    edges = torch.cartesian_prod(special, special).unbind(1) if op in BINARY else [special]
    inputs = [torch.cat([edge, samples(dtype, count, seed)]) for seed, edge in enumerate(edges)]
    # Strided operands take eager's scalar path, where sinh and cosh do not overflow early.
    expected = getattr(torch, op.value)(*(x.double().repeat_interleave(2)[::2] for x in inputs))
    if dtype == torch.float32:
        return inputs, expected, 0.0
    points = zip(*(x.tolist() for x in inputs), strict=True)
    excess = [rounding_error(op, *pair) for pair in zip(points, expected.tolist(), strict=True)]
    return inputs, expected, torch.tensor(excess, dtype=torch.float64)


def ulp_errors(actual, expected, excess=0.0):
    info, rounded = torch.finfo(actual.dtype), expected.to(actual.dtype)
    binade = torch.frexp(expected.abs().clamp(min=info.tiny)).exponent - 1
    errors = ((actual.double() - expected) / binade.double().exp2() / info.eps - excess).abs()
    same = (actual == rounded) | (actual.isnan() & rounded.isnan())
    return torch.where(same & ~rounded.isfinite(), 0, errors.nan_to_num(nan=math.inf))


def worst_error(op, dtype, target, count):
    inputs, expected, excess = reference(op, dtype, count)
    actual = run(emitter(op), *inputs, target=target)
    errors = ulp_errors(actual, expected, excess)
    if op is Op.SIGMOID:  # eager gives zero for most subnormal results too
        errors[(expected < torch.finfo(dtype).tiny) & (actual == 0)] = 0
    zeros = (actual == 0) & (expected == 0)
    assert_same(actual[zeros], expected[zeros].to(dtype), op)
    return errors.max().item(), [x[errors.argmax()].item() for x in inputs]


def test_every_function_has_a_bound():
    assert set(BOUNDS) == TRANSCENDENTALS


@each_dtype
@pytest.mark.parametrize("op", BOUNDS)
def test_error_is_within_bound(op, dtype):
    bound, count = (BOUNDS[op][0], 10_000) if dtype == torch.float32 else (BOUNDS[op][1], 150)
    for target in RUNNABLE:
        error, point = worst_error(op, dtype, target, count)
        assert error <= bound, (target.name, point)


@each_target
@each_dtype
def test_exact_results(dtype, target):
    def check(op, expected, *inputs):
        actual = run(emitter(op), *(torch.tensor(x, dtype=dtype) for x in inputs), target=target)
        assert actual.tolist() == expected, op

    large = [25.0, 1e4, 1e30, math.inf]
    for op in (Op.ERF, Op.TANH):
        check(op, [1] * 4 + [-1] * 4, large + [-x for x in large])
    check(Op.SIGMOID, [0, 0, 0.5, 1, 1], [-math.inf, -1e4, 0, 50, math.inf])
    for op in (Op.EXP, Op.COS, Op.COSH):
        check(op, [1, 1], [0.0, -0.0])
    exponents = list(range(-149, 128))
    check(Op.EXP2, [2.0**k for k in exponents], exponents)
    check(Op.LOG2, exponents, [2.0**k for k in exponents])
    check(Op.LOG10, list(range(11)), [10.0**k for k in range(11)])
    check(Op.POW, [1024, -27, 1000, 3], [2, -3, 10, 9], [10, 3, 3, 0.5])


@each_target
@each_dtype
def test_saturating_functions_never_pass_one(dtype, target):
    x = torch.linspace(2, 21, 200_000, dtype=dtype)
    for op in (Op.ERF, Op.TANH, Op.SIGMOID):
        assert run(emitter(op), x, target=target).max() <= 1, op


@each_target
@each_dtype
@pytest.mark.parametrize("lowest", [-70, -100])
def test_exp_nonpositive(dtype, target, lowest):
    x = -torch.cat([special_values(dtype), samples(dtype, 10_000)]).abs()
    actual, expected = run(lambda each: exp_nonpositive(each, lowest), x, target=target), x.double().exp()
    errors = ulp_errors(actual, expected)
    errors[(expected < 2.0**lowest) & (actual == 0)] = 0
    assert errors[x > -10].max() <= 3
    assert errors.max() <= 7
    assert (actual[x == 0] == 1).all()
    assert (actual[expected < 2.0 ** (lowest - 1)] == 0).all()


@each_target
@pytest.mark.parametrize("op", [Op.EXP, Op.LOG, Op.SIGMOID, Op.TANH, Op.ERF, Op.SIN])
def test_results_depend_on_no_other_lane(op, target):
    x = torch.cat([special_values(torch.float32), samples(torch.float32, 500)])
    alone = run(emitter(op), x, target=target, lanes=1)
    for lanes in (2, 8, 128 if target.has_avx512 else 32):
        assert_same(run(emitter(op), x, target=target, lanes=lanes), alone, lanes)
