"""Reads sizes and conditions from the Python expressions in which PyTorch prints them and archives store them.

They come from files, so `eval` never sees them, and no formula can grow past the limits as it is multiplied out.
"""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir.algebra.index import Index, IndexOp, terms, written_length
from fusewright.program import limits, sizes
from fusewright.program.sizes import Computed, Condition, all_of, any_of, compound, computed
from fusewright.support import torch_private

_SIGNS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"},
    **{ast.BitAnd: "&", ast.BitOr: "|"},
}
_SYNONYMS = {
    "torch.sym_min": "min",
    "torch.sym_max": "max",
    "torch.sym_float": "float",
    "int": "math.trunc",
    torch_private.SQRT_NAME: "math.sqrt",
}
_ROUNDINGS = ("math.floor", "math.ceil", "math.trunc", "round")
RESERVED = frozenset(name.partition(".")[0] for name in (*_SYNONYMS, *sizes.TO_FLOAT, *sizes.TO_INTEGER))

Number = Index | float


class _Truth(NamedTuple):
    """Two margins. Where a formula has no value, as when it divides by zero, it neither holds nor fails."""

    holds: Index
    fails: Index


def size(text: int | str) -> Index:
    """Raises ValueError or SyntaxError for anything but arithmetic with an integer result."""
    if isinstance(text, int):
        return text
    found = _Reader({}).number(_syntax(text))
    if isinstance(found, float) or _is_float(found):
        raise ValueError(f"the size {text} is not an integer")
    return found


def size_at(text: str, symbols: Mapping[str, int]) -> int:
    return int(sizes.evaluate(size(text), symbols))


def condition(text: str, reason: str = "", *, given: Mapping[str, int] | None = None) -> Condition:
    """Raises as `size` does. The symbols that are `given` are replaced by their values."""
    margin = _Reader(given or {}).truth(_syntax(text)).holds
    return Condition(sizes.renamed(text, {name: f"({value})" for name, value in (given or {}).items()}), margin, reason)


