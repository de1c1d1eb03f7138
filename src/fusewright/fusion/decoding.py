"""Keeps a frozen weight as bytes where the graph decodes it from them, as `(codes - zero_point) * scale` does.

The product then decodes each line of a micro-panel as it reads it, by the graph's own expression. That may be any
function of one byte and of *parameters* that change only with the column and with the group of k.
"""

from dataclasses import replace

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, coefficient
from fusewright.ir.axes import find_split, from_position, indices_in
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import BYTE_TYPES, Expr
from fusewright.ir.ops import Op
from fusewright.ir.program import Definition, is_pointwise
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import Decoded

# No tile is wider, so a kernel may read parameters a whole tile at a time.
_WIDEST_TILE = 64
_SHORTEST_GROUP = 8


class _NotCodes(Exception):
    """Some part of the expression changes with k, and is not the one byte."""


def decoded_in_kernel(product: Contraction, weight: Definition) -> tuple[Contraction, list[Definition]] | None:
    """Has a product decode its right operand, which `weight` defines from frozen tensors. None if it cannot.

    The new definitions, of the codes and the parameters, take the place of `weight`.
    """
    if not is_pointwise(weight) or product.format.k_step != 1 or expr.can_fault([weight.value]):
        return None
    axes = [Var(size) for size in product.rhs.sizes]
    value = Rewriter(from_position(weight.axes, product.rhs.address(axes))).expr(weight.value)
    group = Var(1)
    summed = axes[2:]
    wide_loads = [node for node in expr.walk([value]) if node.buffer is not None and node.dtype.is_floating_point]
    if (split := find_split(axes[-1:], indices_in(wide_loads))) is not None:
        _, group, k = split
        if product.tap_sizes or not isinstance(k.extent, int) or k.extent < _SHORTEST_GROUP:
            return None
        value = Rewriter({axes[-1]: group * k.extent + k}).expr(value)
        summed = [k]
        product = replace(product, lhs=_in_groups(product.lhs, k.extent))
        axes = [*axes[:2], group, k]
    parts = _Parts(weight, (axes[0], group, axes[1]), frozenset(summed))
    try:
        decoder = parts.decoder(value)
    except _NotCodes:
        return None
    if parts.byte is None:
        return None
    codes = parts.codes(parts.byte, axes)
    return replace(product, rhs=codes, rhs_format=Decoded(decoder, parts.code, parts.axes)), parts.definitions


def _in_groups(lhs: Strided, length: int) -> Strided:
    sizes = *lhs.sizes[:-1], arith.floor_div(lhs.sizes[-1], length), length
    return Strided(lhs.buffer, sizes, (*lhs.strides[:-1], lhs.strides[-1] * length, lhs.strides[-1]), lhs.offset)


class _Parts:
    """Takes an expression apart into its byte and its parameters, and defines a buffer for each."""

    code: Expr

    def __init__(self, weight: Definition, axes: tuple[Var, Var, Var], summed: frozenset[Var]) -> None:
        self._weight = weight
        self.axes = axes
        self._summed = summed
        self._rewritten: dict[Expr, Expr] = {}
        self.byte: Expr | None = None
        self.definitions: list[Definition] = []

    def decoder(self, node: Expr) -> Expr:
        if node not in self._rewritten:
            self._rewritten[node] = self._rewrite(node)
        return self._rewritten[node]

    def _rewrite(self, node: Expr) -> Expr:
        if node.op is Op.CONST:
            return node
        if self._summed.isdisjoint(node.variables):
            return self._parameter(node)
        if node.dtype in BYTE_TYPES and self.byte is None:
            self.byte = node
            self.code = expr.load(Buffer("code", node.dtype, (1,), (1,)), 0)
            return self.code
        if not node.args or node.dtype in BYTE_TYPES:
            raise _NotCodes
        args = list(map(self.decoder, node.args))
        if node.op is Op.CAST:
            return args[0].to(node.dtype)
        return expr.where(*args) if node.op is Op.WHERE else expr.apply(node.op, *args)

    def _parameter(self, node: Expr) -> Expr:
        batch, group, column = self.axes
        padded = Var(arith.round_up(column.extent, _WIDEST_TILE))
        value = Rewriter({column: arith.clamp(padded, column.extent)}).expr(node)
        stored = self._define([batch, group, padded], value)
        return expr.load(stored.buffer, stored.address(self.axes))

    def codes(self, byte: Expr, axes: list[Var]) -> Strided:
        """The bytes as a view: of the graph's own tensor if it can be, which then need not be kept once packed."""
        strides = [0 if axis.extent == 1 else coefficient(byte.index, axis) for axis in axes]
        steps: list[Index] = [each for each in strides if isinstance(each, int) and each >= 0]
        if byte.buffer is not None and len(steps) == len(axes):
            offset = byte.index - arith.dot(axes, steps)
            if isinstance(offset, int):
                return Strided(byte.buffer, tuple(arith.extents(axes)), tuple(steps), offset)
        return self._define(axes, byte)

    def _define(self, axes: list[Var], value: Expr) -> Strided:
        sizes = tuple(arith.extents(axes))
        name = f"{self._weight.buffer.name}.part{len(self.definitions)}"
        buffer = Buffer(name, value.dtype, sizes, arith.row_major_strides(sizes))
        value = Rewriter({axis: 0 for axis in axes if axis.extent == 1}).expr(value)
        loops = tuple(axis for axis in axes if axis.extent != 1)
        self.definitions.append(Definition(buffer, loops, arith.position(loops), value, self._weight.origins))
        return buffer.whole
