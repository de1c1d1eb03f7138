"""Multiplies a group on Intel's AMX. A tile register has 16 rows of 64 bytes: the codes of 16 rows or columns.

tiles 0 to 3: the sums of each 16 columns        tile 4: the activations        tiles 5 to 7, in rotation: the weights
"""

from collections.abc import Iterator

from fusewright.cpu.quantised.group import LINE_BYTES, Group
from fusewright.ir.routines.quantised import STEPS, SUM_WORD
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import I8, Value

ROWS = 16
_ROW_BYTES = 64
_TILES = 8
_ACTIVATIONS = 4
_FIRST_WEIGHTS = 5


def configure(builder: Builder) -> None:
    """Gives every tile register its full size."""
    # Palette 1, and from byte 16 each tile's width in an int16, and from byte 48 its height in a byte.
    unused = [0] * _TILES
    layout = [1, *[0] * 15, *[_ROW_BYTES, 0] * _TILES, *unused * 2, *[ROWS] * _TILES, *unused]
    place = builder.stack(I8, len(layout))
    builder.store(builder.vector(I8, layout), place)
    builder.call_void("llvm.x86.ldtilecfg", place)


def release(builder: Builder) -> None:
    """Frees the tile registers, which every switch of threads would otherwise save."""
    builder.call_void("llvm.x86.tilerelease")


def multiply(group: Group) -> Iterator[list[Value]]:
    """Yields each row's sums. They are loaded only when wanted, since all of them would not fit the registers."""
    builder = group.builder
    vector = group.vector

    def tile(instruction: str, *numbers: int, memory: tuple[Value, int] | None = None) -> None:
        place = () if memory is None else (memory[0], builder.integer(memory[1]))
        builder.call_void(f"llvm.x86.{instruction}", *(builder.constant(I8, each) for each in numbers), *place)

    # Rows need not lie equally far apart, so they are gathered. Those beyond the last hold anything.
    activations = builder.stack(vector, ROWS)
    for row, record in enumerate(group.records):
        builder.store(builder.load(vector, record), activations.advance(I8, row * _ROW_BYTES))
    tile("tileloadd64", _ACTIVATIONS, memory=(activations, _ROW_BYTES))
    sums = [builder.stack(vector, ROWS) for _ in group.columns]
    for number, weights in enumerate(_weights(group)):
        register = _FIRST_WEIGHTS + number % (_TILES - _FIRST_WEIGHTS)
        tile("tileloadd64", register, memory=weights)
        tile("tilezero", number)
        tile("tdpbsud", number, _ACTIVATIONS, register)
    for number, place in enumerate(sums):
        tile("tilestored64", number, memory=(place, _ROW_BYTES))
    for row, record in enumerate(group.records):
        correction = group.word(record, SUM_WORD) * group.weights.zero_point
        yield [builder.load(vector, place.advance(I8, row * _ROW_BYTES)) + correction for place in sums]


def _weights(group: Group) -> list[tuple[Value, int]]:
    """The address and the stride of each 16 columns' bytes. Nibbles are first unpacked."""
    builder = group.builder
    is_narrow = group.weights.bits < 8
    unpacked = [builder.stack(group.vector, STEPS) for _ in group.columns if is_narrow]
    for half in (0, 1):
        with builder.loop(0, STEPS // 2) as step:
            group.prefetch(step, half)
            for place, line in zip(unpacked, group.line(step, half), strict=False):
                builder.store(line, place.advance(I8, (step + half * STEPS // 2) * _ROW_BYTES))
    return [(each, _ROW_BYTES) for each in unpacked] or [(each, LINE_BYTES) for each in group.columns]
