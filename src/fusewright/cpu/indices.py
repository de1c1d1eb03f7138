"""Emits index arithmetic."""

from collections.abc import Callable

from fusewright.ir.algebra.bounds import nonnegative
from fusewright.ir.algebra.emission import may_be_zero, terms_oldest_first
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import I64 as INDEX
from fusewright.llvm.ssa import U64, Value


def emit_index(builder: Builder, index: Index, atom_value: Callable[[Atom], Value]) -> Value:
    total = None
    for monomial, factor in terms_oldest_first(index):
        term = None if factor == 1 and monomial else builder.integer(factor)
        for atom in monomial:
            term = atom_value(atom) if term is None else term * atom_value(atom)
        assert term is not None
        total = term if total is None else total + term
    return builder.integer(0) if total is None else total


def emit_compound(builder: Builder, atom: Compound, atom_value: Callable[[Atom], Value]) -> Value:
    return emit_function(builder, atom, *(emit_index(builder, side, atom_value) for side in (atom.left, atom.right)))


def emit_function(builder: Builder, atom: Compound, left: Value, right: Value) -> Value:
    """The atom, from the values of its two sides."""
    if atom.function is IndexOp.MIN:
        return builder.min(left, right)
    if atom.function is IndexOp.MAX:
        return builder.max(left, right)
    if may_be_zero(atom.right):
        right = builder.max(right, 1)
    if nonnegative(atom.left):
        left, right = left.to(U64), right.to(U64)
        return (left % right if atom.function is IndexOp.MOD else left // right).to(INDEX)
    rest = left % right
    if atom.function is IndexOp.MOD:
        return builder.select(rest < 0, rest + right, rest)
    return left // right - (rest < 0).to(INDEX)
