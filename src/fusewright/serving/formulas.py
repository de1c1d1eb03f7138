"""Sizes and conditions written as Python expressions over symbols. They come from files, so `eval` never sees them."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from fusewright import torch_private

_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.Not: operator.not_}
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Eq: operator.eq, ast.NotEq: operator.ne},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (min, max, abs, round, int, float)},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log2", "pow")},
    **{"torch.sym_min": min, "torch.sym_max": max, "torch.sym_float": float, torch_private.SQRT_NAME: math.sqrt},
}
Formula = Callable[[Mapping[str, Any]], Any]


def evaluate(text: int | str, symbols: Mapping[str, Any]) -> Any:
    return text if isinstance(text, int) else parse(text)(symbols)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Formula:
    """Raises ValueError or SyntaxError for anything but arithmetic."""
    return _formula(ast.parse(text, mode="eval").body)


def names_in(text: int | str) -> set[str]:
    nodes = ast.walk(ast.parse(str(text), mode="eval"))
    return {node.id for node in nodes if isinstance(node, ast.Name)} - {name.partition(".")[0] for name in _FUNCTIONS}


def _applied(function: Callable[..., Any], *operands: ast.expr) -> Formula:
    parts = list(map(_formula, operands))
    return lambda symbols: function(*[part(symbols) for part in parts])


def _formula(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(int() | float() as number):
            return lambda _: number
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.UnaryOp(op, operand) if type(op) in _UNARY:
            return _applied(_UNARY[type(op)], operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _BINARY:
            return _applied(_BINARY[type(op)], left, right)
        case ast.BoolOp(op, operands):
            combine, parts = all if isinstance(op, ast.And) else any, list(map(_formula, operands))
            return lambda symbols: combine(part(symbols) for part in parts)
        case ast.IfExp(test, body, otherwise):
            return _applied(lambda holds, first, second: first if holds else second, test, body, otherwise)
        case ast.Call(function, operands, []) if ast.unparse(function) in _FUNCTIONS:
            return _applied(_FUNCTIONS[ast.unparse(function)], *operands)
    raise ValueError(f"{ast.unparse(node)} is not arithmetic on sizes")
