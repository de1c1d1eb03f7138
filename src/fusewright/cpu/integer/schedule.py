"""How an integer convolution is blocked, and which instructions multiply its words. All give the same sums."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from fusewright.cpu.gemm.inner_loops import SUMS_THAT_HIDE_LATENCY
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.gemm.words import by_pmaddwd, pmaddwd
from fusewright.cpu.quantised.microkernels import multiply_pairs, sdot_less_128
from fusewright.cpu.quantised.trials import integer_kernel
from fusewright.ir.algebra.index import hint, product
from fusewright.ir.formats import UINT8
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.integer import PANEL_COLUMNS, Filters
from fusewright.ir.routines.quantised import WORD_BYTES
from fusewright.llvm.ssa import Value
from fusewright.llvm.target import Target

# A tile that is a row lower must save this share of the rows, since it loads more for each product.
_LEAST_SAVING = 0.03
_TALLEST_TILE = 8
_MOST_UNROLLED_WORDS = 8
# Enough to pay for folding the epilogue's constants, and few enough that a block's results stay in the L1 cache.
_PIXELS_PER_BLOCK = 192


@dataclass(frozen=True)
class Dot:
    """`add(sums, *pairs)` adds the products of so many `words` of codes and of weights.

    It takes `offset` off each code by itself.
    """

    name: str
    add: Callable[..., Value]
    spare_registers: int = 0
    offset: int = 0
    words: int = 1
    terms: int = WORD_BYTES  # in a word, of 8 bits or of 16


@dataclass(frozen=True)
class IntegerSchedule:
    """A tile is MR pixels by NR channels, and a block is MC pixels. A depthwise tile is a line of the image."""

    dot: Dot
    mr: int
    nr: int
    mc: int
    is_unrolled: bool = False  # whether a tile's sum and epilogue are one run of instructions, which then overlap

    def __str__(self) -> str:
        return f"{self.dot.name}, MR {self.mr}, NR {self.nr}, MC {self.mc}"


def _in_shorts(sums: Value, *pairs: tuple[Value, Value]) -> Value:
    shorts = functools.reduce(Value.__add__, itertools.starmap(multiply_pairs, pairs))
    return sums + pmaddwd(shorts, shorts.like(1))


def _dot_for(filters: Filters, is_depthwise: bool, target: Target) -> Dot:
    exact = tile_for(target, UINT8, 1).kernel
    has_dot = "vnni" in exact.name or "i8mm" in exact.name
    if not has_dot and integer_kernel(target).name == "neon-dotprod":
        return Dot("neon-dotprod", lambda sums, pair: sdot_less_128(sums, *pair), offset=128, spare_registers=4)
    if not has_dot and is_depthwise and target.vector_bits > 128:
        return Dot("int16", lambda sums, pair: by_pmaddwd(sums.builder, pair[0], pair[1], sums), terms=2)
    if not has_dot and filters.short_words and target.vector_bits > 128:
        words = filters.short_words
        return Dot(f"shorts of {words} words", _in_shorts, spare_registers=3 * words, words=words)
    return Dot(
        exact.name,
        lambda sums, pair: exact.multiply_add(sums.builder, pair[0], pair[1], sums),
        spare_registers=0 if has_dot else 5,
    )


def choose_schedule(contraction: Contraction, target: Target) -> IntegerSchedule:
    filters = contraction.rhs_format
    assert isinstance(filters, Filters)
    dot = _dot_for(filters, contraction.is_depthwise, target)
    lanes = target.lanes(32)
    columns = hint(contraction.columns)
    pixels = product(contraction.row_sizes[1:])
    if contraction.is_depthwise:
        # Each word of the filters takes a register, and so does the word of the image under it.
        words = hint(product(filters.words.sizes[:-1]))
        fitting = (each for each in (4, 2) if each * (2 * words + 3) <= target.registers - dot.spare_registers)
        # A strip of under 16 bytes would waste most of each shuffle.
        vectors = next((each for each in fitting if columns % (each * lanes) == 0), PANEL_COLUMNS // lanes)
        return IntegerSchedule(dot, 1, vectors * lanes, _PIXELS_PER_BLOCK)
    mr, vectors = _tile(pixels if isinstance(pixels, int) else 0, -(-columns // lanes), dot, target)
    is_unrolled = hint(product(filters.words.sizes[2:4])) <= _MOST_UNROLLED_WORDS
    mr = min(mr, SUMS_THAT_HIDE_LATENCY // vectors) if is_unrolled else mr
    pixel_bytes = hint(contraction.depth) * contraction.lhs.dtype.itemsize
    # Filters that leave the L2 cache are read only once, so a few threads divide those and not the pixels.
    has_large_filters = hint(contraction.rhs_bytes) > target.l2_bytes * 3 // 4
    mc = max(target.l2_bytes // 2 // pixel_bytes, _PIXELS_PER_BLOCK) if has_large_filters else _PIXELS_PER_BLOCK
    return IntegerSchedule(dot, mr, vectors * lanes, mc, is_unrolled)


def _tile(pixels: int, vectors_in_all: int, dot: Dot, target: Target) -> tuple[int, int]:
    """The rows and vectors of the largest tile that fits the registers and leaves no ragged edge, if there is one."""
    registers = target.registers - dot.spare_registers
    widest = 4 if registers >= 24 else 2
    # A tile holds whole panels, or lies within one.
    per_panel = PANEL_COLUMNS // target.lanes(32)
    widths = [each for each in range(widest, 0, -1) if each % per_panel == 0 or per_panel % each == 0]
    vectors = next((each for each in widths if vectors_in_all % each == 0 and each > 1), widest)
    vectors = min(vectors, next(each for each in reversed(widths) if each >= min(vectors_in_all, widest)))
    tallest = min((registers - 1) // vectors - 1, _TALLEST_TILE)
    if not pixels:
        return tallest, vectors
    heights = range(tallest, max(tallest - 2, 0), -1) if pixels > tallest else [pixels]
    return min(heights, key=lambda mr: -(-pixels // mr) * mr * (1 + _LEAST_SAVING * (tallest - mr))), vectors
