"""The cost model: how long a contraction takes under a schedule.

It counts the multiply-adds and the other things that take time, such as cache lines that come from further away, and
gives each a price. Whether data stays in a cache is a matter of degree, so those counts are fractions.
`tools/fit_costs.py` times many schedules and fits the prices.
"""

import math
import operator
from collections.abc import Callable

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.events import Events
from fusewright.cpu.gemm.schedule import GemmSchedule, algorithm_of
from fusewright.cpu.int16.choice import has_adjacent_terms, time_of_a_word
from fusewright.cpu.winograd.frozen import is_transformed_for
from fusewright.ir.algebra.index import Index, product
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import RoundedOnce
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.target import KIB, Target

_PAGE = 4096
_PAGES_IN_THE_TLB = 64
# B has a long way to come if the tiles of a block have fewer rows than this to multiply meanwhile.
_ROWS_THAT_HIDE_B = 100
# The L3 cache is shared with every other core.
_OWN_PART_OF_L3 = 5
# Winograd's transforms are priced for squares of 2 x 2.
_PRICED_POSITIONS = 16
# For each tile, as a part of the time that transforming them into scratch takes.
_TIME_OF_WEIGHTS_IN_REGISTERS = 0.4
# In multiply-adds: how long a line of transformed weights takes to come, and the part that no other work hides.
_TIME_OF_A_LINE_FROM_MEMORY = 32
_WAIT_FOR_A_LINE_FROM_MEMORY = 6
# Real data fails some tests of precision, and a small gain is not worth the digits.
_TIME_OF_INT16_ON_REAL_DATA = 1.06


def prices_for(target: Target) -> Events:
    family = family_of(target)
    return family.prices_with_small_l1 if target.l1_bytes <= 32 * KIB else family.prices


def cycles(contraction: Contraction, schedule: GemmSchedule, target: Target, size: Callable[[Index], int]) -> float:
    events = count_events(contraction, schedule, target, size)
    prices = prices_for(target)
    total: float = sum(map(operator.mul, vars(events).values(), vars(prices).values()))
    return total * _TIME_OF_INT16_ON_REAL_DATA if schedule.is_int16 else total


def _ramp(x: float, low: float, high: float) -> float:
    return min(max((x - low) / (high - low), 0), 1)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def count_events(
    contraction: Contraction, schedule: GemmSchedule, target: Target, size: Callable[[Index], int]
) -> Events:
    """Counts what takes time in one matrix of the batch. `size` gives the value to assume for an index."""
    counter = _Counter(contraction, schedule, target, size)
    if schedule.is_winograd:
        counter.count_winograd()
    elif schedule.is_int16:
        counter.count_int16()
    else:
        counter.count_direct()
    if contraction.packed is None:
        counter.count_packing_of_b()
    return counter.events


