"""The table of integer micro-kernels: a row for each instruction set. All give the same sums, exactly."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fusewright.cpu.gemm.words import add_halves, as_shorts, pmaddwd, vpdpbusd
from fusewright.cpu.quantised import amx
from fusewright.cpu.quantised.group import Group
from fusewright.ir.routines.quantised import QUARTER_SUMS_WORD, STEPS, SUM_WORD
from fusewright.llvm.builder import Builder, Variable
from fusewright.llvm.ssa import I8, I16, I32, I64, Value
from fusewright.llvm.target import AMX, AVX2, AVX512, Target

# For each row, a vector for each of a group's `columns`.
Sums = Iterable[list[Value]]
# Takes running sums, a vector of unsigned weights and a broadcast word of activations, and gives the new sums.
Step = Callable[[Value, Value, Value], Value]

_HALF = STEPS // 2
_FEWEST_AMX_ROWS = 6
_SIGN_BITS = 0x80808080
_MULTIPLY_BYTES = {512: "llvm.x86.avx512.pmaddubs.w.512", 256: "llvm.x86.avx2.pmadd.ub.sw"}


@dataclass(frozen=True)
class IntegerKernel:
    """How one instruction set multiplies a group.

    `multiply` gives the int32 products of `mr` rows and so many vectors of columns, without the zero point. One that
    has not run on real hardware is compared with the portable row before it is used.
    """

    name: str
    features: frozenset[str]
    vector_bits: int
    mr: int
    vectors: int
    multiply: Callable[[Group], Sums]
    has_run: bool
    # Emitted at the start and at the end of a kernel.
    enter: Callable[[Builder], None] = lambda _: None
    leave: Callable[[Builder], None] = lambda _: None

    def runs_on(self, target: Target) -> bool:
        return self.features <= target.features and self.vector_bits == target.vector_bits


def _sum_half(group: Group, half: int, sums: list[list[Variable]], step: Step) -> None:
    """Adds half of a group's steps. Were the loop unrolled, LLVM would reorder the integer sums until they spill."""
    with group.builder.loop(0, _HALF) as at:
        group.prefetch(at, half)
        line = group.line(at, half)
        for record, row in zip(group.records, sums, strict=True):
            word = group.word(record, at + half * _HALF)
            for total, weights in zip(row, line, strict=True):
                total.value = step(total.value, weights, word)


def _starting_at(group: Group, starts: list[Value]) -> list[list[Variable]]:
    return [[group.builder.variable(start) for _ in group.columns] for start in starts]


def _in_quarters(group: Group, step: Step, widen: Callable[[Value], Value]) -> Sums:
    """Sums each quarter in 16 bits. That wraps round, but is right again once the zero point is taken off."""

    def sum_of(*halves: int) -> list[list[Value]]:
        starts = []
        for record in group.records:
            first, *others = (group.word(record, QUARTER_SUMS_WORD + half).bitcast(I16) for half in halves)
            starts.append(sum(others, first) * group.weights.zero_point)
        sums = _starting_at(group, starts)
        for half in halves:
            _sum_half(group, half, sums, step)
        return [[widen(total.value) for total in row] for row in sums]

    if group.weights.bits == 4:
        # Two quarters fit as well: they are 16 pairs, each of at most 8 * 128.
        return sum_of(0, 1)
    return [[a + b for a, b in zip(*rows, strict=True)] for rows in zip(sum_of(0), sum_of(1), strict=True)]


def _in_words(group: Group, step: Step, taken_off: int = 0) -> Sums:
    """Sums the whole group in 32 bits. `step` may take a number off each weight by itself."""
    offset = group.weights.zero_point - taken_off
    sums = _starting_at(group, [group.word(record, SUM_WORD) * offset for record in group.records])
    for half in (0, 1):
        _sum_half(group, half, sums, step)
    return [[total.value for total in row] for row in sums]


def _portable(group: Group) -> Sums:
    def step(total: Value, weights: Value, word: Value) -> Value:
        return sum((first * second for first, second in as_shorts(weights, word)), total)

    return _in_quarters(group, step, add_halves)


