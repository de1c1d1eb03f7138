"""Has a convolution read an image where it lies, in place of a copy that `F.pad` has put zeros round."""

from collections.abc import Iterator
from dataclasses import replace

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Var, coefficient, variables
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr
from fusewright.ir.formats import FLOAT32
from fusewright.ir.ops import Op
from fusewright.ir.program import Definition, LoopProgram, Step, is_pointwise, updated_by
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.routines.contraction import Contraction


def widen_borders(program: LoopProgram) -> LoopProgram:
    changing = {value for step in program.steps for value in updated_by(step)}
    pads = {
        step.buffer: step
        for step in program.steps
        if isinstance(step, Definition)
        and step.value.op is Op.WHERE
        and is_pointwise(step)
        and changing.isdisjoint([step.buffer, *step.reads])
    }

    def changed(step: Step) -> Step:
        if not isinstance(step, Contraction) or not step.border or step.lhs.buffer not in pads:
            return step
        return _without_copy(step, pads[step.lhs.buffer]) if step.format == FLOAT32 and step.batch == 1 else step

    return replace(program, steps=tuple(map(changed, program.steps)))


def _conditions(condition: Expr) -> Iterator[Expr]:
    if condition.op is Op.AND:
        for each in condition.args:
            yield from _conditions(each)
    else:
        yield condition


def _interior(pad: Definition, pixel_axes: list[Var]) -> dict[Var, tuple[int, Index]] | None:
    """For each axis, the range outside which a definition is zero, if it selects by nothing but that."""
    condition, _, outside = pad.value.args
    if outside is not expr.const(0, pad.buffer.dtype):
        return None
    ranges: dict[Var, tuple[int, Index]] = {axis: (0, axis.extent) for axis in pixel_axes}
    for each in _conditions(condition):
        axes = variables(each.index) if each.op is Op.NONNEGATIVE else ()
        if len(axes) != 1 or (axis := next(iter(axes))) not in ranges:
            return None
        start, stop = ranges[axis]
        if isinstance(margin := axis - each.index, int) and margin >= start:
            ranges[axis] = margin, stop
        elif not variables(last := each.index + axis) and less_equal(last + 1, stop):
            ranges[axis] = start, last + 1
        else:
            return None
    return ranges


def _without_copy(convolution: Contraction, pad: Definition) -> Contraction:
    """The convolution with a wider border, on the source of `pad`, if that is a view with adjacent channels."""
    image = convolution.image
    if len(pad.axes) != sum(size != 1 for size in image.sizes):
        return convolution
    axes = iter(pad.axes)
    point = [Var(1) if size == 1 else next(axes) for size in image.sizes]
    is_whole = arith.extents(point) == list(image.sizes) and pad.index == image.address(point)
    if not is_whole or (ranges := _interior(pad, point[2:-1])) is None:
        return convolution
    inner = {axis: Var(stop - start) for axis, (start, stop) in ranges.items()}
    load = Rewriter({axis: inner[axis] + start for axis, (start, _) in ranges.items()}).expr(pad.value)
    if load.buffer is None or load.children:
        return convolution
    point = [inner.get(axis, axis) for axis in point]
    strides = [coefficient(load.index, axis) or 0 for axis in point]
    if strides[-1] != 1 or variables(offset := load.index - arith.dot(point, strides)):
        return convolution
    border = tuple(
        replace(old, size=stop - start, pitch=pitch, padding=old.padding + start)
        for old, (start, stop), pitch in zip(convolution.border, ranges.values(), strides[2:-1], strict=True)
    )
    steps = [axis.pitch * axis.stride for axis in border]
    gaps = [axis.pitch * axis.dilation for axis in border]
    corner = offset - sum(axis.padding * axis.pitch for axis in border)
    lhs = Strided(load.buffer, convolution.lhs.sizes, (*strides[:2], *steps, *gaps, 1), corner)
    return replace(convolution, lhs=lhs, border=border)
