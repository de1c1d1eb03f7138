"""Pointwise definitions that run on a contraction's sums, and contractions that share a launch."""

from fusewright.fusion.build import build_stages
from fusewright.fusion.group import Group, Member, Refusal
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, coefficient, hint
from fusewright.ir.axes import from_position
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Stage, Statement
from fusewright.ir.program import Definition
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.routines.contraction import Contraction, ContractionKernel, MergedKernel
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

    def join(self, definition: Definition, *, is_cousin: bool = False) -> None:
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
        rows, (stage,), locals_ = build_stages(self, escaping | {*(self._rounding or ())})
        epilogue = stage.rewritten(Rewriter(from_position(rows, self._element)))
        epilogue = Stage((), tuple(map(self._as_rounding, epilogue.statements)))
        return ContractionKernel(
            self._contraction, self._axes, self._total, epilogue, (self._total, *locals_), self.origins
        )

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
