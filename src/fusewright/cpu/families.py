"""The tuning constants of each family of CPU. They change how fast code runs, and never what a CPU can run.

To add a family, name it in `Target.family` and give it a row in `FAMILIES`. `tools/fit_costs.py` fits its prices.
"""

from dataclasses import dataclass, replace

from fusewright.cpu.gemm.events import Events
from fusewright.llvm.target import Target


@dataclass(frozen=True, kw_only=True)
class Family:
    # Products.
    prices: Events  # of the cost model, in cycles
    prices_with_small_l1: Events  # for an L1 cache of at most 32 KiB
    unrolled_steps: int  # values of k in each iteration of a micro-kernel's loop
    most_dot_rows: int  # up to so many rows, dot products with a live B in place beat packing it
    most_wide_dot_rows: int  # the same with vectors of 512 bits
    most_streams: int  # data that comes from memory and is used once is read as up to so many runs side by side
    prefetches_panels: bool  # a micro-panel that is not in the L1 cache, line by line
    prefetches_codes_in_order: bool  # int8 weights, even for one row, which reads whole lines one after another
    # Attention.
    prefetches_backward_rows: bool  # of the queries and their gradients, which have left the L1 cache
    # Fused loops.
    prefetches_loads_into_l1: bool  # at a distance that suits each load; otherwise only from memory into the L2 cache
    prefetches_transposed_blocks: bool  # the next one in a tile
    transposes_in_registers: bool  # a short loop takes a tile's lines from there, and not from scratch


# Fitted on Zen 5, and taken to hold elsewhere.
_INT16_PRICES = {
    "runs_of_codes": 0.67,
    "tested_sums": 5.7,
    "tested_tiles": 27,
    "rounded_vectors_of_a": 6.7,
    "rounded_runs_of_a": 1.9,
    "rounded_vectors_of_b": 4.8,
}
# Fitted on Zen 5.
_ZEN_5_PRICES = Events(
    multiply_adds=0.5,
    stored_sums=1.6,
    sums_from_l2=0.01,
    scattered_results=0.23,
    runs_of_a=2.7,
    far_runs_of_a=0.32,
    far_lines_of_a=0.51,
    evicted_terms_of_a=0.82,
    unmapped_terms_of_a=0.61,
    packed_lines_of_a=4,
    lines_of_b=0.07,
    lines_of_b_from_l2=0.02,
    awaited_lines_of_b=2.9,
    early_lines_of_b=0.44,
    awaited_early_lines_of_b=2,
    lines_of_b_from_memory=4.8,
    packed_lines_of_b=3.1,
    evicted_packed_lines_of_b=1.4,
    evicted_sources_of_b=0.7,
    transformed_weights=68,
    transformed_squares=100,
    far_transformed_lines=4.6,
    **_INT16_PRICES,
)
# Fitted on Ice Lake.
_ICE_LAKE_PRICES = Events(
    multiply_adds=0.5,
    stored_sums=2.7,
    sums_from_l2=0.29,
    scattered_results=2.8,
    runs_of_a=1.3,
    far_runs_of_a=7,
    far_lines_of_a=4,
    evicted_terms_of_a=1.6,
    unmapped_terms_of_a=5.6,
    packed_lines_of_a=6.1,
    lines_of_b=0.77,
    lines_of_b_from_l2=0.22,
    awaited_lines_of_b=4.7,
    early_lines_of_b=1,
    lines_of_b_from_memory=4.5,
    packed_lines_of_b=3,
    evicted_packed_lines_of_b=1.3,
    evicted_sources_of_b=4.9,
    transformed_weights=126,
    transformed_squares=64,
    far_transformed_lines=11,
    **_INT16_PRICES,
)
# These two are not fitted to times. They are set so as to choose blocks like those that were found best by hand.
_SKYLAKE_PRICES = replace(_ICE_LAKE_PRICES, lines_of_b_from_l2=0.45)
_ZEN_3_PRICES = replace(
    _ICE_LAKE_PRICES,
    sums_from_l2=0,
    scattered_results=1.5,
    far_runs_of_a=6,
    far_lines_of_a=1,
    lines_of_b=0.4,
    lines_of_b_from_l2=0,
    awaited_lines_of_b=2,
    early_lines_of_b=0,
    lines_of_b_from_memory=2.3,
    packed_lines_of_b=3.7,
    evicted_packed_lines_of_b=0,
    evicted_sources_of_b=0,
    transformed_weights=63,
    far_transformed_lines=6.6,
)

_INTEL = Family(
    prices=_ICE_LAKE_PRICES,
    prices_with_small_l1=_SKYLAKE_PRICES,
    # A core that runs two threads issues half as much for each, so every instruction beside the multiplies counts.
    unrolled_steps=4,
    most_dot_rows=24,
    most_wide_dot_rows=24,
    # A core keeps few lines of one stream in flight, and reads faster from eight.
    most_streams=8,
    # The hardware brings a stream only as far as the L2 cache, so asking for the rest of the way pays.
    prefetches_panels=True,
    prefetches_codes_in_order=True,
    prefetches_backward_rows=True,
    prefetches_loads_into_l1=True,
    prefetches_transposed_blocks=True,
    transposes_in_registers=True,
)
_ZEN = Family(
    prices=_ZEN_5_PRICES,
    prices_with_small_l1=_ZEN_3_PRICES,
    unrolled_steps=4,
    # The hardware brings a stream all the way into the L1 cache. So weights are cheaper to read in place, one stream is
    # enough, and asking for lines that are read in order only gets in its way.
    most_dot_rows=40,
    most_wide_dot_rows=16,
    most_streams=1,
    prefetches_panels=False,
    prefetches_codes_in_order=False,
    prefetches_loads_into_l1=False,
    # These were tuned for Intel's caches alone.
    prefetches_backward_rows=False,
    prefetches_transposed_blocks=False,
    transposes_in_registers=False,
)
# Nothing has been timed on Arm. Unrolled, LLVM would load several steps of A at once and run out of NEON's registers.
_ARM = replace(_INTEL, unrolled_steps=1)

FAMILIES = {"intel": _INTEL, "zen": _ZEN, "arm": _ARM}


def family_of(target: Target) -> Family:
    return FAMILIES[target.family]
