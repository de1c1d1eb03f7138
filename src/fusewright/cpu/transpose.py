"""Emits transposition through registers."""

from fusewright.cpu.builder import Builder
from fusewright.cpu.values import Type, Value

_WIDEST_BLOCK = 16


def transposed(vectors: list[Value]) -> list[Value]:
    """Transposes a square block by interleaving its halves once per bit of its size."""
    size = len(vectors)
    half = size // 2
    low = [lane // 2 + size * (lane % 2) for lane in range(size)]
    high = [pick + half for pick in low]
    for _ in range(size.bit_length() - 1):
        vectors = [vectors[at].shuffle(picks, vectors[at + half]) for at in range(half) for picks in (low, high)]
    return vectors


def emit_transpose(
    builder: Builder, element: Type, tile: Value, pitch: int, source: Value, stride: Value, rows: Value, columns: Value
) -> None:
    """`tile[row * pitch + column] = source[row + column * stride]`."""
    size = min(builder.target.lanes(element.bits), builder.target.registers // 2, _WIDEST_BLOCK)
    size = max(size, 2)
    with builder.loop(0, columns, size) as column, builder.loop(0, rows, size) as row:
        origin, corner = source.advance(element, column * stride + row), tile.advance(element, row * pitch + column)
        is_full = (row + size <= rows) & (column + size <= columns)
        with builder.when(is_full):
            lines = [builder.load(element.times(size), origin.advance(element, stride * at)) for at in range(size)]
            for at, line in enumerate(transposed(lines)):
                builder.store(line, corner.advance(element, at * pitch))
        with (
            builder.when(~is_full, rarely=True),
            builder.loop(0, builder.min(columns - column, size)) as across,
            builder.loop(0, builder.min(rows - row, size)) as down,
        ):
            value = builder.load(element, origin.advance(element, across * stride + down))
            builder.store(value, corner.advance(element, down * pitch + across))
