"""The table of micro-kernels: a row for each instruction set and number format."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from fusewright.cpu import dtypes
from fusewright.ir.algebra.index import Index
from fusewright.ir.formats import FLOAT32, FLOAT64, NumberFormat
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import Type, Value
from fusewright.llvm.target import AVX2, AVX512, Target


@dataclass(frozen=True)
class MicroKernel:
    """`tiles` are the shapes of C that fit the registers, widest first, as MR rows by a number of vectors.

    Each must leave a register for each vector of a line of B, and one for a word of A. MR is at most 8, because
    each row of A also needs a general register for its address. The number of vectors is a power of two, because
    attention joins them into one.
    """

    name: str
    features: frozenset[str]
    vector_bits: int
    format: NumberFormat
    tiles: tuple[tuple[int, int], ...]
    # Takes a broadcast word of A, a vector of words of B and a vector of C, and gives the new C.
    multiply_add: Callable[[Builder, Value, Value, Value], Value] = Builder.fma

    def __post_init__(self) -> None:
        if any(mr > 8 or vectors.bit_count() != 1 for mr, vectors in self.tiles):
            raise ValueError(f"each tile of {self.name} must be at most 8 rows by a power of two of vectors")
        if any(first[1] <= second[1] for first, second in itertools.pairwise(self.tiles)):
            raise ValueError(f"the tiles of {self.name} must come widest first")

    def runs_on(self, target: Target) -> bool:
        return self.features <= target.features and self.vector_bits == target.vector_bits


_FOR_32_REGISTERS, _FOR_16_REGISTERS = ((6, 4), (8, 2), (8, 1)), ((6, 2), (8, 1))
_NEON, _ANY = frozenset({"neon"}), frozenset[str]()

# The first row that suits is taken.
MICRO_KERNELS = [
    MicroKernel("avx512-float32", AVX512, 512, FLOAT32, _FOR_32_REGISTERS),
    MicroKernel("avx512-float64", AVX512, 512, FLOAT64, _FOR_32_REGISTERS),
    MicroKernel("avx2-float32", AVX2, 256, FLOAT32, _FOR_16_REGISTERS),
    MicroKernel("avx2-float64", AVX2, 256, FLOAT64, _FOR_16_REGISTERS),
    MicroKernel("neon-float32", _NEON, 128, FLOAT32, _FOR_32_REGISTERS),
    MicroKernel("neon-float64", _NEON, 128, FLOAT64, _FOR_32_REGISTERS),
    MicroKernel("portable-float32", _ANY, 128, FLOAT32, _FOR_16_REGISTERS),
    MicroKernel("portable-float64", _ANY, 128, FLOAT64, _FOR_16_REGISTERS),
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


def tile_for(target: Target, numbers: NumberFormat, columns: Index) -> Tile:
    """The narrowest tile that holds all the columns, or else the widest."""
    kernel = next((each for each in MICRO_KERNELS if each.format == numbers and each.runs_on(target)), None)
    if kernel is None:
        raise LookupError(f"MICRO_KERNELS has no row for {numbers.name} on {target.cpu}, at {target.vector_bits} bits")
    widest, *narrower = (Tile(kernel, mr, vectors) for mr, vectors in kernel.tiles)
    return next((tile for tile in reversed(narrower) if isinstance(columns, int) and columns <= tile.nr), widest)
