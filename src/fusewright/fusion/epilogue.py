"""Pointwise definitions that run on a contraction's sums, and contractions that share a launch."""

from dataclasses import replace

from fusewright.fusion.build import build_stages
from fusewright.fusion.group import Group, Member, Refusal
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, coefficient, hint, product
from fusewright.ir.axes import from_position
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Stage, Statement
from fusewright.ir.program import Definition, Value
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.rounded_image import RoundedImage, parts_of
from fusewright.ir.routines.contraction import Contraction, ContractionKernel, MergedKernel
from fusewright.ir.routines.integer import Filters, IntegerConvolution
from fusewright.ir.steps import FusedStep


class EpilogueGroup(Group):
    """A contraction and the definitions that join it. Each sum is a row, and the first member stands for it."""

    def __init__(self, contraction: Contraction) -> None:
        self._contraction = contraction
        buffer = contraction.result.buffer
        self._total = Buffer("total", buffer.dtype, (1,), (1,))
        self._axes = Var(contraction.batch), Var(contraction.rows), Var(contraction.columns)
        self._element = contraction.result_index(*(0 if axis.extent == 1 else axis for axis in self._axes))
        axes = () if buffer.numel == 1 else (Var(buffer.numel),)
        super().__init__(Definition(buffer, axes, sum(axes), expr.load(self._total, 0), contraction.origins))
        self._rounding: tuple[Buffer, Buffer] | None = None  # a member, and the records that it is rounded into
        self._image: RoundedImage | None = None

    @property
    def _image_parts(self) -> set[Value]:
        return set() if self._image is None else set(self._image.writes)

    def join(self, definition: Definition, *, is_cousin: bool = False) -> None:
        if not self._image_parts.isdisjoint(definition.reads):
            raise Refusal("a rounded image is final only when the kernel ends")
        if isinstance(definition, RoundedImage):
            self._join_image(definition)
            return
        rounding = definition.buffer.rounding
        if rounding is None:
            super().join(definition, is_cousin=is_cousin)
            return
        contraction = self._contraction
        axes = definition.axes + definition.reduced
        if contraction.format != rounding or self._rounding is not None:
            raise Refusal("only a quantised product rounds its results, and only once")
        columns = hint(contraction.columns)
        if columns % rounding.group or hint(arith.points(definition.reduced)) % columns:
            raise Refusal("its groups are not those of the product's tiles")
        values = Buffer(f"{definition.buffer.name}.values", definition.value.dtype, (arith.points(axes),), (1,))
        super().join(Definition(values, axes, arith.position(axes), definition.value, definition.origins))
        self._rounding = values, definition.buffer

    def _join_image(self, rounded: RoundedImage) -> None:
        contraction = self._contraction
        if not isinstance(contraction.rhs_format, Filters) or self._image is not None:
            raise Refusal("only an integer convolution rounds an image, and only once")
        whole = contraction.result.buffer
        if (rounded.buffer.sizes, rounded.index) != (whole.sizes, arith.position(rounded.axes)):
            raise Refusal("its images are not the convolution's")
        reads = [(self.members[buffer], index) for buffer, index in rounded.loads if buffer in self.members]
        if any(index != rounded.index or member.row_axes != member.definition.axes for member, index in reads):
            raise Refusal("it reads the results in another order")
        super().join(Definition(rounded.buffer, rounded.axes, rounded.index, rounded.value, rounded.origins))
        self._image = rounded

    def check(self, member: Member) -> None:
        definition = member.definition
        if member.inner_axes or definition.is_update:
            raise Refusal("an epilogue takes only fresh results of one sum each")
        if self.members.keys().isdisjoint(definition.reads):
            raise Refusal("it does not use the sums")
        definition = definition.rewritten(Rewriter(from_position(member.row_axes, self._element)))
        indices = [definition.index, *(index for _, index in definition.loads)]
        if any(coefficient(index, self._axes[2]) not in (0, 1) for index in indices):
            raise Refusal("its memory does not run along the columns")

    def build(self, escaping: set[Buffer]) -> ContractionKernel:
        rounded = (*(self._rounding or ()), *(() if self._image is None else (self._image.buffer,)))
        rows, (stage,), locals_ = build_stages(self, escaping | {*rounded})
        epilogue = stage.rewritten(Rewriter(from_position(rows, self._element)))
        epilogue = Stage((), tuple(map(self._as_rounding, epilogue.statements)))
        parts = self._contraction, self._axes, self._total, epilogue, (self._total, *locals_), self.origins
        if not isinstance(self._contraction.rhs_format, Filters):
            return ContractionKernel(*parts)
        return (
            IntegerConvolution(*parts)
            if self._image is None
            else self._rounding_image(IntegerConvolution(*parts), self._image)
        )

    def _rounding_image(self, kernel: IntegerConvolution, rounded: RoundedImage) -> IntegerConvolution:
        image = arith.floor_div(self._axes[1], product(self._contraction.row_sizes[1:]))
        scaling = (
            Statement(rounded.gains, image, expr.const(1, rounded.gains.dtype)),
            Statement(rounded.zero_points, image, parts_of(rounded.value)[1]),
        )
        epilogue = Stage((), kernel.epilogue.statements + scaling)
        return replace(kernel, epilogue=epilogue, rounded=(rounded.buffer, rounded.gains, rounded.zero_points))

    def _as_rounding(self, store: Statement) -> Statement:
        if self._rounding is None or store.buffer is not self._rounding[0]:
            return store
        numbers = self._contraction.format
        record = arith.floor_div(store.index, numbers.group) * numbers.record_words
        return Statement(self._rounding[1], record, store.value)


def merge_projections(steps: list[FusedStep]) -> list[FusedStep]:
    """Joins neighbouring frozen contractions of one input, such as Q, K and V, or gate and up."""
    merged: list[FusedStep] = []
    for step in steps:
        last = merged[-1] if merged else None
        parts = last.parts if isinstance(last, MergedKernel) else (last,) if isinstance(last, ContractionKernel) else ()
        if parts and isinstance(step, ContractionKernel) and all(_may_follow(part, step) for part in parts):
            merged[-1] = MergedKernel((*parts, step))
        else:
            merged.append(step)
    return merged


def _may_follow(first: ContractionKernel, second: ContractionKernel) -> bool:
    """Whether two products may share a launch.

    With no barrier between them, a thread may read only what it wrote. Equal shapes are shared out equally.
    """
    one, other = first.contraction, second.contraction
    if isinstance(first, IntegerConvolution) or isinstance(second, IntegerConvolution):
        return False
    if not (one.is_packed and other.is_packed) or (one.lhs, one.border) != (other.lhs, other.border):
        return False
    is_same_kind = one.rhs_format.schedule_kind == other.rhs_format.schedule_kind
    is_shared_alike = is_same_kind and one.rhs.sizes == other.rhs.sizes
    same_axes = Rewriter(dict(zip(first.axes, second.axes, strict=True)))
    return all(
        is_shared_alike and second.reads_in_step(store.buffer, same_axes.index(store.index))
        for store in first.epilogue.statements
        if store.buffer in second.inputs
    )
