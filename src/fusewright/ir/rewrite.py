"""Substitution of loop variables and loads, simplifying on the way."""

from collections.abc import Callable, Mapping

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import within
from fusewright.ir.algebra.index import Atom, Compound, Index, Lookup, Var, variables
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op

LoadRule = Callable[[Buffer, Index], Expr]


class Rewriter:
    """Replaces variables by indices, and loads by what `on_load` makes of their new index.

    A variable whose extent depends on a replaced one becomes a new variable.
    """

    def __init__(self, mapping: Mapping[Var, Index] | None = None, on_load: LoadRule | None = None) -> None:
        self._replaced = frozenset(mapping or ())
        self._atoms: dict[Atom, Index] = {var: index for var, index in (mapping or {}).items()}  # noqa: C416
        self._on_load = on_load
        self._indices: dict[Index, Index] = {}
        self._exprs: dict[Expr, Expr] = {}

    def index(self, index: Index) -> Index:
        if self._replaced.isdisjoint(variables(index)) and not (self._on_load and expr.lookup_values(index)):
            return index
        if index not in self._indices:
            self._indices[index] = arith.replace_atoms(index, self._atom)
        return self._indices[index]

    def var(self, var: Var) -> Var:
        new = self._atom(var)
        assert isinstance(new, Var)
        return new

    def _atom(self, atom: Atom) -> Index:
        if atom not in self._atoms:
            self._atoms[atom] = self._rebuild_atom(atom)
        return self._atoms[atom]

    def _rebuild_atom(self, atom: Atom) -> Index:
        if isinstance(atom, Compound):
            left, right = self.index(atom.left), self.index(atom.right)
            unchanged = left == atom.left and right == atom.right
            return atom if unchanged else arith.BUILDERS[atom.function](left, right)
        if isinstance(atom, Lookup):
            return lookup(self.expr(atom.value), atom.bound, is_own=atom.is_own)
        if isinstance(atom, Var) and (extent := self.index(atom.extent)) != atom.extent:
            return Var(extent)
        return atom

    def expr(self, node: Expr) -> Expr:
        if self._on_load is None and self._replaced.isdisjoint(node.variables):
            return node
        if node not in self._exprs:
            self._exprs[node] = self._rebuild(node)
        return self._exprs[node]

    def _rebuild(self, node: Expr) -> Expr:
        if node.buffer is not None:
            return (self._on_load or expr.load)(node.buffer, self.index(node.index))
        match node.op:
            case Op.CONST:
                return node
            case Op.INDEX:
                return expr.of_index(self.index(node.index))
            case Op.NONNEGATIVE:
                return expr.nonnegative(self.index(node.index))
            case Op.CAST:
                return self.expr(node.args[0]).to(node.dtype)
            case Op.WHERE:
                condition = self.expr(node.args[0])
                if condition.op is Op.CONST:
                    return self.expr(node.args[1 if condition.number else 2])
                return expr.where(condition, self.expr(node.args[1]), self.expr(node.args[2]))
        return expr.apply(node.op, *map(self.expr, node.args))


def lookup(value: Expr, bound: Index, *, is_own: bool = False) -> Index:
    """An index from an int64 value, checked at run time unless it is provably in `range(bound)`."""
    known = int(value.number) if value.op is Op.CONST else value.index if value.op is Op.INDEX else None
    return known if known is not None and within(known, bound) else Lookup.of(value, bound, is_own)
