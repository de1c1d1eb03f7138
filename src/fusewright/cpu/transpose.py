"""Emits transposition through registers."""

from collections.abc import Callable

from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import Type, Value
from fusewright.llvm.target import Target

# A destination must have room for rows and columns up to the next multiple of this.
WIDEST_BLOCK = 16


def transposed(vectors: list[Value]) -> list[Value]:
    """Transposes a square block, swapping ever larger off-diagonal squares.

    Each round moves lanes only within or only between 128-bit groups, which is one instruction.
    """
    size = len(vectors)
    width = 1
    while width < size:
        low = [lane if not lane & width else size + lane - width for lane in range(size)]
        high = [lane + width if not lane & width else size + lane for lane in range(size)]
        vectors = [vectors[at & ~width].shuffle(high if at & width else low, vectors[at | width]) for at in range(size)]
        width *= 2
    return vectors


def block_size(target: Target, element: Type) -> int:
    """The side of the square that is transposed at once. Half of the registers hold it."""
    return max(min(target.lanes(element.bits), target.registers // 2, WIDEST_BLOCK), 2)


def emit_transpose(
    builder: Builder,
    element: Type,
    source: Value,
    stride: Value,
    shape: tuple[Value, Value],
    store: Callable[[Value, Value, Value], None],
    *,
    prefetches: bool = False,
) -> None:
    """Calls `store(row, column, values)` with runs of `source[row + column * stride]` along the columns.

    If it `prefetches`, each block asks for the one in the next columns.
    """
    rows, columns = shape
    size = block_size(builder.target, element)
    line = element.times(size)
    staging = builder.stack(line, size)
    with builder.loop(0, columns, size) as column, builder.loop(0, rows, size) as row:
        origin = builder.variable(source.advance(element, column * stride + row))
        step = builder.variable(stride)
        for ahead in range(size, 2 * size) if prefetches else ():
            builder.prefetch(origin.value.advance(element, stride * ahead))
        with builder.when((row + size > rows) | (column + size > columns), rarely=True):
            # An edge block is first copied, so that one piece of code transposes every block.
            with builder.loop(0, size) as at:
                mask = builder.first_lanes(builder.select(column + at < columns, rows - row, 0), size)
                part = builder.load(line, origin.value.advance(element, at * stride), mask)
                builder.store(part, staging.advance(element, at * size))
            origin.value = staging
            step.value = builder.integer(size)
        lines = [builder.load(line, origin.value.advance(element, step.value * at)) for at in range(size)]
        for number, values in enumerate(transposed(lines)):
            store(row + number, column, values)
