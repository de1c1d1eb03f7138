"""Translates the formulas of a signature from Python to C. `c/formulas.h` has the functions that they call."""

import ast
from collections.abc import Mapping
from typing import NamedTuple

from fusewright.support import torch_private
from fusewright.support.errors import BuildError

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.BitAnd: "&", ast.BitOr: "|"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_ON_INTEGERS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
}
_TO_INTEGER = {"math.floor": "floor", "math.ceil": "ceil", "math.trunc": "trunc", "int": "trunc", "round": "nearbyint"}
_TO_FLOAT = {"math.sqrt": "sqrt", torch_private.SQRT_NAME: "sqrt", "math.log2": "log2", "math.pow": "pow"}


class _Term(NamedTuple):
    """Of type double, or else int64_t."""

    text: str
    is_float: bool = False


def c_value(formula: int | str, symbols: Mapping[str, str]) -> str:
    """An expression that sets the variable `undefined` where the formula has no value."""
    return _term(ast.parse(str(formula), mode="eval").body, symbols).text


def c_condition(formula: str, symbols: Mapping[str, str]) -> str:
    """As in `formulas.evaluate`, an alternative that has no value does not hold."""
    node = ast.parse(formula, mode="eval").body
    alternatives = node.values if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or) else [node]
    return f"({' || '.join(f'fw_holds(&undefined, {_term(each, symbols).text})' for each in alternatives)})"


def _checked(function: str, *operands: str) -> str:
    return f"fw_{function}({', '.join(['&undefined', *operands])})"


def _term(node: ast.expr, symbols: Mapping[str, str]) -> _Term:
    def terms(*nodes: ast.expr) -> list[_Term]:
        return [_term(each, symbols) for each in nodes]

    match node:
        case ast.Constant(float() as number):
            return _Term(number.hex().replace("inf", "INFINITY"), is_float=True)
        case ast.Constant(int() as number):
            # Only a comparison can bring such a number back into range, and that is as true of the nearest float.
            return _Term(f"INT64_C({number:d})") if number < 2**63 else _Term(float(number).hex(), is_float=True)
        case ast.Name(name):
            return _Term(symbols[name])
        case ast.UnaryOp(ast.Not(), operand):
            return _Term(f"!{_term(operand, symbols).text}")
        case ast.UnaryOp(ast.USub(), operand):
            return _arithmetic(ast.Sub, _Term("0"), *terms(operand))
        case ast.BinOp(left, ast.Pow(), ast.UnaryOp(ast.USub(), ast.Constant()) as right):
            return _call("math.pow", terms(left, right))
        case ast.BinOp(left, op, right):
            return _arithmetic(type(op), *terms(left, right))
        case ast.Compare(left, [op], [right]):
            return _Term(f"({f' {_COMPARISONS[type(op)]} '.join(each.text for each in terms(left, right))})")
        case ast.BoolOp(op, operands):
            return _Term(
                f"({(' && ' if isinstance(op, ast.And) else ' || ').join(each.text for each in terms(*operands))})"
            )
        case ast.IfExp(test, body, otherwise):
            holds, first, second = terms(test, body, otherwise)
            return _Term(f"({holds.text} ? {first.text} : {second.text})", first.is_float or second.is_float)
        case ast.Call(function, operands) if ast.unparse(function) != "round" or len(operands) == 1:
            return _call(ast.unparse(function), terms(*operands))
    raise BuildError(f"cannot build the program, since C cannot test its condition on sizes {ast.unparse(node)}")


def _arithmetic(op: type[ast.operator], left: _Term, right: _Term) -> _Term:
    if not (left.is_float or right.is_float or op is ast.Div):
        if op in _ON_INTEGERS:
            return _Term(_checked(_ON_INTEGERS[op], left.text, right.text))
        return _Term(f"({left.text} {_OPERATORS[op]} {right.text})")
    if op is ast.Pow:
        return _call("math.pow", [left, right])
    if op in (ast.FloorDiv, ast.Mod):
        return _Term(_checked(f"float_{_ON_INTEGERS[op]}", left.text, right.text), is_float=True)
    return _Term(_checked("finite", f"(double){left.text} {_OPERATORS[op]} {right.text}"), is_float=True)


def _call(name: str, operands: list[_Term]) -> _Term:
    first, is_float, name = operands[0], any(each.is_float for each in operands), name.removeprefix("torch.sym_")
    if name in _TO_INTEGER:
        return _Term(_checked("to_int", f"{_TO_INTEGER[name]}({first.text})")) if is_float else first
    if name in _TO_FLOAT:
        return _Term(
            _checked("finite", f"{_TO_FLOAT[name]}({', '.join(each.text for each in operands)})"), is_float=True
        )
    if name == "float":
        return _Term(f"(double){first.text}", is_float=True)
    if name == "abs":
        return _Term(f"fabs({first.text})" if is_float else _checked("abs", first.text), is_float)
    assert name in ("min", "max"), "formulas.py admits no other function"
    text = first.text
    for other in operands[1:]:
        text = f"{'f' if is_float else 'fw_'}{name}({text}, {other.text})"
    return _Term(text, is_float)