@functools.lru_cache(maxsize=256)
def _syntax(text: str) -> ast.expr:
    limits.require(len(text), limits.FORMULA_LENGTH, "the length of a formula")
    try:
        root = ast.parse(text, mode="eval").body
    except (MemoryError, RecursionError):  # the parser raises either when its stack is full
        raise limits.LimitError("a formula is nested too deeply") from None
    level = [root]
    depth = 0
    while level:
        depth += 1
        level = [part for node in level for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    limits.require(depth, limits.FORMULA_DEPTH, "the depth of a formula")
    return root


def _is_float(number: Number) -> bool:
    return isinstance(number, float) or (isinstance(number, Computed) and number.is_float)


def _product(left: Index, right: Index) -> Index:
    left_terms = terms(left)
    right_terms = terms(right)
    bits = sum(max(map(int.bit_length, each.values()), default=0) for each in (left_terms, right_terms))
    limits.require(bits - 1, limits.INTEGER_BITS, "the number of bits in an integer")
    degree = sum(max(map(len, each), default=0) for each in (left_terms, right_terms))
    limits.require(degree, limits.DEGREE, "the degree of a size")
    limits.require(len(left_terms) * len(right_terms), limits.FORMULA_TERMS, "the number of terms in a formula")
    return left * right


def _power(base: Index, exponent: int) -> Index:
    limits.require(
        exponent.bit_length(), limits.INTEGER_BITS.bit_length(), "the number of bits in an integer that is an exponent"
    )
    if exponent < 2:
        return base if exponent else 1
    half = _power(base, exponent // 2)
    return _product(_product(half, half), base if exponent % 2 else 1)


class _Reader:
    """Translates syntax to indices. `_needs` has the margins that must hold for those so far to have a value."""

    def __init__(self, given: Mapping[str, int]) -> None:
        self._given = given
        self._needs: list[Index] = []

    def truth(self, node: ast.expr) -> _Truth:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                holds, fails = self.truth(operand)
                return _Truth(fails, holds)
            case ast.BoolOp(op, operands):
                holding, failing = zip(*map(self.truth, operands), strict=True)
                if isinstance(op, ast.And):
                    return _Truth(all_of(holding), any_of(failing))
                return _Truth(any_of(holding), all_of(failing))
            case ast.Compare(left, [op], [right]):
                return _Reader(self._given)._comparison(left, op, right)
        return _Reader(self._given)._comparison(node, ast.NotEq(), ast.Constant(0))

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _Truth:
        excess = self._arithmetic("-", self.number(left), self.number(right))
        at_least = self._rounded("math.floor", excess)
        at_most = -self._rounded("math.ceil", excess)
        greater = -1 - at_most
        less = -1 - at_least
        same = all_of([at_least, at_most])
        other = any_of([greater, less])
        margins: dict[type, tuple[Index, Index]] = {
            ast.Eq: (same, other),
            ast.NotEq: (other, same),
            ast.Lt: (less, at_least),
            ast.LtE: (at_most, greater),
            ast.Gt: (greater, at_most),
            ast.GtE: (at_least, less),
        }
        if type(op) not in margins:
            raise ValueError(f"{type(op).__name__} is not a comparison of sizes")
        return _Truth(*(all_of([margin, *self._needs]) for margin in margins[type(op)]))

    def number(self, node: ast.expr) -> Number:
        found = self._number(node)
        if not isinstance(found, float):
            limits.require(written_length(found), limits.FORMULA_LENGTH, "the length of a formula")
        return found

    def _number(self, node: ast.expr) -> Number:
        match node:
            case ast.Constant(int() as value):
                return int(value)
            case ast.Constant(float() as value):
                return value
            case ast.Name(name) if name not in RESERVED:
                return self._given[name] if name in self._given else sizes.symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return self._arithmetic("*", -1, self.number(operand))
            case ast.BinOp(left, op, right) if type(op) in _SIGNS:
                return self._arithmetic(_SIGNS[type(op)], self.number(left), self.number(right))
            case ast.BoolOp() | ast.Compare(ops=[_]) | ast.UnaryOp(ast.Not()):
                return self._zero_or_one(node)
            case ast.IfExp(test, body, otherwise):
                taken = self._zero_or_one(test)
                first = self._arithmetic("*", taken, self.number(body))
                return self._arithmetic("+", first, self._arithmetic("*", 1 - taken, self.number(otherwise)))
            case ast.Call(function, [_, *_] as operands, []):
                name = ast.unparse(function)
                return self._call(_SYNONYMS.get(name, name), [self.number(each) for each in operands])
        raise ValueError(f"{ast.unparse(node)} is not arithmetic on sizes")

    def _zero_or_one(self, node: ast.expr) -> Index:
        holds, fails = self.truth(node)
        self._needs.append(any_of([holds, fails]))
        return compound(IndexOp.MIN, compound(IndexOp.MAX, holds + 1, 0), 1)

    def _arithmetic(self, sign: str, left: Number, right: Number) -> Number:
        is_root = sign == "**" and isinstance(right, int) and right < 0
        if isinstance(left, float) or isinstance(right, float) or _is_float(left) or _is_float(right):
            return self._in_floats("math.pow" if sign == "**" else sign, left, right)
        match sign:
            case "+":
                return left + right
            case "-":
                return left - right
            case "*":
                return _product(left, right)
            case "//" | "%":
                return self._division(IndexOp.MOD if sign == "%" else IndexOp.FLOOR_DIV, left, right)
            case "&" | "|":
                return computed(sign, left, right)
            case "**" if not is_root:
                if isinstance(right, int):
                    return _power(left, right)
                self._needs.append(right)
                return self._rounded("round", self._in_floats("math.pow", left, right))
        return self._in_floats("math.pow" if is_root else sign, left, right)

    def _division(self, function: IndexOp, left: Index, right: Index) -> Index:
        """The IR divides only by what is positive."""
        self._needs.append(any_of([right - 1, -right - 1]))
        sign = compound(IndexOp.MIN, compound(IndexOp.MAX, right, -1), 1)
        result = compound(function, _product(left, sign), _product(right, sign))
        return _product(result, sign) if function is IndexOp.MOD else result

    def _in_floats(self, function: str, *operands: Number) -> Number:
        if function not in sizes.TO_FLOAT:
            raise ValueError(f"{function} does not apply to floats")
        result = self._computed(function, *(each if _is_float(each) else self._as_float(each) for each in operands))
        self._needs.append(self._computed("math.isfinite", result) - 1)
        return result

    def _as_float(self, number: Number) -> Number:
        return float(number) if isinstance(number, int) and abs(number) < 2**1000 else self._computed("float", number)

    def _computed(self, function: str, *operands: Number) -> Index:
        result = computed(function, *operands)
        limits.require(len(result.name), 4 * limits.FORMULA_LENGTH, "the length of a formula")
        return result

    def _rounded(self, function: str, number: Number) -> Index:
        return self._computed(function, number) if isinstance(number, float) or _is_float(number) else number

    def _call(self, name: str, operands: Sequence[Number]) -> Number:
        integers = [each for each in operands if not isinstance(each, float) and not _is_float(each)]
        match name, operands:
            case "min" | "max", [_, _, *_] if len(integers) == len(operands):
                return functools.reduce(functools.partial(compound, IndexOp(name)), integers)
            case "min" | "max", [_, _, *_]:
                return functools.reduce(functools.partial(self._in_floats, name), operands)
            case "abs", [_] if integers:
                return compound(IndexOp.MAX, integers[0], -integers[0])
            case "float", [operand]:
                return self._as_float(operand) if integers else operand
            case "abs" | "math.sqrt" | "math.log2", [_]:
                return self._in_floats(name, *operands)
            case "math.pow", [_, _]:
                return self._in_floats(name, *operands)
            case "round" | "round_to_digits", [operand, int() as digits] if _is_float(operand):
                return self._computed("round_to_digits", operand, digits)
            case _, [operand] if name in _ROUNDINGS:
                return self._rounded(name, operand)
        raise ValueError(f"{name} of {len(operands)} operands is not arithmetic on sizes")
