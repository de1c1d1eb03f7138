"""Casts and the exact operations against eager, and what the machine code calls."""

import itertools
import math
import re
from functools import partial

import pytest
import torch
from lane_harness import RUNNABLE, TARGETS, assert_same, called_symbols, emitter, mapping, one_thread, run  # noqa: F401

from fusewright.cpu.dtypes import cast
from fusewright.cpu.elementwise import apply
from fusewright.ir.ops import COMPARISONS, TRANSCENDENTALS, Op
from fusewright.llvm.assemble import assembly
from fusewright.llvm.builder import module_text
from fusewright.llvm.target import named_targets

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
WIDE_UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [torch.float32, torch.float64]
DTYPES = [torch.bool, *INTEGERS, *WIDE_UNSIGNED, *HALVES, *FLOATS]

ORDERING = {
    Op.EQ: torch.eq,
    Op.NE: torch.ne,
    Op.LT: torch.lt,
    Op.LE: torch.le,
    Op.MAXIMUM: torch.maximum,
    Op.MINIMUM: torch.minimum,
}
LOGIC = {
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
    Op.NOT: torch.bitwise_not,
}
ARITHMETIC = {Op.ADD: torch.add, Op.SUB: torch.sub, Op.MUL: torch.mul, Op.NEG: torch.neg, Op.ABS: torch.abs}
SHIFTS = {Op.SHIFT_LEFT: torch.bitwise_left_shift, Op.SHIFT_RIGHT: torch.bitwise_right_shift}
FLOAT_ONLY = {
    Op.DIV: torch.div,
    # Eager's vector form gives NaN when the quotient overflows; strided operands avoid it.
    Op.FMOD: lambda x, y: torch.fmod(x.repeat_interleave(2)[::2], y),
    Op.FLOOR: torch.floor,
    Op.CEIL: torch.ceil,
    Op.TRUNC: torch.trunc,
    Op.ROUND: torch.round,
    Op.COPYSIGN: torch.copysign,
}
UNARY = {Op.NEG, Op.ABS, Op.NOT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND}
CONVERTIBLE = {
    torch.uint8: (-(2.0**63), 2.0**63),
    torch.int64: (-(2.0**63), 2.0**63),
    torch.uint32: (-1.0, 2.0**32),
    torch.uint64: (-1.0, 2.0**64),
}

pytestmark = pytest.mark.usefixtures("one_thread")
each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)


def values(dtype):
    """The awkward values of a dtype and some random ones."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    generator = torch.Generator().manual_seed(0)
    random = torch.randint(256, (24 * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0, info.tiny * info.eps, info.tiny, 0.1, 0.3, 0.5, 1, 1.5, 2.5, 3, 127.9, 300.7, 40000.5]
        sizes += [0.5 / info.eps + 0.5, 1 / info.eps + 1, 3e9, 1e15, info.max, math.inf, math.nan]
        awkward = torch.tensor([sign * float(size) for size in sizes for sign in (1, -1)], dtype=torch.float64)
    else:
        edges = [sign * 2**power + step for power in (7, 15, 31, 53) for step in (-1, 0, 1) for sign in (1, -1)]
        awkward = torch.tensor([*range(-3, 10), 15, 16, 31, 32, 63, 64, 65, *edges, 2**63 - 1, -(2**63)])
    return torch.cat([awkward.to(dtype), random])


def pairs(dtype):
    x = values(dtype)
    return torch.cat([x] * len(x)), x[:, None].expand(-1, len(x)).flatten()


def check_against_eager(rules, dtype, target, lanes=None):
    for op, eager in rules.items():
        inputs = pairs(dtype)[: 1 if op in UNARY else 2]
        expected = eager(*inputs)
        actual = run(emitter(op), *inputs, result=expected.dtype, target=target, lanes=lanes)
        if op in (Op.MAXIMUM, Op.MINIMUM) and dtype.is_floating_point:
            actual, expected = actual + 0.0, expected + 0.0  # eager picks either of two zeros
        assert_same(actual, expected, op)


@each_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_operations(dtype, target):
    check_against_eager(ORDERING | ARITHMETIC | FLOAT_ONLY, dtype, target)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fmod_of_any_two_bit_patterns(dtype):
    x, y = torch.randint(256, (2, 4096 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    assert_same(run(emitter(Op.FMOD), x, y), FLOAT_ONLY[Op.FMOD](x, y))


@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations(dtype, lanes):
    check_against_eager(ORDERING | ARITHMETIC | LOGIC | SHIFTS | {Op.POW: torch.pow}, dtype, None, lanes)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_and_powers_on_arm_which_treats_large_counts_otherwise(dtype):
    if (target := named_targets()["neon"]) not in RUNNABLE:
        pytest.skip("it needs an Arm CPU or QEMU")
    check_against_eager(SHIFTS | {Op.POW: torch.pow}, dtype, target)


def test_bool_operations():
    check_against_eager(ORDERING | LOGIC, torch.bool, None)


def quotient(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) if y else x


def wrapped(numbers, dtype):
    return torch.tensor([number % 2**64 for number in numbers], dtype=torch.uint64).to(dtype)


@each_target
@pytest.mark.parametrize("dtype", INTEGERS + WIDE_UNSIGNED, ids=str)
def test_integer_division_is_exact_and_never_traps(dtype, target):
    x, y = pairs(dtype)
    numbers = list(zip(x.tolist(), y.tolist(), strict=True))
    quotients = wrapped([quotient(a, b) for a, b in numbers], dtype)
    for lanes in (1, 8):
        assert_same(run(emitter(Op.TRUNC_DIV), x, y, target=target, lanes=lanes), quotients)
    remainders = wrapped([a - quotient(a, b) * b for a, b in numbers], dtype)
    assert_same(run(emitter(Op.FMOD), x, y, target=target), remainders)


def with_constant(op, number):
    return lambda x: apply(op, [x, x.builder.constant(x.type.element, number)])


@pytest.mark.parametrize("divisor", [0, -1, 1, 7, -8])
def test_division_by_a_constant(divisor):
    x = values(torch.int32)
    expected = wrapped([quotient(a, divisor) for a in x.tolist()], x.dtype)
    assert_same(run(with_constant(Op.TRUNC_DIV, divisor), x), expected)


@pytest.mark.parametrize("bound", [0.0, -2.0, math.nan])
def test_maximum_with_a_constant_keeps_nan(bound):
    x = values(torch.float32)
    assert_same(run(with_constant(Op.MAXIMUM, bound), x) + 0.0, torch.maximum(x, torch.tensor(bound)) + 0.0)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_relu_is_one_instruction(name):
    target = named_targets()[name]
    relu = mapping(with_constant(Op.MAXIMUM, 0), [torch.float32], torch.float32, target, target.lanes(32))
    assert re.findall(r"vmaxps|vcmp|vblend|vp?andn", assembly(module_text([relu]), target)) == ["vmaxps"]


def test_where_takes_scalars_beside_vectors():
    def emit(condition):
        one = condition.builder.integer(1)
        return apply(Op.WHERE, [condition, one, one + one])

    assert run(emit, torch.tensor([True, False]), result=torch.int64).tolist() == [1, 2]


def eager_cast(x, result):
    """The primitive takes float64 to a half type through float32. `test_half_rounding.py` has eager's own rounding."""
    return (x.float() if x.dtype == torch.float64 and result in HALVES else x).to(result)


