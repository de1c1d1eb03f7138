"""Shortens an epilogue by multiplying out its scales, norms and biases, which do not change from pixel to pixel.

    relu((sum * scale - mean) * weight + bias) * |factor|      becomes      relu(fma(sum, a, b))

`a` and `b` are computed once for many pixels. That rounds floats in another order, which 8 bits do not show.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fusewright.ir import expr
from fusewright.ir.expr import Expr, apply
from fusewright.ir.ops import Op

_ONE = expr.const(1, torch.float32)
_EXTREMES = (Op.MAXIMUM, Op.MINIMUM)


class _Sum(NamedTuple):
    """Values that vary, each with its coefficient, and a constant."""

    terms: dict[Expr, Expr]
    constant: Expr | None = None

    def times(self, factor: Expr) -> "_Sum":
        terms = {term: factor if each is _ONE else each * factor for term, each in self.terms.items()}
        return _Sum(terms, None if self.constant is None else self.constant * factor)

    def plus(self, other: "_Sum") -> "_Sum":
        shared = {term: each + other.terms[term] for term, each in self.terms.items() if term in other.terms}
        constants = [each for each in (self.constant, other.constant) if each is not None]
        return _Sum(self.terms | other.terms | shared, sum(constants[1:], constants[0]) if constants else None)


def _is_positive(factor: Expr) -> bool:
    if factor.op in (Op.MUL, Op.DIV):
        return all(map(_is_positive, factor.args))
    return factor.op is Op.ABS or (factor.op is Op.CONST and factor.number > 0)


class AffineFolder:
    """Rewrites expressions, of which `varies` says whether they differ from pixel to pixel."""

    def __init__(self, varies: Callable[[Expr], bool]) -> None:
        self._varies = varies
        self._sums: dict[Expr, _Sum] = {}
        self._folded: dict[Expr, Expr] = {}

    def folded(self, node: Expr) -> Expr:
        if node not in self._folded:
            self._folded[node] = self._written_out(self._as_sum(node))
        return self._folded[node]

    def _as_sum(self, node: Expr) -> _Sum:
        if node not in self._sums:
            self._sums[node] = self._expanded(node)
        return self._sums[node]

    def _expanded(self, node: Expr) -> _Sum:
        if not self._varies(node):
            return _Sum({}, node)
        args = node.args
        match node.op if node.dtype == torch.float32 else None:
            case Op.ADD:
                return self._as_sum(args[0]).plus(self._as_sum(args[1]))
            case Op.SUB:
                return self._as_sum(args[0]).plus(self._as_sum(args[1]).times(-_ONE))
            case Op.FMA:
                return self._as_sum(args[0] * args[1] + args[2])
            case Op.DIV if not self._varies(args[1]):
                return self._as_sum(args[0]).times(1 / args[1])
            case Op.MUL if not all(map(self._varies, args)):
                fixed, varying = sorted(args, key=self._varies)
                return self._as_sum(varying).times(fixed)
        return _Sum({node: _ONE})

    def _written_out(self, whole: _Sum) -> Expr:
        total = whole.constant
        for term, coefficient in whole.terms.items():
            if total is None:
                total = self._scaled(term, coefficient)
            elif coefficient is _ONE:
                total = self._scaled(term, _ONE) + total
            else:
                total = apply(Op.FMA, self._scaled(term, _ONE), coefficient, total)
        assert total is not None
        return total

    def _scaled(self, term: Expr, factor: Expr) -> Expr:
        """A term times a factor, which goes inside it if it is free there."""
        if factor is _ONE:
            return term.with_args(*map(self.folded, term.args)) if term.args else term
        if term.op in _EXTREMES and _is_positive(factor) and not all(map(self._varies, term.args)):
            bound, value = (self._times(each, factor) for each in sorted(term.args, key=self._varies))
            if bound.op is Op.CONST or sorted(term.args, key=self._varies)[0].op is not Op.CONST:
                return term.with_args(value, bound)
            # A constant times the factor is NaN only if the value is too, which saves a test.
            return expr.where(bound > value if term.op is Op.MAXIMUM else bound < value, bound, value)
        if term.op is Op.MUL:
            return self.folded(term.args[0]) * self._times(term.args[1], factor)
        return self._scaled(term, _ONE) * factor

    def _times(self, node: Expr, factor: Expr) -> Expr:
        # A bound of 0 stays a constant, against which a maximum needs no test for NaN.
        is_zero = node.op is Op.CONST and node.number == 0
        return node if is_zero else self._written_out(self._as_sum(node).times(factor))
