"""Steps that targets generate by hand-written schedules: products of matrices, and attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Var, product, symbols
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.formats import NumberFormat
from fusewright.ir.kernel import Stage
from fusewright.ir.origin import Origin

ViewChange = Callable[[Strided], Strided]
# Each operand of a step, with the sizes that the other operands imply for it.
Shapes = list[tuple[Strided, tuple[Index, ...]]]
# Multiply-adds that run in the time of one unit of a pointwise kernel's work.
_PRODUCTS_PER_UNIT = 2


def _buffers(views: Iterable[Strided | None]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(view.buffer for view in views if view is not None))


def _symbols(views: Iterable[Strided | None], others: Iterable[Index] = ()) -> tuple[Symbol, ...]:
    indices = [index for view in views if view is not None for index in (*view.sizes, *view.strides, view.offset)]
    used = {symbol for index in (*indices, *others) for symbol in symbols(index)}
    return tuple(sorted(used, key=lambda symbol: symbol.rank))


@dataclass(frozen=True)
class Decoding:
    """An element of a right-hand side as a `value` of the `code` that is stored for it.

    Its other loads use only the `axes`: the batch, the tap and the column.
    """

    value: Expr
    code: Expr
    axes: tuple[Var, Var, Var]

    @property
    def parameters(self) -> list[Buffer]:
        return [buffer for buffer, _ in expr.loads([self.value]) if buffer is not self.code.buffer]


@dataclass(frozen=True, eq=False)
class Contraction:
    """`result[b, *rows, n]` is the sum over `taps` and `k` of `lhs[b, *rows, *taps, k] * rhs[b, n, *taps, k]`.

    A matrix product has no taps. A convolution's `lhs` is a view of its input in which windows overlap.
    The operands hold words of `format`. If `packed` is given, it holds the values of `rhs` in the target's own order.
    Only then may there be a `decoding`. If `rhs_memory` is given, `rhs` views that input's bytes as words.
    """

    result: Strided
    lhs: Strided
    rhs: Strided
    origins: tuple[Origin, ...]
    format: NumberFormat
    packed: Buffer | None = None
    decoding: Decoding | None = None
    rhs_memory: Buffer | None = None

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
        """Of each sum."""
        return product(self.tap_sizes) * self.depth

    @property
    def rhs_bytes(self) -> Index:
        moving = [size for size, stride in zip(self.rhs.sizes, self.rhs.strides, strict=True) if stride != 0]
        return product(moving) * self.rhs.dtype.itemsize

    @property
    def shapes(self) -> Shapes:
        summed = *self.tap_sizes, self.depth
        return [
            (self.result, self.result.sizes),
            (self.lhs, (self.batch, *self.row_sizes, *summed)),
            (self.rhs, (self.batch, self.columns, *summed)),
        ]

    @property
    def reads(self) -> list[Buffer | Opaque]:
        parameters = self.decoding.parameters if self.decoding else []
        return list(dict.fromkeys([self.lhs.buffer, self.rhs_buffer, *parameters]))

    @property
    def rhs_buffer(self) -> Buffer:
        """The one that a kernel is given."""
        return self.packed or self.rhs_memory or self.rhs.buffer

    @property
    def writes(self) -> list[Buffer | Opaque]:
        return [self.result.buffer]

    def with_views(self, change: ViewChange) -> Contraction:
        return replace(self, lhs=change(self.lhs), rhs=change(self.rhs))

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
        return _symbols([self.contraction.lhs, self.contraction.rhs], self.epilogue.indices)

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
        is_plain = store.combine is None and source.dtype.itemsize == output.dtype.itemsize
        return is_plain and self.reads_in_step(source, store.index)


@dataclass(frozen=True, eq=False)
class MergedKernel:
    """Contractions of one left-hand side that each thread runs back to back, in one launch."""

    parts: tuple[ContractionKernel, ...]

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(output for part in self.parts for output in part.outputs)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(each for part in self.parts for each in part.inputs if each not in self.outputs))

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return _symbols([], [symbol for part in self.parts for symbol in part.symbols])

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for part in self.parts for origin in part.origins))

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        return False


class OnViews:
    """A step that is a kernel as it stands. Its operands are the fields that `READ` and `WRITTEN` name."""

    READ: ClassVar[tuple[str, ...]]
    WRITTEN: ClassVar[tuple[str, ...]]

    @property
    def views(self) -> dict[str, Strided]:
        return {name: getattr(self, name) for name in self.WRITTEN + self.READ if getattr(self, name) is not None}

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return _buffers(getattr(self, name) for name in self.READ)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return _buffers(getattr(self, name) for name in self.WRITTEN)

    @property
    def reads(self) -> list[Buffer | Opaque]:
        return list(self.inputs)

    @property
    def writes(self) -> list[Buffer | Opaque]:
        return list(self.outputs)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return _symbols(self.views.values())

    @property
    def shapes(self) -> Shapes:
        """Of attention and its gradients alike."""
        views = self.views
        *heads, queries, depth = views["query"].sizes
        keys, width = views["key"].sizes[-2], views["value"].sizes[-1]
        matrices = {
            **dict.fromkeys(("query", "grad_query"), (queries, depth)),
            **dict.fromkeys(("key", "grad_key"), (keys, depth)),
            **dict.fromkeys(("value", "grad_value"), (keys, width)),
            **dict.fromkeys(("result", "grad"), (queries, width)),
            **dict.fromkeys(("bias", "hidden"), (queries, keys)),
            **dict.fromkeys(("log_sum_exp", "mean_grad"), (queries, 1)),
        }
        parts = {name: view.sizes[:1] if name == "grad_query" else () for name, view in views.items()}
        return [(view, (*parts[name], *heads, *matrices[name])) for name, view in views.items()]

    def with_views(self, change: ViewChange) -> Self:
        changed = {name: change(view) for name, view in self.views.items() if name in self.READ}
        return replace(self, **changed)  # type: ignore[type-var]

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Attention(OnViews):
    """`softmax(scores) @ value`, where `scores = query @ key.T * scale + bias`, or `fill` wherever `hidden` is not 0.

    Every view has the same leading dimensions, and is adjacent or broadcast along its last.
    """

    READ = ("query", "key", "value", "bias", "hidden")
    WRITTEN = ("result", "log_sum_exp")

    result: Strided
    query: Strided
    key: Strided
    value: Strided
    scale: float
    origins: tuple[Origin, ...]
    bias: Strided | None = None
    hidden: Strided | None = None
    fill: float = 0.0
    is_causal: bool = False
    zeroes_masked_rows: bool = False  # as scaled_dot_product_attention; softmax gives NaN
    log_sum_exp: Strided | None = None
    is_partial: bool = False  # to be merged with other keys', so a masked row's log-sum-exp is -inf and not ATen's 0

    @property
    def work(self) -> Index:
        return self.key.numel * (self.query.sizes[-2] + 4)


@dataclass(frozen=True, eq=False)
class AttentionBackward(OnViews):
    """The gradients of attention, with `weights = exp(query @ key.T * scale + bias - log_sum_exp)`:

        grad_value = weights.T @ grad
        grad_scores = weights * (grad @ value.T - mean_grad) * scale
        grad_key = grad_scores.T @ query
        grad_query = grad_scores @ key

    Views are as those of `Attention`; `log_sum_exp` and `mean_grad` have one column. `grad_query` has one more
    dimension, in front, of parts that add up to it. A part is the share of some of the keys, so that a few heads
    still give enough independent tasks. No written view is broadcast.
    """

    READ = ("grad", "query", "key", "value", "log_sum_exp", "mean_grad", "bias")
    WRITTEN = ("grad_query", "grad_key", "grad_value")

    grad_query: Strided
    grad_key: Strided
    grad_value: Strided
    grad: Strided
    query: Strided
    key: Strided
    value: Strided
    log_sum_exp: Strided
    mean_grad: Strided  # each row's sum of `grad * result`, which is the weighted mean of `grad @ value.T`
    scale: float
    origins: tuple[Origin, ...]
    bias: Strided | None = None
    is_causal: bool = False

    @property
    def work(self) -> Index:
        return self.key.numel * (self.query.sizes[-2] + 4) * 2