def multiply_pairs(unsigned: Value, signed: Value) -> Value:
    """x86's sums of the products of neighbouring bytes, which saturate at 16 bits."""
    name = _MULTIPLY_BYTES[unsigned.builder.target.vector_bits]
    return unsigned.builder.call(name, I16.times(2 * unsigned.type.lanes), unsigned.bitcast(I8), signed.bitcast(I8))


def _x86_pairs(group: Group) -> Sums:
    def step(total: Value, weights: Value, word: Value) -> Value:
        return total + multiply_pairs(weights, word)

    return _in_quarters(group, step, lambda total: pmaddwd(total, total.like(1)))


def _x86_vnni(group: Group) -> Sums:
    return _in_words(group, vpdpbusd)


def _amx(group: Group) -> Sums:
    """Multiplies on AMX, or a few rows by VNNI, since a tile costs as much for one row as for all."""
    return amx.multiply(group) if len(group.records) >= _FEWEST_AMX_ROWS else _x86_vnni(group)


def sdot_less_128(total: Value, unsigned: Value, signed: Value) -> Value:
    """Multiplies by `sdot`. Both of its operands are signed, so 128 comes off each unsigned byte."""
    operands = (each.bitcast(I8) for each in (unsigned ^ _SIGN_BITS, signed))
    return total.builder.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)


def _arm_dot(group: Group) -> Sums:
    return _in_words(group, sdot_less_128, taken_off=128)


def _arm_matrix(group: Group) -> Sums:
    """`usmmla` multiplies two steps of two columns by those of two rows, into `[column, row]`."""
    builder = group.builder
    records = [*group.records, group.records[-1]]
    pairs = list(zip(records[::2], records[1::2], strict=False))
    zero = builder.constant(group.vector, 0)
    sums = [[builder.variable(zero) for _ in range(2 * len(group.columns))] for _ in pairs]
    for half in (0, 1):
        with builder.loop(0, _HALF, 2) as at:
            for step in (at, at + 1):
                group.prefetch(step, half)
            lines = zip(group.line(at, half), group.line(at + 1, half), strict=True)
            columns = [a.shuffle(lanes, b).bitcast(I8) for a, b in lines for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])]
            for pair, row in zip(pairs, sums, strict=True):
                first, second = (builder.load(I32.times(2), each.advance(I32, at + half * _HALF)) for each in pair)
                words = first.bitcast(I64).splat(2).with_lane(1, second.bitcast(I64)).bitcast(I8)
                for total, weights in zip(row, columns, strict=True):
                    total.value = builder.call(
                        "llvm.aarch64.neon.usmmla.v4i32.v16i8", zero.type, total.value, weights, words
                    )
    return [
        [
            low.value.shuffle(range(number % 2, 8, 2), high.value)
            + group.word(record, SUM_WORD) * group.weights.zero_point
            for low, high in zip(sums[number // 2][::2], sums[number // 2][1::2], strict=True)
        ]
        for number, record in enumerate(group.records)
    ]


PORTABLE = IntegerKernel("portable-int8", frozenset(), 128, 4, 2, _portable, has_run=True)

# The first row that suits is taken.
INTEGER_KERNELS = [
    IntegerKernel("amx-int8", AVX512 | {"avx512vnni"} | AMX, 512, amx.ROWS, 4, _amx, False, amx.configure, amx.release),
    IntegerKernel("avx512-vnni", AVX512 | {"avx512vnni"}, 512, 6, 4, _x86_vnni, has_run=True),
    IntegerKernel("avx512-int8", AVX512, 512, 6, 4, _x86_pairs, has_run=True),
    IntegerKernel("avx-vnni", AVX2 | {"avxvnni"}, 256, 6, 2, _x86_vnni, has_run=False),
    IntegerKernel("avx2-int8", AVX2, 256, 6, 2, _x86_pairs, has_run=True),
    IntegerKernel("neon-i8mm", frozenset({"neon", "i8mm"}), 128, 8, 2, _arm_matrix, has_run=False),
    IntegerKernel("neon-dotprod", frozenset({"neon", "dotprod"}), 128, 6, 4, _arm_dot, has_run=False),
    PORTABLE,
]
