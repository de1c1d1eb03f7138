"""Stores a few channels of each pixel side by side, as when a planar RGB image is laid out with channels last.

With pixels in the lanes, each channel's store would be a scatter. So the channels are computed together, and shuffled:

    r r r r   g g g g   b b b b    ->    r g b r   g b r g   b r g b
"""

from collections.abc import Sequence

from fusewright.cpu import dtypes
from fusewright.cpu.expressions import ExpressionEmitter, Lanes
from fusewright.cpu.loops.jam import side_by_side
from fusewright.ir import expr
from fusewright.ir.algebra.index import Var, coefficient, variables
from fusewright.ir.kernel import Kernel, Statement
from fusewright.llvm.ssa import Value

Store = tuple[Statement, Value]
_MOST_CHANNELS = 4
_COSTLIEST_CHANNEL = 40


def with_channels_unrolled(kernel: Kernel, pixels: Var) -> Kernel | None:
    """A pointwise kernel whose rows each take all of a short last axis, if its stores can then be interleaved."""
    stage, *others = kernel.stages
    channels = kernel.rows[-1]
    count = channels.extent
    if others or stage.axes or stage.cost > _COSTLIEST_CHANNEL or any(variables(each.extent) for each in kernel.rows):
        return None
    if channels is pixels or not isinstance(count, int) or not 1 < count <= _MOST_CHANNELS:
        return None
    stores = (each.index for each in stage.statements if each.buffer not in kernel.locals)
    are_adjacent = all(coefficient(index, channels) == 1 and coefficient(index, pixels) == count for index in stores)
    reads_planes = any(coefficient(index, channels) not in (None, 0, 1) for _, index in expr.loads(stage.values))
    return side_by_side(kernel, channels, count) if are_adjacent and reads_planes else None


def store_interleaved(values: ExpressionEmitter, stores: Sequence[Store]) -> Sequence[Store]:
    """Emits the stores that together fill a run of memory, and returns the others."""
    lanes = values.lanes
    if len(stores) < 2 or lanes is None or lanes.count == 1 or (lanes.mask is not None and lanes.active is None):
        return stores
    left = {(statement.buffer, statement.index): (statement, value) for statement, value in stores}
    if len(left) < len(stores):  # the order of two stores to one place matters
        return stores
    for first, _ in stores:
        step = coefficient(first.index, lanes.axis)
        if isinstance(step, int) and 1 < step <= _MOST_CHANNELS and first.buffer not in values.interleaving:
            places = [(first.buffer, first.index + at) for at in range(step)]
            if all(each in left for each in places):
                _store(values, lanes, first, [left.pop(each)[1] for each in places])
    return list(left.values())


def _store(values: ExpressionEmitter, lanes: Lanes, first: Statement, channels: Sequence[Value]) -> None:
    builder = values.builder
    count = len(channels)
    vectors = [dtypes.to_memory(each.splat(lanes.count), first.buffer.dtype) for each in channels]
    joined = builder.concatenate([*vectors, *vectors[: -count % 2]])
    address = values.address(first.buffer, first.index)
    for start in range(0, count * lanes.count, lanes.count):
        vector = joined.shuffle([at % count * lanes.count + at // count for at in range(start, start + lanes.count)])
        mask = None if lanes.active is None else builder.first_lanes(lanes.active * count - start, lanes.count)
        builder.store(vector, address.advance(vector.type.element, start), mask)
