"""Products of matrices, and the kernels that hold them with their epilogues."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Var, hint, product
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.formats import NumberFormat
from fusewright.ir.kernel import Stage
from fusewright.ir.origin import Origin
from fusewright.ir.routines.operands import PLAIN, OperandFormat
from fusewright.ir.routines.views import Shapes, ViewChange, symbols_of

# Multiply-adds that run in the time of one unit of a pointwise kernel's work.
_PRODUCTS_PER_UNIT = 2


@dataclass(frozen=True)
class PaddedAxis:
    """Tap `t` of window `w` lies at `w * stride + t * dilation - padding`. It reads zeros outside `range(size)`."""

    size: Index
    pitch: Index  # how far apart in memory the pixels lie
    stride: int
    dilation: int
    padding: int


@dataclass(frozen=True, eq=False)
class Contraction:
    """`result[b, *rows, n]` is the sum over `taps` and `k` of `lhs[b, *rows, *taps, k] * rhs[b, n, *taps, k]`.

    A matrix product has no taps. A convolution's `lhs` is a view of its input in which windows overlap. With a
    `border`, which has an entry for each axis of the image, they reach beyond it, and only `image` is in memory.

    If it `is_depthwise`, each column has a channel to itself: the depth is 1, and the last axis of `lhs` is `n`.

    It multiplies numbers of one `format`. `lhs` holds those, and `rhs` holds them in the way that `rhs_format` says.
    If `freeze` has given it a `packed` buffer, that holds the elements of `rhs` in the target's own order.
    """

    result: Strided
    lhs: Strided
    rhs: Strided
    origins: tuple[Origin, ...]
    format: NumberFormat
    rhs_format: OperandFormat = PLAIN
    packed: Buffer | None = None
    border: tuple[PaddedAxis, ...] = ()
    may_round: bool = False  # whether an error like TF32's will do
    is_depthwise: bool = False

    @property
    def batch(self) -> Index:
        return self.result.sizes[0]

    @property
    def row_sizes(self) -> tuple[Index, ...]:
        return self.result.sizes[1:-1]

    @property
    def rows(self) -> Index:
        return product(self.row_sizes)

    @property
    def columns(self) -> Index:
        return self.result.sizes[-1]

    @property
    def tap_sizes(self) -> tuple[Index, ...]:
        return self.rhs.sizes[2:-1]

    @property
    def depth(self) -> Index:
        return self.rhs.sizes[-1]

    @property
    def terms(self) -> Index:
        """How many terms each sum has. A word counts as one, unless it is part of a record."""
        return product(self.tap_sizes) * self.depth * self.format.group

    @property
    def written_elements(self) -> Index:
        """As for a step on views."""
        return self.result.numel

    @property
    def rhs_bytes(self) -> Index:
        return self.rhs_format.nbytes(self.rhs)

    @property
    def is_packed(self) -> bool:
        """Whether the right operand is a weight that lies in the order in which kernels read it."""
        return self.packed is not None or self.rhs_format.comes_packed

    @property
    def multiplies_integers(self) -> bool:
        return not self.format.operand.is_floating_point

    @property
    def interleaves_batch(self) -> bool:
        """Whether each row of `lhs` lies beside that of the next matrix, as the groups of a pixel's channels do."""
        row_stride = self.lhs.strides[len(self.row_sizes)]
        return self.batch != 1 and 0 < hint(self.lhs.strides[0]) < hint(row_stride)

    @property
    def image(self) -> Strided:
        """The memory that `lhs` reads, as `[b, image, *pixel, k]` if it has a border."""
        lhs = self.lhs
        border = self.border
        if not border:
            return lhs
        sizes = (*lhs.sizes[:2], *(axis.size for axis in border), lhs.sizes[-1])
        strides = (*lhs.strides[:2], *(axis.pitch for axis in border), lhs.strides[-1])
        return Strided(lhs.buffer, sizes, strides, lhs.offset + sum(axis.padding * axis.pitch for axis in border))

    @property
    def shapes(self) -> Shapes:
        pixels = [axis.size for axis in self.border] or [*self.row_sizes[1:], *self.tap_sizes]
        image = self.image
        image_shape = (self.batch, self.row_sizes[0], *pixels, self.columns if self.is_depthwise else self.depth)
        if self.format.is_rounded:  # `lhs` views the first word of each record
            image = replace(image, sizes=(*image.sizes, self.format.record_words), strides=(*image.strides, 1))
            image_shape += (self.format.record_words,)
        rhs_shapes = self.rhs_format.shapes(self.rhs, (self.batch, self.columns, *self.tap_sizes, self.depth))
        return [(self.result, self.result.sizes), (image, image_shape), *rhs_shapes]

    @property
    def reads(self) -> list[Buffer | Opaque]:
        return list(dict.fromkeys([self.lhs.buffer, self.rhs_buffer, *self.rhs_format.parameters]))

    @property
    def operands(self) -> list[Strided]:
        return [self.lhs, *(view for view, _ in self.shapes[1:])]

    @property
    def rhs_memory(self) -> Buffer:
        """The buffer that holds the right operand, before any packing."""
        return self.rhs_format.memory(self.rhs)

    @property
    def rhs_buffer(self) -> Buffer:
        """The buffer that a kernel is given for the right operand."""
        return self.packed or self.rhs_memory

    @property
    def writes(self) -> list[Buffer | Opaque]:
        return [self.result.buffer]

    def with_views(self, change: ViewChange) -> Contraction:
        return replace(self, lhs=change(self.lhs), rhs=change(self.rhs), rhs_format=self.rhs_format.with_views(change))

    def rows_under(self, rows: Index) -> Index:
        """How many rows of its image, the border included, lie under so many rows of a convolution's results."""
        if not self.border:
            return rows
        down = self.border[0]
        return (rows - 1) * down.stride + (self.tap_sizes[0] - 1) * down.dilation + 1

    def result_index(self, batch: Index, row: Index, column: Index) -> Index:
        return self.result.address([batch, *arith.unflatten(row, self.row_sizes), column])


