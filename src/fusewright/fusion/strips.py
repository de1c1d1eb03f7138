"""Joins a depthwise convolution to those before and after it, so that their images are never stored whole."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.formats import FLOAT32
from fusewright.ir.program import Call, Value
from fusewright.ir.routines.contraction import Contraction, ContractionKernel, StripKernel
from fusewright.ir.steps import FusedStep, reads_of, writes_of


def join_on_strips(
    steps: Sequence[FusedStep], returned: Collection[Value], gains: Callable[[Sequence[Contraction]], bool]
) -> list[FusedStep]:
    """Each chain takes the place of its last part. `gains` says whether the target is faster with one."""
    users = Counter(value for step in steps for value in {*reads_of(step), *writes_of(step)})
    users.update(returned)
    chains: dict[int, tuple[ContractionKernel, ...]] = {}  # by the position of the last part
    producers: dict[Buffer, int] = {}

    for position, step in enumerate(steps):
        if not isinstance(step, ContractionKernel) or not _is_convolution(step.contraction):
            continue
        chains[position] = (step,)
        source = step.contraction.lhs.buffer
        if (earlier := producers.get(source)) is not None and users[source] == 2:
            chain = (*chains[earlier], step)
            is_possible = (
                _is_block(chain) and _feeds(*chain[-2:]) and _may_wait(chain[:-1], steps[earlier + 1 : position])
            )
            if is_possible and gains([each.contraction for each in chain]):
                del chains[earlier]
                chains[position] = chain
        producers.update(dict.fromkeys(step.outputs, position))

    joined = {position: StripKernel(chain) for position, chain in chains.items() if len(chain) > 1}
    moved = {part for kernel in joined.values() for part in kernel.parts[:-1]}
    return [joined.get(position, step) for position, step in enumerate(steps) if step not in moved]


def _is_convolution(contraction: Contraction) -> bool:
    """Whether it makes 2-d images of float32, with a known number of channels."""
    is_plain = contraction.format == FLOAT32 and contraction.batch == 1 and isinstance(contraction.columns, int)
    return is_plain and len(contraction.row_sizes) == 3


def _is_block(chain: Sequence[ContractionKernel]) -> bool:
    """Whether one part is depthwise, with at most one on each side."""
    return [part.contraction.is_depthwise for part in chain] in ([False, True], [True, False], [False, True, False])


def _feeds(producer: ContractionKernel, consumer: ContractionKernel) -> bool:
    """Whether all that `producer` stores is the image of `consumer`, with channels last, and that reads it only so."""
    made, reader = producer.contraction, consumer.contraction
    stores = [each for each in producer.epilogue.statements if each.buffer in producer.outputs]
    image = reader.image
    if len(stores) != 1 or not (reader.is_depthwise or not reader.tap_sizes):
        return False
    _, row, column = (0 if axis.extent == 1 else axis for axis in producer.axes)
    is_stored_densely = stores[0].index == row * made.columns + column and stores[0].buffer.dtype == made.result.dtype
    others = [reader.rhs_buffer, *reader.rhs_format.parameters, *dict(expr.loads(consumer.epilogue.values))]
    return is_stored_densely and _is_row_major(image, made) and image.buffer not in others


def _is_row_major(image: Strided, made: Contraction) -> bool:
    sizes = made.result.sizes
    steps = zip(sizes, image.strides, arith.row_major_strides(sizes), strict=True)
    return image.sizes == sizes and image.offset == 0 and all(size == 1 or got == want for size, got, want in steps)


def _may_wait(chain: Sequence[ContractionKernel], between: Sequence[FusedStep]) -> bool:
    """Whether a chain may run after these steps, in place of before them."""
    read = {each for part in chain for each in part.inputs}
    return all(not isinstance(step, Call) and read.isdisjoint(step.outputs) for step in between)