def check_cast(x, result, target=None):
    actual = run(partial(cast, source=x.dtype, result=result), x, result=result, target=target)
    assert_same(actual, eager_cast(x, result), (x.dtype, result))


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_match_eager(source):
    for result in DTYPES:
        x = values(source)
        if source.is_floating_point and not result.is_floating_point and result != torch.bool:
            # Beyond these ranges eager's answer depends on the machine.
            low, high = CONVERTIBLE.get(result, (-(2.0**31), 2.0**31))
            x = x[(x.double() > low) & (x.double() < high)]
        check_cast(x, result)


@each_target
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_every_half_value_and_every_tie(half, target):
    every = torch.arange(2**16).to(torch.int16).view(half)
    check_cast(every, torch.float32, target)
    exact = every.double()
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, torch.tensor([65520.0, 2.0**128 - 2.0**119])])
    odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    for dtype in FLOATS:
        near = [ties.to(dtype).nextafter(torch.tensor(end, dtype=dtype)) for end in (-math.inf, math.inf)]
        x = torch.cat([exact.to(dtype), ties.to(dtype), *near, values(dtype), odd_nans.to(dtype)])
        check_cast(x, half, target)
        # Rounding must also hold in registers, where no store narrows the value.
        rounded = run(partial(cast, source=dtype, result=half), x, result=torch.float32, target=target)
        assert_same(rounded, eager_cast(x, half).float())


def in_float16(op):
    """LLVM may narrow an operation between two conversions to half precision."""
    return lambda *operands: cast(apply(op, list(operands)), torch.float32, torch.float16)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_code_calls_nothing_but_libm(target):
    jobs = [
        (partial(cast, source=source, result=result), [source], result)
        for source, result in itertools.permutations(DTYPES, 2)
        if source in HALVES or result in HALVES
    ]
    unary = (UNARY | TRANSCENDENTALS | {Op.SQRT}) - {Op.NOT, Op.POW, Op.ATAN2}
    arities = dict.fromkeys([*ORDERING, *FLOAT_ONLY, Op.POW, Op.ATAN2], 2) | dict.fromkeys(unary, 1)
    for (op, arity), dtype in itertools.product((arities | {Op.FMA: 3}).items(), FLOATS):
        jobs.append((emitter(op), [dtype] * arity, torch.bool if op in COMPARISONS else dtype))
    for op, dtype in itertools.product([Op.TRUNC_DIV, Op.POW, *SHIFTS], INTEGERS):
        jobs.append((emitter(op), [dtype] * 2, dtype))
    for op in (Op.ADD, Op.MUL, Op.DIV, Op.MAXIMUM, Op.COPYSIGN, Op.SQRT, Op.FLOOR, Op.ROUND, Op.ABS):
        jobs.append((in_float16(op), [torch.float16] * (1 if op in unary else 2), torch.float16))
    functions = [
        mapping(*job, target, lanes, f"job{number}")
        for number, (job, lanes) in enumerate(itertools.product(jobs, (1, target.lanes(32))))
    ]
    libm = {"sin", "cos", "tan", "fmod", "sinf", "cosf", "tanf", "fmodf", "pow"}
    assert {symbol.removeprefix("_") for symbol in called_symbols(functions, target)} == libm
