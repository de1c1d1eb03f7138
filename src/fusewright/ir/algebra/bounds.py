"""Proofs about the range of an index. A failed proof says nothing."""

from collections.abc import Callable

from fusewright.ir.algebra.index import (
    Atom,
    Compound,
    Index,
    IndexOp,
    Lookup,
    Monomial,
    Symbol,
    Symbolic,
    Terms,
    Var,
    by_rank,
    from_terms,
    terms,
    variables,
)

# Each case split doubles the work, and real indices need few.
_MOST_STEPS = 24


def less_equal(left: Index, right: Index) -> bool:
    return nonnegative(right - left)


def within(index: Index, extent: Index) -> bool:
    """Whether `0 <= index < extent`."""
    return nonnegative(index) and nonnegative(extent - 1 - index)


def nonnegative(index: Index) -> bool:
    """Whether `index >= 0` can be proved at every point of the loops that it names."""
    return _nonnegative(index, variables(index), _MOST_STEPS)


def _nonnegative(index: Index, loops: frozenset[Var], steps: int) -> bool:
    """Replaces the newest atom by its worst case, until only symbols are left."""
    if isinstance(index, int):
        return index >= 0
    others = [atom for monomial in index.terms for atom in monomial if not isinstance(atom, Symbol)]
    if not others:
        return _nonnegative_in_symbols(index, loops)
    if steps <= 0:
        return False
    atom = max(others, key=by_rank)
    if any(monomial.count(atom) > 1 for monomial in index.terms):
        return False
    rest = from_terms({monomial: factor for monomial, factor in index.terms.items() if atom not in monomial})
    slope = from_terms(
        {
            tuple(other for other in monomial if other is not atom): factor
            for monomial, factor in index.terms.items()
            if atom in monomial
        }
    )
    rising = _nonnegative(slope, loops, steps - 1)
    if not rising and not _nonnegative(-slope, loops, steps - 1):
        return False
    if isinstance(atom, Compound) and atom.function in (IndexOp.MIN, IndexOp.MAX):
        cases = (_nonnegative(rest + slope * side, loops, steps - 3) for side in (atom.left, atom.right))
        return all(cases) if rising == (atom.function is IndexOp.MIN) else any(cases)
    if isinstance(atom, Compound) and atom.function is IndexOp.FLOOR_DIV:
        return _nonnegative_with_quotient(rest, slope, atom, rising, loops, steps - 3)
    return _nonnegative(rest if rising else rest + slope * (_extent(atom) - 1), loops, steps - 1)


def _extent(atom: Atom) -> Index:
    if isinstance(atom, Var):
        return atom.extent
    if isinstance(atom, Lookup):
        return atom.bound
    assert isinstance(atom, Compound)
    return atom.right


def _nonnegative_with_quotient(
    rest: Index, slope: Index, quotient: Compound, rising: bool, loops: frozenset[Var], steps: int
) -> bool:
    dividend, divisor = quotient.left, quotient.right
    if rising and _nonnegative(dividend, loops, steps) and _nonnegative(rest, loops, steps):
        return True
    limits = constant_range(dividend)
    if limits is not None and isinstance(divisor, int) and divisor > 0:
        if _nonnegative(rest + slope * (limits[not rising] // divisor), loops, steps):
            return True
    # divisor * quotient lies in (dividend - divisor, dividend], and an integer above -1 is at least 0.
    worst = dividend - divisor + 1 if rising else dividend
    return _nonnegative((rest + 1) * divisor + slope * worst - 1, loops, steps)


def _nonnegative_in_symbols(index: Symbolic, loops: frozenset[Var]) -> bool:
    needed = [least_to_run(loop.extent) for loop in loops if not isinstance(loop.extent, int)]

    def least(symbol: Atom) -> int | None:
        assert isinstance(symbol, Symbol)
        return None if symbol.low is None else max([symbol.low, *(each[symbol] for each in needed if symbol in each)])

    return only_grows(index, least)


def only_grows(index: Index, least: Callable[[Atom], int | None]) -> bool:
    """Proves `index >= 0` if no coefficient is negative once each atom is counted from its `least` value."""
    shifted: Terms = {}
    for monomial, factor in terms(index).items():
        # Multiplying out `(atom + low) * ...` keeps the atoms of each term in their order.
        expansion: list[tuple[Monomial, int]] = [((), factor)]
        for atom in monomial:
            if (low := least(atom)) is None:
                return False
            expansion = [each for kept, part in expansion for each in (((*kept, atom), part), (kept, part * low))]
        for kept, part in expansion:
            shifted[kept] = shifted.get(kept, 0) + part
    return all(factor >= 0 for factor in shifted.values())


def least_to_run(extent: Index) -> dict[Atom, int]:
    """The least value of an extent's one atom: a loop over `2 * n - 3` points has none unless `n` is at least 2."""
    constant = terms(extent).get((), 0)
    match [term for term in terms(extent).items() if term[0]]:
        case [((atom,), factor)] if factor > 0:
            return {atom: -((constant - 1) // factor)}
    return {}


def constant_range(index: Index) -> tuple[int, int] | None:
    """Inclusive bounds that hold whatever the symbols are, if there are any."""
    low = high = 0
    for monomial, factor in terms(index).items():
        corners = [factor]
        for atom in monomial:
            if (limits := _atom_range(atom)) is None:
                return None
            corners = [corner * limit for corner in corners for limit in limits]
        low, high = low + min(corners), high + max(corners)
    return low, high


def _atom_range(atom: Atom) -> tuple[int, int] | None:
    if isinstance(atom, Symbol):
        return None
    if not isinstance(atom, Compound) or atom.function is IndexOp.MOD:
        extent = constant_range(_extent(atom))
        return None if extent is None else (0, max(extent[1] - 1, 0))
    left, right = constant_range(atom.left), constant_range(atom.right)
    if left is None or right is None:
        return None
    if atom.function is IndexOp.FLOOR_DIV:
        return (left[0] // right[0], left[1] // right[0]) if right[0] == right[1] > 0 else None
    pick = min if atom.function is IndexOp.MIN else max
    return pick(left[0], right[0]), pick(left[1], right[1])
