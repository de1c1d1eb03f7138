"""Finds the loads whose values are used only where some indices are in range, as those of `cat` and padding are.

The loop IR reads both sides of a `where`, at indices that are clamped to be safe. A GPU does better to mask such a load
off. It then moves no bytes for nothing, and without the clamp Triton sees that neighbouring lanes are adjacent.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op


class Guard(NamedTuple):
    """A known outcome of a test of whether an index is nonnegative: the test `holds`, or it does not."""

    test: Expr
    holds: bool

    @property
    def margin(self) -> Index:
        """An index that is nonnegative under the guard."""
        return self.test.index if self.holds else -1 - self.test.index


def find_guards(roots: Sequence[Expr]) -> dict[Expr, list[Guard]]:
    """For each node, what is true wherever any of its uses takes its value."""
    found: dict[Expr, list[Guard]] = {root: [] for root in roots}
    for node in reversed(list(expr.walk(roots))):
        # An index or a divisor is checked even where the result is not used.
        inherited = found[node] if node.args and node.op is not Op.NONZERO_DIVISOR else []
        for number, child in enumerate(node.children):
            guards = inherited
            if node.op is Op.WHERE and number:
                guards = [*dict.fromkeys([*inherited, *_implied(node.args[0], holds=number == 1)])]
            found[child] = [each for each in found.get(child, guards) if each in guards]
    return found


def _implied(condition: Expr, *, holds: bool) -> list[Guard]:
    if condition.op is Op.NONNEGATIVE and not condition.children:
        return [Guard(condition, holds)]
    if condition.op is Op.NOT:
        return _implied(condition.args[0], holds=not holds)
    if condition.op is (Op.AND if holds else Op.OR):
        return [each for part in condition.args for each in _implied(part, holds=holds)]
    return []


def unclamped(index: Index, guards: Iterable[Guard]) -> Index:
    """The same index under the guards, without each minimum or maximum that they decide."""
    margins = [each.margin for each in guards]

    def is_nonnegative(difference: Index) -> bool:
        slacks = (difference - margin for margin in margins)
        return any(isinstance(slack, int) and slack >= 0 for slack in slacks)

    def simplified(atom: Atom) -> Index:
        if not isinstance(atom, Compound):
            return atom
        left, right = (arith.replace_atoms(each, simplified) for each in (atom.left, atom.right))
        if atom.function in (IndexOp.MIN, IndexOp.MAX):
            for larger, smaller in ((left, right), (right, left)):
                if is_nonnegative(larger - smaller):
                    return larger if atom.function is IndexOp.MAX else smaller
        return atom if (left, right) == (atom.left, atom.right) else arith.BUILDERS[atom.function](left, right)

    return arith.replace_atoms(index, simplified) if margins else index
