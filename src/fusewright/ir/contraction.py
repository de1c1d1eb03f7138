"""Steps that targets generate by hand-written schedules: products of matrices, and attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from fusewright.ir import arith, expr
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.index import Index, Symbol, Var, product, symbols
from fusewright.ir.kernel import Stage
from fusewright.ir.origin import Origin

ViewChange = Callable[[Strided], Strided]
# Multiply-adds that run in the time of one unit of a pointwise kernel's work.
_PRODUCTS_PER_UNIT = 2


def _buffers(views: Iterable[Strided | None]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(view.buffer for view in views if view is not None))


def _symbols(views: Iterable[Strided | None], others: Iterable[Index] = ()) -> tuple[Symbol, ...]:
    indices = [index for view in views if view is not None for index in (*view.sizes, *view.strides, view.offset)]
    used = {symbol for index in (*indices, *others) for symbol in symbols(index)}
    return tuple(sorted(used, key=lambda symbol: symbol.rank))


@dataclass(frozen=True, eq=False)
class Contraction:
    """`result[b, *rows, n]` is the sum over `taps` and `k` of `lhs[b, *rows, *taps, k] * rhs[b, n, *taps, k]`.

    A matrix product has no taps. A convolution's `lhs` is a view of its input in which windows overlap.
    If `packed` is given, it holds the values of `rhs` in the target's own order.
    """

    result: Strided
    lhs: Strided
    rhs: Strided
    origins: tuple[Origin, ...]
    packed: Buffer | None = None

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
    def reads(self) -> list[Buffer | Opaque]:
        return list(dict.fromkeys([self.lhs.buffer, self.packed or self.rhs.buffer]))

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
        return self.contraction.rhs.numel * (arith.floor_div(self.contraction.rows, _PRODUCTS_PER_UNIT) + 4)

    def reads_in_step(self, source: Buffer, index: Index) -> bool:
        """Whether the kernel reads `source` only in its epilogue, and only at `index`."""
        loads = expr.loads(self.epilogue.values)
        return source not in self.contraction.reads and all(at == index for each, at in loads if each is source)

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        (store,) = (each for each in self.epilogue.statements if each.buffer is output)
        return source.dtype.itemsize == output.dtype.itemsize and self.reads_in_step(source, store.index)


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


@dataclass(frozen=True, eq=False)
class Attention:
    """`softmax(scores) @ value`, where `scores = query @ key.T * scale + bias`, or `fill` wherever `hidden` is not 0.

    Every view has the same leading dimensions, and is adjacent or broadcast along its last.
    """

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

    @property
    def views(self) -> dict[str, Strided]:
        names = ("result", "log_sum_exp", "query", "key", "value", "bias", "hidden")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return _buffers([self.query, self.key, self.value, self.bias, self.hidden])

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return _buffers([self.result, self.log_sum_exp])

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
    def work(self) -> Index:
        return self.key.numel * (self.query.sizes[-2] + 4)

    def with_views(self, change: ViewChange) -> Attention:
        bias, hidden = (view and change(view) for view in (self.bias, self.hidden))
        query, key, value = map(change, (self.query, self.key, self.value))
        return replace(self, query=query, key=key, value=value, bias=bias, hidden=hidden)

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        return False
