"""Puts the operands of attention in the form that its kernels read."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Var, hint
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.safety.checks import SizeCheck
from fusewright.lowering.table import Body, Lowering, math_type, read, require, require_elements

_OFFSET_TYPES = (torch.int32, torch.int64)


def adjacent_floats(op: Lowering, x: Strided, convert: Callable[[Expr], Expr] | None = None) -> Strided:
    """`x` as float32 that is adjacent along the last dimension. What is broadcast elsewhere stays so."""
    if convert is None and x.dtype == torch.float32 and (x.strides[-1] == 1 or x.sizes[-1] == 1):
        return x
    return _computed_from(op, [x], lambda at: convert(read(x, at)) if convert else read(x, at))


def adjacent_sum(op: Lowering, terms: list[Strided]) -> Strided:
    """The same for the sum of some views of one shape."""
    if len(terms) == 1:
        return adjacent_floats(op, terms[0])
    return _computed_from(
        op, terms, lambda at: functools.reduce(Expr.__add__, (read(each, at, torch.float32) for each in terms))
    )


def _computed_from(op: Lowering, sources: list[Strided], body: Body) -> Strided:
    *leading, last = whole = sources[0].sizes
    sizes = [1 if all(each.strides[dim] == 0 for each in sources) else size for dim, size in enumerate(leading)]
    return broadcast(op.define(op.temporary(torch.float32, [*sizes, last]), body), whole)


def broadcast(x: Strided, sizes: tuple[Index, ...]) -> Strided:
    own = [0 if size == 1 else stride for size, stride in zip(x.sizes, x.strides, strict=True)]
    return Strided(x.buffer, sizes, (*[0] * (len(sizes) - x.rank), *own), x.offset)


def split(x: Strided, dim: int, sizes: tuple[Index, ...]) -> Strided:
    strides = [x.strides[dim] * stride for stride in arith.row_major_strides(sizes)]
    return Strided(
        x.buffer,
        (*x.sizes[:dim], *sizes, *x.sizes[dim + 1 :]),
        (*x.strides[:dim], *strides, *x.strides[dim + 1 :]),
        x.offset,
    )


def float_result(op: Lowering, result: Buffer) -> Strided:
    """Where the kernel writes: the result itself if that is float32 and adjacent along its last dimension."""
    direct = result.dtype == torch.float32 and result.strides[-1] == 1
    return (result if direct else op.temporary(torch.float32, result.sizes)).whole


def copy_result(op: Lowering, written: Strided) -> None:
    if written.buffer is not op.result:
        op.define(op.result, functools.partial(read, written))


class Heads:
    """Puts the operands of a flash attention op in the form `[batch, shared head, head of its group, row, column]`."""

    _NEVER_EMPTY: tuple[int, ...] = (0, 1, 2, 3)  # the dimensions in which the kernels expect elements

    def __init__(
        self,
        op: Lowering,
        query: Strided,
        key: Strided,
        value: Strided,
        dropout: float,
        checks: list[SizeCheck] | None = None,
    ) -> None:
        """With a list to add `checks` to, it also takes heads whose groups only a call can show to be whole."""
        require(math_type(query.dtype) == torch.float32, "attention is generated for float32 and half types")
        require(query.dtype == key.dtype == value.dtype and dropout == 0, "mixed dtypes or dropout")
        query, key, value = map(self.batched, (query, key, value))
        require_elements(*(each.sizes[dim] for each in (query, key, value) for dim in self._NEVER_EMPTY))
        (batch, heads, queries, self._depth), shared = query.sizes, key.sizes[1]
        if (group := arith.exact_quotient(heads, shared)) is None and checks is not None:
            group, message = arith.floor_div(heads, shared), "{} heads cannot share {} of keys and values"
            checks.append(SizeCheck(-arith.mod(heads, shared), message, (heads, shared), op.origin))
        require(group is not None and key.sizes[:2] == value.sizes[:2] and key.sizes[0] == batch, "irregular heads")
        require(key.sizes[3] == self._depth, "queries and keys differ in depth")
        assert group is not None
        self._op = op
        self._rows = queries, key.sizes[2]
        self.sizes = batch, shared, group

    @property
    def longest(self) -> tuple[Index, Index]:
        """The most queries and the most keys that one sequence has."""
        return self._rows

    @property
    def packing(self) -> dict[str, Any]:
        """The fields by which a pass finds its sequences."""
        return {}

    def batched(self, x: Strided) -> Strided:
        """An operand or a result as `[..., batch, head, row, column]`."""
        return x

    def scale(self, given: float | None) -> float:
        if given is not None:
            return given
        require(isinstance(self._depth, int), "the scale depends on a symbolic size")
        return 1 / math.sqrt(hint(self._depth))

    def grouped(self, x: Strided) -> Strided:
        return split(self.batched(adjacent_floats(self._op, x)), 1, self.sizes[1:])

    def repeated(self, x: Strided, *, keeps_dtype: bool = False) -> Strided:
        """The kernel for a single query widens keys and values as it reads them."""
        if not (keeps_dtype and x.strides[-1] == 1):
            x = adjacent_floats(self._op, x)
        x = self.batched(x)
        return broadcast(split(x, 1, (self.sizes[1], 1)), (*self.sizes, *x.sizes[2:]))

    def score_axes(self) -> tuple[tuple[Var, ...], list[Index]]:
        """The axes for `ScoreFormulas`, and in terms of them the batch, the head, the query and the key."""
        batch, shared, member, query, key = axes = tuple(map(Var, (*self.sizes, *self._rows)))
        return axes, [batch, shared * member.extent + member, query, key]

    def per_query(self, x: Strided) -> Strided:
        return self.grouped(split(x, x.rank - 1, (x.sizes[-1], 1)))

    def bias(self, mask: Strided | None) -> Strided | None:
        require(mask is None or mask.dtype.is_floating_point, "the mask is not additive")
        return mask and self.per_score(mask)

    def per_score(self, mask: Strided) -> Strided:
        batch, shared, group = self.sizes
        scores = batch, shared * group, *self.longest
        return split(adjacent_floats(self._op, broadcast(mask, scores)), 1, (shared, group))


class PackedHeads(Heads):
    """The same for operands of the form `[row, head, column]`, whose rows belong to sequences by their offsets."""

    _NEVER_EMPTY = (1, 3)

    def __init__(
        self,
        op: Lowering,
        query: Strided,
        key: Strided,
        value: Strided,
        offsets: tuple[Strided, Strided],
        most_rows: tuple[Index, Index],
    ) -> None:
        require(all(each.rank == 3 for each in (query, key, value)), "an operand is not rows of heads")
        require(all(each.rank == 1 and each.dtype in _OFFSET_TYPES for each in offsets), "the offsets are not integers")
        require_elements(*offsets[0].sizes)
        self._offsets = [
            each if each.dtype == torch.int64 else op.compute(torch.int64, each, functools.partial(read, each))
            for each in offsets
        ]
        self._most_rows = arith.maximum(most_rows[0], 0), arith.maximum(most_rows[1], 0)
        super().__init__(op, query, key, value, 0)

    @property
    def longest(self) -> tuple[Index, Index]:
        return self._most_rows

    @property
    def packing(self) -> dict[str, Any]:
        return {"query_offsets": self._offsets[0], "key_offsets": self._offsets[1], "most_rows": self._most_rows}

    def batched(self, x: Strided) -> Strided:
        *leading, rows, heads, columns = range(x.rank)
        x = x.permute([*leading, heads, rows, columns])
        sizes = (*x.sizes[:-3], self._offsets[0].sizes[0] - 1, *x.sizes[-3:])
        return Strided(x.buffer, sizes, (*x.strides[:-3], 0, *x.strides[-3:]), x.offset)

    def per_score(self, mask: Strided) -> Strided:
        require(mask.rank == 4, "a mask does not have four dimensions")
        batch, shared, group = self.sizes
        pairs = zip(mask.sizes, (batch, shared * group, *self.longest), strict=True)
        require(all(size == 1 or less_equal(used, size) for size, used in pairs), "a mask may be too small")
        return super().per_score(mask)
