"""The two register-tiled inner loops that every contraction is made of."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from fusewright.cpu.gemm.microkernels import MicroKernel
from fusewright.llvm.builder import Builder, Variable
from fusewright.llvm.ssa import Type, Value

# Longer sums are made in parts, which also bounds their rounding error.
LONGEST_SUM = 512
_LONGEST_UNROLLED_SUM = 8
# A multiply-add waits for the last one into the same sum. So many sums keep a core busy meanwhile.
SUMS_THAT_HIDE_LATENCY = 8


def zeros(builder: Builder, vector: Type, rows: int, vectors: int) -> list[list[Variable]]:
    return [[builder.variable(builder.constant(vector, 0)) for _ in range(vectors)] for _ in range(rows)]


@dataclass(frozen=True)
class Unrolling:
    """How the loop over k is unrolled. An iteration takes `steps` values, and calls `prefetch` with the first.

    `divides` says that none can be left over. With `other_sums`, each later step of an iteration adds to its own.
    With several `streams`, k is cut into so many runs, which are interleaved.
    """

    steps: int = 1
    divides: bool = False
    prefetch: Callable[[Value], None] = lambda _: None
    other_sums: Sequence[list[list[Variable]]] = ()
    streams: int = 1


_NOT_UNROLLED = Unrolling()


def outer_products(
    builder: Builder,
    kernel: MicroKernel,
    sums: list[list[Variable]],
    rows: Sequence[Value],
    step: Value | int,
    count: Value | int,
    line: Callable[[Value], list[Value]],
    unrolling: Unrolling = _NOT_UNROLLED,
) -> None:
    """`sums[r][v] += rows[r][k * step] * line(k)[v]` for each `k` below `count`."""
    element = sums[0][0].type.element
    steps = unrolling.steps

    def term(k: Value, into: list[list[Variable]] = sums) -> None:
        vectors = line(k)
        offset = k * step
        for pointer, row_sums in zip(rows, into, strict=True):
            factor = builder.load(element, pointer.advance(element, offset)).splat(vectors[0].type.lanes)
            for total, vector in zip(row_sums, vectors, strict=True):
                total.value = kernel.multiply_add(builder, factor, vector, total.value)

    if isinstance(count, int) and count <= _LONGEST_UNROLLED_SUM:
        for at in range(count):
            term(builder.integer(at))
        return
    unit = steps * unrolling.streams
    divides = unit == 1 or (unrolling.divides and unit == steps) or (isinstance(count, int) and count % unit == 0)
    whole = count if divides else count & -unit
    run = whole >> (unrolling.streams.bit_length() - 1) if unit > steps else whole
    with (
        builder.loop(0, run, steps) as start,
        builder.loop(start, whole, run) if unit > steps else nullcontext(start) as k,
    ):
        unrolling.prefetch(k)
        for at in range(steps):
            term(k + at, unrolling.other_sums[at - 1] if at and unrolling.other_sums else sums)
    if not divides:
        with builder.loop(whole, count) as k:
            term(k)


VectorSource = Callable[[Value, Value | None], Value]


def dot_products(
    builder: Builder,
    kernel: MicroKernel,
    vector: Type,
    rows: Sequence[VectorSource],
    columns: Sequence[VectorSource],
    count: Value | int,
) -> list[Value]:
    """For each row, a vector of its dot products with the columns. A reader takes a position and a mask."""
    lanes = vector.lanes
    width = len(columns)
    longest = LONGEST_SUM * vector.lanes
    if isinstance(count, int) and count <= longest:
        totals = _packed_dot_products(builder, kernel, vector, rows, columns, 0, count)
    else:
        (running,) = zeros(builder, vector, 1, -(-len(rows) * width // lanes))
        with builder.loop(0, count, longest) as start:
            parts = _packed_dot_products(
                builder, kernel, vector, rows, columns, start, builder.min(start + longest, count)
            )
            for total, part in zip(running, parts, strict=True):
                total.value = total.value + part
        totals = [total.value for total in running]
    if width > lanes:
        return [builder.concatenate(totals[at : at + width // lanes]) for at in range(0, len(totals), width // lanes)]
    starts = range(0, len(rows) * width, width)
    return [totals[at // lanes].shuffle(range(at % lanes, at % lanes + width)) for at in starts]


def _packed_dot_products(
    builder: Builder,
    kernel: MicroKernel,
    vector: Type,
    rows: Sequence[VectorSource],
    columns: Sequence[VectorSource],
    start: Value | int,
    stop: Value | int,
) -> list[Value]:
    """Over `range(start, stop)`, where `start` is a whole number of vectors."""
    sums = zeros(builder, vector, len(rows), len(columns))

    def accumulate(k: Value, mask: Value | None) -> None:
        factors = [read(k, mask) for read in rows]
        for number, read in enumerate(columns):
            other = read(k, mask)
            for factor, row_sums in zip(factors, sums, strict=True):
                row_sums[number].value = kernel.multiply_add(builder, factor, other, row_sums[number].value)

    whole = stop & -vector.lanes
    with builder.loop(start, whole, vector.lanes) as k:
        accumulate(k, None)
    if not isinstance(stop, int) or whole != stop:
        with builder.when(builder.integer(whole) < stop):
            accumulate(builder.integer(whole), builder.first_lanes(builder.integer(stop) - whole, vector.lanes))
    return lane_sums([total.value for row_sums in sums for total in row_sums])


def lane_sums(vectors: list[Value]) -> list[Value]:
    """Each vector's sum, packed in order into as few vectors as hold them."""
    lanes = vectors[0].type.lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(range(0, 2 * lanes, 2), b) + a.shuffle(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return vectors