class _Counter:
    def __init__(
        self, contraction: Contraction, schedule: GemmSchedule, target: Target, size: Callable[[Index], int]
    ) -> None:
        self._contraction = contraction
        self._schedule = schedule
        self._target = target
        self._size = size
        self.events = Events()
        tile = schedule.tile
        self._itemsize = contraction.format.accumulator.itemsize
        self._rows = max(size(contraction.rows), 1)
        if schedule.is_winograd:
            images, height, width = map(size, contraction.row_sizes)
            self._rows = max(images * _ceil_div(height, schedule.square) * _ceil_div(width, schedule.square), 1)
        self._depth = max(size(contraction.depth), 1)
        self._taps = max(size(product(contraction.tap_sizes)), 1)
        columns = max(size(contraction.columns), 1)
        self._panels = _ceil_div(columns, tile.nr)
        self._blocks = _ceil_div(self._rows, schedule.mc)
        self._height = self._rows / self._blocks
        self._tiles = _ceil_div(self._rows, tile.mr) * self._panels
        self._depth_blocks = _ceil_div(self._depth, schedule.kc) * _ceil_div(self._taps, schedule.tc or self._taps)
        self._terms_per_block = self._depth * self._taps / self._depth_blocks
        self._line_bytes = tile.nr * self._itemsize
        self._panel_bytes = self._terms_per_block * self._line_bytes
        self._b_bytes = self._panels * self._depth * self._taps * self._line_bytes

    def _leaves_l1(self, nbytes: float) -> float:
        """The share of so much data that is gone when it is next wanted."""
        return _ramp(nbytes / self._target.l1_bytes, 0.5, 1.1)

    def _leaves_l2(self, nbytes: float) -> float:
        return _ramp(nbytes / self._target.l2_bytes, 0.3, 2.5)

    def _stride_bytes(self, stride: Index) -> int:
        return abs(self._size(stride)) * self._itemsize

    def _passes_over_far_b(self, other_bytes: float) -> float:
        return 1 + (self._blocks - 1) * self._leaves_l2(self._b_bytes + other_bytes)

    def count_direct(self) -> None:
        events = self.events
        schedule = self._schedule
        tile = self._schedule.tile
        terms = self._depth * self._taps
        events.multiply_adds = self._rows * self._panels * tile.vectors * terms
        events.stored_sums = self._tiles * self._depth_blocks * tile.mr * tile.vectors
        waiting = self._leaves_l1(self._panel_bytes + self._height * self._line_bytes)
        events.sums_from_l2 = events.stored_sums * (1 - 1 / self._depth_blocks) * waiting
        row_bytes = self._panels * self._line_bytes
        pages = _ramp(self._height * min(row_bytes / _PAGE, 1) / _PAGES_IN_THE_TLB, 1, 8)
        events.scattered_results = (
            self._rows * self._panels * tile.vectors * pages * self._leaves_l2(self._rows * row_bytes)
        )
        events.runs_of_a = self._tiles * _ceil_div(self._depth, schedule.kc) * self._taps * tile.mr
        self._count_reads_of_a()

        a = self._contraction.lhs
        b_lines = self._b_bytes / CACHE_LINE
        refetched = beyond_l1 = self._leaves_l1(self._panel_bytes + self._terms_per_block * tile.mr * self._itemsize)
        # Rows that lie whole pages apart all fall into one set of the L1 cache, and evict B from it.
        if self._stride_bytes(a.strides[len(self._contraction.row_sizes)]) % _PAGE == 0 and not schedule.packs_a:
            refetched = max(refetched, 0.75)
        events.lines_of_b = b_lines * self._blocks
        events.lines_of_b_from_l2 = self._tiles * terms * self._line_bytes / CACHE_LINE * refetched
        far_lines = b_lines * self._passes_over_far_b(self._height * self._depth * self._itemsize)
        events.awaited_lines_of_b = far_lines * max(1 - self._height / _ROWS_THAT_HIDE_B, 0)
        events.early_lines_of_b = far_lines * beyond_l1
        fills_l1 = _ramp(self._panel_bytes / self._target.l1_bytes, 0.7, 1)
        events.awaited_early_lines_of_b = far_lines * fills_l1 * (1 - _ramp(self._height, 32, 48))
        beyond_l3 = _ramp(self._b_bytes * _OWN_PART_OF_L3 / self._target.l3_bytes, 0.5, 1.25)
        events.lines_of_b_from_memory = b_lines * (self._blocks - 1) * beyond_l3

    def count_int16(self) -> None:
        """Counts as for floats of half the size, and adds the work that only integers need."""
        events = self.events
        tile = self._schedule.tile
        terms = self._depth * self._taps
        is_rounded_once = isinstance(self._contraction.rhs_format, RoundedOnce)
        self._panel_bytes /= 2
        if is_rounded_once:
            self._b_bytes //= 2
        self.count_direct()
        events.multiply_adds *= (time_of_a_word(self._target) or 2) / 2
        runs = _ceil_div(self._depth, self._schedule.kc) * self._taps
        events.runs_of_codes = self._tiles * runs
        events.tested_sums = events.stored_sums
        events.tested_tiles = self._tiles * self._depth_blocks
        if not is_rounded_once:
            events.rounded_vectors_of_b = self._blocks * self._panels * tile.vectors * terms
        events.rounded_vectors_of_a = self._rows * self._taps * _ceil_div(self._depth, tile.vector.lanes)
        if has_adjacent_terms(self._contraction):
            events.rounded_runs_of_a = self._rows * runs
        events.lines_of_b_from_l2 /= 2

    def _count_reads_of_a(self) -> None:
        """Counts the traffic of A, whose block of rows is read again for each micro-panel of B."""
        events = self.events
        schedule = self._schedule
        a = self._contraction.lhs
        terms = self._depth * self._taps
        step = self._stride_bytes(a.strides[-1])
        is_scattered = step >= CACHE_LINE and not schedule.packs_a and not schedule.is_int16
        block_bytes = self._height * terms * (2 if schedule.is_int16 else self._itemsize)
        if self._taps > 1 and not is_scattered and not schedule.is_int16:
            # Windows overlap, and those of a block reach a little beyond its own pixels.
            image_bytes = self._size(self._contraction.image.buffer.span) * self._itemsize
            block_bytes = min(block_bytes, 1.3 * image_bytes / self._blocks)
        sums_bytes = self._height * self._line_bytes if self._depth_blocks > 1 else 0
        leaves = self._leaves_l2(block_bytes + 2 * self._panel_bytes + sums_bytes)
        lines = block_bytes * self._blocks / CACHE_LINE
        events.far_lines_of_a = lines * (1 + (self._panels - (not schedule.packs_a)) * leaves)
        if schedule.packs_a:
            # Two threads that share a block both pack it.
            events.packed_lines_of_a = lines * max(2 / self._blocks, 1) * (1 + leaves)
        elif is_scattered:
            reads = self._tiles * terms
            page_share = min(step / _PAGE, 1)
            spacing = max(math.gcd(step, _PAGE), CACHE_LINE)
            events.evicted_terms_of_a = reads * self._leaves_l1(self._terms_per_block * spacing)
            pages = self._terms_per_block * page_share
            events.unmapped_terms_of_a = reads * page_share * _ramp(pages / _PAGES_IN_THE_TLB, 0.5, 2)
        else:
            events.far_runs_of_a = events.far_lines_of_a * CACHE_LINE / (min(schedule.kc, self._depth) * self._itemsize)

    def count_winograd(self) -> None:
        events = self.events
        schedule = self._schedule
        tile = schedule.tile
        algorithm = algorithm_of(self._contraction, schedule)
        positions = algorithm.positions
        vectors = self._panels * tile.vectors
        events.multiply_adds = positions * max(self._rows, tile.mr) * vectors * self._depth
        events.stored_sums = positions * self._tiles * self._depth_blocks * tile.mr * tile.vectors
        # A square's pixels and its results take about as long as each other. Two threads that share a block both
        # transform its pixels.
        inputs = self._depth / tile.vector.lanes * min(max(2 / self._blocks, 1), self._panels)
        events.transformed_squares = self._rows * (inputs + vectors) / 2 * (positions / _PRICED_POSITIONS) ** 1.5
        weights = vectors * self._depth * algorithm.weight_positions / _PRICED_POSITIONS
        held = positions * self._height * (self._depth + tile.nr) * self._itemsize + 2 * self._panel_bytes
        if schedule.transforms_in_registers:
            events.multiply_adds *= _ceil_div(self._rows, tile.mr) * tile.mr / max(self._rows, tile.mr)
            events.transformed_weights = weights * _ceil_div(self._rows, tile.mr) * _TIME_OF_WEIGHTS_IN_REGISTERS
        else:
            refetched = self._leaves_l1(schedule.kc * (tile.nr + tile.mr) * self._itemsize)
            lines = self._panels * self._depth * self._line_bytes / CACHE_LINE
            events.lines_of_b_from_l2 = positions * _ceil_div(self._rows, tile.mr) * lines * refetched
            if is_transformed_for(self._contraction, schedule.square):
                self._count_transformed_b(algorithm.weight_positions * lines, held)
            else:
                events.transformed_weights = self._blocks * weights
                held += algorithm.weight_positions * schedule.kc * self._line_bytes
        moved = positions * self._rows * (self._panels + 1) * self._depth * self._itemsize / CACHE_LINE
        events.far_transformed_lines = moved * self._leaves_l2(held)

    def _count_transformed_b(self, lines: float, other_bytes: float) -> None:
        """Counts the traffic of weights that were transformed once. They come from memory for the first block."""
        events = self.events
        events.lines_of_b = lines * self._blocks
        again = lines * (self._blocks - 1) * self._leaves_l2(lines * CACHE_LINE + other_bytes)
        events.awaited_lines_of_b = again * max(1 - self._height / _ROWS_THAT_HIDE_B, 0) / 2
        # Two threads that each take a block both fetch all the lines.
        least_wait = _WAIT_FOR_A_LINE_FROM_MEMORY * min(self._blocks, 2)
        events.multiply_adds += lines * max(_TIME_OF_A_LINE_FROM_MEMORY - events.multiply_adds / lines, least_wait)

    def count_packing_of_b(self) -> None:
        events = self.events
        b = self._contraction.rhs
        events.packed_lines_of_b = lines = self._b_bytes / CACHE_LINE * self._blocks
        events.evicted_packed_lines_of_b = lines * self._leaves_l1(2 * self._panel_bytes)
        if b.strides[1] == 1:
            spacing = max(math.gcd(self._stride_bytes(b.strides[-1]), _PAGE), self._line_bytes)
            events.evicted_sources_of_b = lines * _ramp(
                self._terms_per_block * spacing / self._target.l2_bytes, 0.5, 1.25
            )
