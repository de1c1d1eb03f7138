"""Tells which indices are the same but for the names of their loop variables, so that one proof serves them all."""

from collections.abc import Hashable

from fusewright.ir.algebra.index import Atom, Compound, Index, Var, terms


class Forms:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Index, int] = {}

    def of(self, index: Index) -> int:
        """A number that two indices share only if one is the other with its variables renamed, extent for extent."""
        if index not in self._known:
            self._known[index] = self._of(index, {})
        return self._known[index]

    def _of(self, index: Index, seen: dict[Atom, Hashable]) -> int:
        form = tuple(
            [(factor, *[self._of_atom(atom, seen) for atom in monomial]) for monomial, factor in terms(index).items()]
        )
        return self._numbers.setdefault(form, len(self._numbers))

    def _of_atom(self, atom: Atom, seen: dict[Atom, Hashable]) -> Hashable:
        """A variable is known by its extent and by when it was first met. A symbol or a lookup stands for itself."""
        if atom not in seen:
            if isinstance(atom, Var):
                extent = self._of(atom.extent, seen)
                seen[atom] = len(seen), extent
            elif isinstance(atom, Compound):
                seen[atom] = atom.function, self._of(atom.left, seen), self._of(atom.right, seen)
            else:
                return atom
        return seen[atom]
