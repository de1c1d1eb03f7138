"""The table of micro-kernels: a row for each instruction set and number format."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusewright.cpu import dtypes
from fusewright.cpu.first_use import Trial, is_trusted, sample_numbers
from fusewright.cpu.gemm import words
from fusewright.ir.algebra.index import Index
from fusewright.ir.formats import BFLOAT16, FLOAT32, FLOAT64, INT8, INT16, UINT8, NumberFormat
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import Type, Value
from fusewright.llvm.target import AVX2, AVX512, Target


@dataclass(frozen=True)
class MicroKernel:
    """How one instruction set multiplies one format.

    `tiles` are the shapes of C that fit the registers, widest first, as MR rows by a number of vectors. Each must leave
    a register for each vector of a line of B, and one for a word of A. MR is at most 8, because each row of A also
    needs a general register for its address. The number of vectors is a power of two, because attention joins them.
    """

    name: str
    features: frozenset[str]
    vector_bits: int
    format: NumberFormat
    tiles: tuple[tuple[int, int], ...]
    # Takes a broadcast word of A, a vector of words of B and a vector of C, and gives the new C.
    multiply_add: Callable[[Builder, Value, Value, Value], Value] = Builder.fma
    # One that has not run on real hardware is compared with the portable row before it is used.
    has_run: bool = True
    # Its vectors are narrower than the target's, for a product with too few columns to fill those.
    is_narrow: bool = False

    def __post_init__(self) -> None:
        if any(mr > 8 or vectors.bit_count() != 1 for mr, vectors in self.tiles):
            raise ValueError(f"each tile of {self.name} must be at most 8 rows by a power of two of vectors")
        if any(first[1] <= second[1] for first, second in itertools.pairwise(self.tiles)):
            raise ValueError(f"the tiles of {self.name} must come widest first")

    def runs_on(self, target: Target) -> bool:
        fits = self.vector_bits < target.vector_bits if self.is_narrow else self.vector_bits == target.vector_bits
        return fits and self.features <= target.features


_FOR_32_REGISTERS = ((6, 4), (8, 2), (8, 1))
_FOR_16_REGISTERS = ((6, 2), (8, 1))
# Each word of B is split in two there, which takes another register for each vector.
_SPLIT_FOR_32_REGISTERS = ((5, 4), (8, 2), (8, 1))
_SPLIT_FOR_16_REGISTERS = ((4, 2), (8, 1))
_NEON = frozenset({"neon"})
_ANY = frozenset[str]()

# The first row that suits is taken.
MICRO_KERNELS = [
    # For thin results and batches of tiny matrices. They need fewer masks, and touch fewer cache lines.
    MicroKernel("narrow128-float32", _ANY, 128, FLOAT32, ((8, 1),), is_narrow=True),
    MicroKernel("narrow256-float32", _ANY, 256, FLOAT32, ((8, 1),), is_narrow=True),
    MicroKernel("narrow128-float64", _ANY, 128, FLOAT64, ((8, 1),), is_narrow=True),
    MicroKernel("narrow256-float64", _ANY, 256, FLOAT64, ((8, 1),), is_narrow=True),
    MicroKernel("avx512-float32", AVX512, 512, FLOAT32, _FOR_32_REGISTERS),
    MicroKernel("avx512-float64", AVX512, 512, FLOAT64, _FOR_32_REGISTERS),
    MicroKernel("avx2-float32", AVX2, 256, FLOAT32, _FOR_16_REGISTERS),
    MicroKernel("avx2-float64", AVX2, 256, FLOAT64, _FOR_16_REGISTERS),
    MicroKernel("neon-float32", _NEON, 128, FLOAT32, _FOR_32_REGISTERS),
    MicroKernel("neon-float64", _NEON, 128, FLOAT64, _FOR_32_REGISTERS),
    MicroKernel("portable-float32", _ANY, 128, FLOAT32, _FOR_16_REGISTERS),
    MicroKernel("portable-float64", _ANY, 128, FLOAT64, _FOR_16_REGISTERS),
]
# The portable row is only there to check the others by, and to stand in for one that fails.
MICRO_KERNELS += [
    MicroKernel(
        "avx512-bfloat16", AVX512 | {"avx512bf16"}, 512, BFLOAT16, _FOR_32_REGISTERS, words.by_vdpbf16ps, False
    ),
    MicroKernel("neon-bfloat16", _NEON | {"bf16"}, 128, BFLOAT16, _FOR_32_REGISTERS, words.by_bfdot, False),
    *(
        MicroKernel("portable-bfloat16", _ANY, bits, BFLOAT16, _SPLIT_FOR_16_REGISTERS, words.by_two_fmas)
        for bits in (512, 256, 128)
    ),
]
# For `_int_mm`, whose operands may have any values. Quantised weights have `cpu/quantised/microkernels.py`.
MICRO_KERNELS += [
    MicroKernel(f"{name}-{numbers.name}", features, bits, numbers, tiles, functools.partial(how, numbers), has_run)
    for name, features, bits, tiles, how, has_run in [
        ("avx512-vnni", AVX512 | {"avx512vnni"}, 512, _FOR_32_REGISTERS, words.by_vnni, True),
        ("avx512", AVX512, 512, _SPLIT_FOR_32_REGISTERS, words.by_shorts, True),
        ("avx-vnni", AVX2 | {"avxvnni"}, 256, _FOR_16_REGISTERS, words.by_vnni, False),
        ("avx2", AVX2, 256, _SPLIT_FOR_16_REGISTERS, words.by_shorts, True),
        ("neon-i8mm", _NEON | {"i8mm"}, 128, _FOR_32_REGISTERS, words.by_usdot, False),
        ("portable", _ANY, 128, _SPLIT_FOR_16_REGISTERS, words.one_by_one, True),
    ]
    for numbers in (UINT8, INT8)
]
# For `cpu/int16/`, which takes the tiles of float32.
MICRO_KERNELS += [
    MicroKernel("avx512-vnni-int16", AVX512 | {"avx512vnni"}, 512, INT16, _FOR_32_REGISTERS, words.by_vpdpwssd),
    MicroKernel("avx-vnni-int16", AVX2 | {"avxvnni"}, 256, INT16, _FOR_16_REGISTERS, words.by_vpdpwssd, False),
    MicroKernel("avx2-int16", AVX2, 256, INT16, _FOR_16_REGISTERS, words.by_pmaddwd),
    MicroKernel("portable-int16", _ANY, 128, INT16, _FOR_16_REGISTERS, words.by_two_multiplies),
]


@dataclass(frozen=True)
class Tile:
    """The MR x NR block of C that a micro-kernel keeps in registers."""

    kernel: MicroKernel
    mr: int
    vectors: int

    @property
    def vector(self) -> Type:
        element = dtypes.register_type(self.kernel.format.accumulator)
        return element.times(self.kernel.vector_bits // element.bits)

    @property
    def nr(self) -> int:
        return self.vectors * self.vector.lanes


def multiplies_bfloat16(target: Target) -> bool:
    return any(each.format == BFLOAT16 and each.features and each.runs_on(target) for each in MICRO_KERNELS)


@functools.cache
def _is_trusted(kernel: MicroKernel, target: Target) -> bool:
    return is_trusted(kernel.name, target, [trial_of(kernel)])


def trial_of(kernel: MicroKernel) -> Trial:
    portable = next(each for each in reversed(MICRO_KERNELS) if each.format == kernel.format)
    vector = Tile(kernel, 1, 1).vector

    def sample(row: MicroKernel, a: Value, b: Value, sums: Value) -> None:
        operands = (a.builder.load(vector, each) for each in (a, b, sums))
        a.builder.store(row.multiply_add(a.builder, *operands), sums)

    def operands() -> list[torch.Tensor]:
        return [
            sample_numbers(-100, 100, vector.lanes * kernel.format.k_step, at).to(kernel.format.operand)
            for at in (0, 1)
        ]

    own, plain = (functools.partial(sample, each) for each in (kernel, portable))
    return Trial(own, plain, operands)


def tile_for(target: Target, numbers: NumberFormat, columns: Index, *, may_be_narrow: bool = False) -> Tile:
    """The narrowest tile that holds all the columns, or else the widest."""

    def suits(kernel: MicroKernel) -> bool:
        holds_columns = may_be_narrow and isinstance(columns, int) and columns <= Tile(kernel, 1, 1).nr
        return kernel.format == numbers and kernel.runs_on(target) and (holds_columns or not kernel.is_narrow)

    suited = filter(suits, MICRO_KERNELS)
    kernel = next((each for each in suited if each.has_run or _is_trusted(each, target)), None)
    if kernel is None:
        raise LookupError(f"MICRO_KERNELS has no row for {numbers.name} on {target.cpu}, at {target.vector_bits} bits")
    widest, *narrower = (Tile(kernel, mr, vectors) for mr, vectors in kernel.tiles)
    return next((tile for tile in reversed(narrower) if isinstance(columns, int) and columns <= tile.nr), widest)
