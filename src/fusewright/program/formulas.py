"""Sizes and conditions written as Python expressions over symbols. They come from files, so `eval` never sees them."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.program import limits
from fusewright.support import torch_private
from fusewright.support.errors import ArgumentError

Formula = Callable[[Mapping[str, Any]], Any]
# For each function that can make a huge integer out of two small ones, about how many bits it would have.
_RESULT_BITS: dict[Any, Callable[[int, int], int]] = {
    operator.mul: lambda left, right: left.bit_length() + right.bit_length() - 1,
    operator.pow: lambda base, exponent: max(base.bit_length() - 1, 0) * exponent,
    operator.lshift: lambda number, places: number.bit_length() + places,
    round: lambda _, digits: -4 * digits,  # it divides by a power of ten
}
_UNDEFINED = (ArithmeticError, ValueError, TypeError)
# A cache that cannot hold all of a program's formulas misses every time.
_CACHED = 2 * limits.CONDITIONS


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Raises LimitError rather than compute a huge integer."""
    bits = _RESULT_BITS.get(function)
    if bits and len(operands) == 2 and isinstance(operands[0], int) and isinstance(operands[1], int):
        limits.require(bits(*operands), limits.INTEGER_BITS, "the number of bits in an integer")
    return function(*operands)


def degree(function: Any, degrees: Sequence[int], last_operand: object) -> int:
    """Of a function's result as a polynomial in sizes, from those of its operands. A quotient counts as a new size."""
    if function is operator.mul:
        return sum(degrees)
    if function is operator.pow and isinstance(last_operand, int) and not degrees[-1]:
        return degrees[0] * abs(last_operand)
    highest = max(degrees, default=0)
    return min(highest, 1) if function in (operator.floordiv, operator.truediv, operator.mod) else highest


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


def evaluate(text: int | str, symbols: Mapping[str, Any]) -> Any:
    """A condition that has no value, as when it divides by zero, does not hold. A size that has none is an error."""
    if isinstance(text, int):
        return text
    formula = parse(text)
    try:
        return formula(symbols)
    except _UNDEFINED as error:
        raise ArgumentError(f"{text} has no value for these sizes: {error}") from error


@functools.lru_cache(maxsize=_CACHED)
def parse(text: str) -> Formula:
    """Raises ValueError or SyntaxError for anything but arithmetic."""
    match node := _syntax(text):
        case ast.BoolOp(ast.Or(), alternatives):
            return functools.partial(_any_holds, list(map(_formula, alternatives)))
        case ast.BoolOp() | ast.Compare() | ast.UnaryOp(ast.Not()):
            return functools.partial(_any_holds, [_formula(node)])
    return _formula(node)


def _any_holds(alternatives: Sequence[Formula], symbols: Mapping[str, Any]) -> bool:
    for alternative in alternatives:
        try:
            if alternative(symbols):
                return True
        except limits.LimitError:
            raise
        except _UNDEFINED:
            continue
    return False


@functools.lru_cache(maxsize=_CACHED)
def names_in(text: int | str) -> frozenset[str]:
    found = {node.id for node in ast.walk(_syntax(str(text))) if isinstance(node, ast.Name)}
    return frozenset(found - {name.partition(".")[0] for name in _FUNCTIONS})


def renamed(text: int | str, names: Mapping[str, str]) -> str:
    """For people to read, since a new name may be one that formulas reserve."""
    # PyTorch prints the derived size `2*n - 1` as `(-1) + 2*n`.
    if derived := re.fullmatch(r"\(?(-?)(\d+)\)? \+ ([\w*]+)", str(text)):
        text = f"{derived[3]} {derived[1] or '+'} {derived[2]}"
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(text))


def check_limits(text: str, *, is_size: bool) -> None:
    """Sizes are traced symbolically, but conditions are only ever evaluated on numbers."""

    def checked_degree(node: ast.AST, depth: int) -> int:
        limits.require(depth, limits.FORMULA_DEPTH, "the depth of a formula")
        if isinstance(node, ast.Name):
            return 1
        parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        degrees = [checked_degree(each, depth + 1) for each in parts]
        if not (is_size and isinstance(node, ast.BinOp) and any(degrees)):
            return max(degrees, default=0)
        found = degree(_BINARY.get(type(node.op)), degrees, None if degrees[1] else _formula(node.right)({}))
        limits.require(found, limits.DEGREE, "the degree of a size")
        return found

    limits.require(len(text), limits.FORMULA_LENGTH, "the length of a formula")
    checked_degree(_syntax(text), 1)


def _syntax(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except (MemoryError, RecursionError):  # the parser raises either when its stack is full
        raise limits.LimitError("a formula is nested too deeply") from None


def _applied(function: Callable[..., Any], *operands: ast.expr) -> Formula:
    parts = list(map(_formula, operands))
    checked = functools.partial(apply, function) if function in _RESULT_BITS else function
    return lambda symbols: checked(*[part(symbols) for part in parts])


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
