"""What every target must know to turn an index into instructions."""

from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Monomial, terms, variables


def terms_oldest_first(index: Index) -> list[tuple[Monomial, int]]:
    """Summed in this order, what inner loops do not change forms a prefix, which can be hoisted."""
    return sorted(terms(index).items(), key=lambda term: [atom.rank for atom in term[0][::-1]])


def may_be_zero(divisor: Index) -> bool:
    """Such a divisor must be raised to 1, so that it cannot trap.

    An empty loop's extent may still be computed, and lanes beyond the end of a loop leave their variable's range.
    """
    return bool(variables(divisor)) or not less_equal(1, divisor)