@dataclass(frozen=True, eq=False)
class ContractionKernel:
    """A contraction and the pointwise `epilogue` that finds each sum in `total[0]`."""

    contraction: Contraction
    axes: tuple[Var, Var, Var]  # batch, row and column
    total: Buffer
    epilogue: Stage
    locals: tuple[Buffer, ...]
    origins: tuple[Origin, ...]

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(each.buffer for each in self.epilogue.statements if each.buffer not in self.locals)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        read = [*self.contraction.reads, *(buffer for buffer, _ in expr.loads(self.epilogue.values))]
        return tuple(each for each in dict.fromkeys(read) if isinstance(each, Buffer) and each not in self.locals)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_of(self.contraction.operands, self.epilogue.indices)

    @property
    def work(self) -> Index:
        # With few rows, reading the right-hand side takes longer than multiplying by it.
        each = self.contraction
        return each.batch * each.columns * each.terms * (arith.floor_div(each.rows, _PRODUCTS_PER_UNIT) + 4)

    def reads_in_step(self, source: Buffer, index: Index) -> bool:
        """Whether the kernel reads `source` only in its epilogue, and only at `index`."""
        loads = expr.loads(self.epilogue.values)
        return source not in self.contraction.reads and all(at == index for each, at in loads if each is source)

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        (store,) = (each for each in self.epilogue.statements if each.buffer is output)
        is_plain = store.is_elementwise and source.dtype.itemsize == output.dtype.itemsize
        return is_plain and self.reads_in_step(source, store.index)


@dataclass(frozen=True, eq=False)
class CompoundKernel:
    """Several contractions in one launch."""

    parts: tuple[ContractionKernel, ...]

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(output for part in self.parts for output in part.outputs)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        made = {output for part in self.parts for output in part.outputs}
        return tuple(dict.fromkeys(each for part in self.parts for each in part.inputs if each not in made))

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_of([], [symbol for part in self.parts for symbol in part.symbols])

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for part in self.parts for origin in part.origins))

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class MergedKernel(CompoundKernel):
    """Contractions of one left-hand side that each thread runs back to back."""


@dataclass(frozen=True, eq=False)
class StripKernel(CompoundKernel):
    """A chain of convolutions that runs on a strip of rows at a time. Each part stores only the next one's image."""

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.parts[-1].outputs
