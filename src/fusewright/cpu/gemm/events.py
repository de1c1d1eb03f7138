"""The things that take time in a contraction. `costs.py` counts them, and `cpu/families.py` has their prices."""

from dataclasses import dataclass


@dataclass
class Events:
    """How often each thing happens, or its price in cycles. Lines are cache lines."""

    multiply_adds: float = 0
    stored_sums: float = 0  # vectors, after each KC
    sums_from_l2: float = 0
    scattered_results: float = 0  # vectors that go beyond the L2 cache, a page for each row
    runs_of_a: float = 0  # one for each row, tap and KC of each tile
    far_runs_of_a: float = 0  # those that start beyond the L2 cache
    far_lines_of_a: float = 0
    evicted_terms_of_a: float = 0  # of a transposed A, which fall into few sets of the L1 cache
    unmapped_terms_of_a: float = 0  # of a transposed A, in more pages than the TLB holds
    packed_lines_of_a: float = 0
    lines_of_b: float = 0  # one for each block of rows
    lines_of_b_from_l2: float = 0  # for each tile, if the micro-panel does not stay in the L1 cache
    awaited_lines_of_b: float = 0  # from beyond the L2 cache, with too little work to hide that
    early_lines_of_b: float = 0  # from beyond the L2 cache, and asked for a long micro-panel ahead
    awaited_early_lines_of_b: float = 0  # the same, with only a few tiles of rows to ask for them
    lines_of_b_from_memory: float = 0
    packed_lines_of_b: float = 0
    evicted_packed_lines_of_b: float = 0  # which leave the L1 cache before they are read
    evicted_sources_of_b: float = 0  # which fall into few sets of the L2 cache
    transformed_weights: float = 0  # vectors
    transformed_squares: float = 0  # vectors of results
    far_transformed_lines: float = 0
    # Only in int16.
    runs_of_codes: float = 0  # one for each tile, tap and KC
    tested_sums: float = 0  # vectors
    tested_tiles: float = 0
    rounded_vectors_of_a: float = 0
    rounded_runs_of_a: float = 0  # one for each row, tap and KC
    rounded_vectors_of_b: float = 0
