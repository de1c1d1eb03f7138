"""Lowers what a graph computes on plain numbers, for a built library. Elsewhere Python does it between kernels."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.ir.algebra.index import Index, Symbol, Symbolic
from fusewright.ir.buffer import Strided
from fusewright.ir.control import load_integer
from fusewright.ir.expr import Expr, apply
from fusewright.ir.ops import Op
from fusewright.ir.program import map_leaves
from fusewright.ir.safety.checks import SizeCheck, escaped
from fusewright.lowering.control import Block, scalar_buffer
from fusewright.lowering.nodes import example_of, origin_of
from fusewright.lowering.sizes import Sizes
from fusewright.lowering.table import Lowering, aten, read


@dataclass(frozen=True)
class Real:
    """A Python float. Only one that `is_exact`, to the last bit, may become a size."""

    value: Expr
    is_exact: bool = True


def _divide(dividend: Expr, divisor: Expr) -> Expr:
    """Divides as Python does, which refuses a divisor of zero."""
    return dividend / divisor * apply(Op.NONZERO_DIVISOR, divisor.ne(0).to(torch.int64)).to(torch.float64)


_EXACT: dict[Any, Callable[..., Expr]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.neg)},
    operator.truediv: _divide,
    torch.sym_float: lambda x: x,
    torch.sym_max: lambda a, b: apply(Op.MAXIMUM, a, b),
    torch.sym_min: lambda a, b: apply(Op.MINIMUM, a, b),
}
_ROUNDINGS = {math.floor: Op.FLOOR, math.ceil: Op.CEIL, math.trunc: Op.TRUNC, torch.sym_int: Op.TRUNC, round: Op.ROUND}
# For floats, these treat a float64 tensor of rank 0 as they do a Python float.
_TAKE_FLOATS = {getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")}


class Numbers:
    """Lowers the arithmetic on plain numbers in one graph or body, into `block`."""

    def __init__(self, sizes: Sizes, block: Block) -> None:
        self._sizes = sizes
        self._block = block

    def lower(self, node: fx.Node, args: Any) -> object:
        """Lowers an assertion or arithmetic on floats. Gives NotImplemented for any other node."""
        example = example_of(node)
        if node.target is aten._assert_async.msg and isinstance(args[0], Strided) and args[0].numel == 1:
            holds = Symbol(f"{node.name}.holds", 0, 1)
            self._load(holds, node, read(args[0], [0] * args[0].rank, torch.bool))
            message = escaped(args[1])
            self._block.checks.append(SizeCheck(holds - 1, message, (), origin_of(node)))
            return None
        if node.target is aten.scalar_tensor.default and isinstance(args[0], Real) and example.is_floating_point():
            return self._stored(node, args[0].value.to(example.dtype))
        if not args or not all(isinstance(each, Real | Symbolic | int | float) for each in args):
            return NotImplemented
        values = [each.value if isinstance(each, Real) else read(each, [], torch.float64) for each in args]
        is_exact = all(each.is_exact for each in args if isinstance(each, Real))
        if isinstance(example, torch.SymInt) and node.target in _ROUNDINGS and is_exact and len(args) == 1:
            symbol = self._sizes.learn(example, is_extent=False)
            return self._load(symbol, node, apply(_ROUNDINGS[node.target], *values))
        if not isinstance(example, torch.SymFloat):
            return NotImplemented
        if node.target in _EXACT:
            return Real(_EXACT[node.target](*values), is_exact)
        is_power = node.target in (operator.pow, math.pow)
        if node.target in (math.sqrt, torch.sym_sqrt) or (is_power and args[1] == 0.5):
            return Real(apply(Op.SQRT, values[0]), is_exact)
        return Real(apply(Op.POW, *values), is_exact=False) if is_power else NotImplemented

    def as_operands(self, node: fx.Node, args: Any) -> Any:
        """The arguments of an op on tensors, with each float in a tensor if the op can take it so."""
        if node.target not in _TAKE_FLOATS or not example_of(node).is_floating_point():
            return args
        return self.in_tensors(node, args)

    def in_tensors(self, node: fx.Node, values: Any) -> Any:
        return map_leaves(lambda each: self._stored(node, each.value) if isinstance(each, Real) else each, values)

    def _stored(self, node: fx.Node, value: Expr) -> Strided:
        op = Lowering(f"{node.name}.number", origin_of(node), [scalar_buffer(node.name)])
        stored = op.define(op.temporary(value.dtype, ()), lambda _: value)
        self._block.steps += op.steps
        return stored

    def _load(self, symbol: Symbol, node: fx.Node, value: Expr) -> Index:
        source = self._stored(node, value.to(torch.int64))
        self._block.steps.append(load_integer(symbol, source, origin_of(node)))
        return symbol
