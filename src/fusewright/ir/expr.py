"""Scalar expressions: immutable, typed and interned, so equal ones are identical."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TypeAlias
from weakref import WeakValueDictionary

import torch

from fusewright.ir.algebra import bounds
from fusewright.ir.algebra.index import Index, Lookup, Var, atoms, variables, written_length
from fusewright.ir.buffer import Buffer
from fusewright.ir.ops import COMPARISONS, Op
from fusewright.support import torch_private

Number: TypeAlias = bool | int | float
Term: TypeAlias = "Expr | Number"

HALF_TYPES = frozenset({torch.float16, torch.bfloat16})
BYTE_TYPES = frozenset({torch.int8, torch.uint8})


class Expr:
    """One node. `number` belongs to CONST, `buffer` to LOAD, and `index` to the other leaves too."""

    __slots__ = ("__weakref__", "args", "buffer", "children", "dtype", "index", "length", "number", "op", "variables")

    def __init__(
        self,
        op: Op,
        dtype: torch.dtype,
        args: tuple[Expr, ...],
        number: Number,
        index: Index,
        buffer: Buffer | None,
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.number = number
        self.index = index
        self.buffer = buffer
        self.children = args or lookup_values(index)
        self.length: int = 1 + written_length(index) + sum(arg.length for arg in args)  # with nothing shared
        self.variables: frozenset[Var] = variables(index).union(*(arg.variables for arg in args))

    def with_args(self, *args: Expr) -> Expr:
        """The same operation on operands that differ only in their buffers, so that nothing more simplifies."""
        return _node(self.op, self.dtype, args)

    def in_buffer(self, buffer: Buffer) -> Expr:
        """The same load from another buffer."""
        return load(buffer, self.index)

    def like(self, term: Term) -> Expr:
        return term if isinstance(term, Expr) else const(term, self.dtype)

    def __add__(self, other: Term) -> Expr:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Term) -> Expr:
        return apply(Op.SUB, self, other)

    def __mul__(self, other: Term) -> Expr:
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: Term) -> Expr:
        return apply(Op.DIV, self, other)

    def __and__(self, other: Term) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Term) -> Expr:
        return apply(Op.OR, self, other)

    def __xor__(self, other: Term) -> Expr:
        return apply(Op.XOR, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Number) -> Expr:
        return apply(Op.SUB, other, self)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply(Op.DIV, other, self)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __invert__(self) -> Expr:
        return apply(Op.NOT, self)

    def __lt__(self, other: Term) -> Expr:
        return apply(Op.LT, self, other)

    def __le__(self, other: Term) -> Expr:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Term) -> Expr:
        return apply(Op.LT, other, self)

    def __ge__(self, other: Term) -> Expr:
        return apply(Op.LE, other, self)

    def eq(self, other: Term) -> Expr:
        return apply(Op.EQ, self, other)

    def ne(self, other: Term) -> Expr:
        return apply(Op.NE, self, other)

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        if self.op is Op.CONST and (dtype.is_floating_point or not self.dtype.is_floating_point):
            return const(self.number, dtype)
        if self.op is Op.CAST and self.args[0].dtype == dtype and dtype in HALF_TYPES:
            if self.dtype in (torch.float32, torch.float64):
                return self.args[0]
        if self.dtype == torch.float64 and dtype in HALF_TYPES and _eager_rounds_once(dtype):
            return _nearest_in(dtype, self).to(torch.float32).to(dtype)
        return _node(Op.CAST, dtype, (self,))


@functools.cache
def _eager_rounds_once(half: torch.dtype) -> bool:
    """Whether eager rounds float64 straight to a half type, as PyTorch 2.16 does. 2.13 rounds to float32 first."""
    above_a_tie = 1 + torch.finfo(half).eps / 2 + 2**-40
    with torch_private.disable_current_modes():
        return torch.tensor(above_a_tie, dtype=torch.float64, device="cpu").to(half).item() != 1


def _nearest_in(half: torch.dtype, x: Expr) -> Expr:
    """A float64 rounded to the precision of a half type, so that a CAST, which goes through float32, is exact."""
    limits = torch.finfo(half)
    magnitude = apply(Op.ABS, x)
    # Subnormals are spaced like the smallest normals. The upper limit keeps the shifter finite.
    binade = apply(Op.MINIMUM, apply(Op.MAXIMUM, magnitude, 1.5 * limits.tiny), limits.max)
    # Its last place is the half type's, so subtracting from it pushes out exactly the bits that the half type lacks.
    shifter = binade * (limits.eps / torch.finfo(torch.float64).eps)
    return apply(Op.COPYSIGN, shifter - (shifter - magnitude), x)


_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


def _node(
    op: Op,
    dtype: torch.dtype,
    args: tuple[Expr, ...] = (),
    number: Number = 0,
    index: Index = 0,
    buffer: Buffer | None = None,
) -> Expr:
    # By repr, because -0.0 equals 0.0 and NaN does not equal itself.
    key = (op, dtype, args, repr(number), index, buffer)
    return _interned.get(key) or _interned.setdefault(key, Expr(op, dtype, args, number, index, buffer))


def lookup_values(index: Index) -> tuple[Expr, ...]:
    return tuple(atom.value for atom in atoms(index) if isinstance(atom, Lookup))


def const(number: Number, dtype: torch.dtype) -> Expr:
    """`number` rounded or wrapped to `dtype`."""
    if dtype == torch.bool:
        number = bool(number)
    elif dtype.is_floating_point:
        number = _round_float(number, dtype)
    else:
        limits = torch.iinfo(dtype)
        number = (int(number) - limits.min) % (1 << limits.bits) + limits.min
    return _node(Op.CONST, dtype, number=number)


def _round_float(number: Number, dtype: torch.dtype) -> float:
    if dtype in HALF_TYPES and not (isinstance(number, float) and _eager_rounds_once(dtype)):
        number = _round_float(number, torch.float32)
    if dtype == torch.float64 or number == 0 or not math.isfinite(number):
        return float(number)
    limits = torch.finfo(dtype)
    spacing = max(math.ldexp(0.5, math.frexp(number)[1]), limits.tiny) * limits.eps
    rounded = round(Fraction(number) / Fraction(spacing)) * spacing
    return math.copysign(math.inf if abs(rounded) > limits.max else rounded, number)


def load(buffer: Buffer, index: Index) -> Expr:
    return _node(Op.LOAD, buffer.dtype, index=index, buffer=buffer)


def of_index(index: Index) -> Expr:
    return const(index, torch.int64) if isinstance(index, int) else _node(Op.INDEX, torch.int64, index=index)


def nonnegative(index: Index) -> Expr:
    if bounds.nonnegative(index):
        return const(True, torch.bool)
    if bounds.nonnegative(-1 - index):
        return const(False, torch.bool)
    return _node(Op.NONNEGATIVE, torch.bool, index=index)


def inside(index: Index, extent: Index) -> Expr:
    return nonnegative(index) & nonnegative(extent - 1 - index)


def where(condition: Expr, if_true: Term, if_false: Term) -> Expr:
    model = if_true if isinstance(if_true, Expr) else if_false
    assert isinstance(model, Expr), "one branch must give the dtype"
    first, second = model.like(if_true), model.like(if_false)
    assert condition.dtype == torch.bool and first.dtype == second.dtype
    if condition.op is Op.CONST:
        return first if condition.number else second
    return first if first is second else _node(Op.WHERE, first.dtype, (condition, first, second))


def apply(op: Op, *terms: Term) -> Expr:
    """An operation on operands of one dtype, which Python numbers take on."""
    model = next(term for term in terms if isinstance(term, Expr))
    args = tuple(model.like(term) for term in terms)
    assert model.dtype not in HALF_TYPES and all(arg.dtype == model.dtype for arg in args), f"{op} operands"
    if model.dtype == torch.bool and op in (Op.AND, Op.OR):
        for constant, other in (args, args[::-1]):
            if constant.op is Op.CONST:
                return other if constant.number == (op is Op.AND) else constant
    if op in (Op.MUL, Op.DIV) and args[1].op is Op.CONST and args[1].number == 1:
        return args[0]
    if op is Op.NONZERO_DIVISOR and model.op is Op.CONST and model.number != 0:
        return model
    return _node(op, torch.bool if op in COMPARISONS else model.dtype, args)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct node once, children first."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending.extend((child, False) for child in reversed(node.children))


def loads(roots: Iterable[Expr]) -> list[tuple[Buffer, Index]]:
    return [(node.buffer, node.index) for node in walk(roots) if node.buffer is not None]


def can_fault(roots: Iterable[Expr]) -> bool:
    return any(node.op is Op.NONZERO_DIVISOR or _has_users_index(node) for node in walk(roots))


def _has_users_index(node: Expr) -> bool:
    has_lookups = node.children and not node.args
    return bool(has_lookups) and any(isinstance(atom, Lookup) and not atom.is_own for atom in atoms(node.index))
