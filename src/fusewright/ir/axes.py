"""Reshaping loop nests: flattening axes, and splitting them to remove divisions."""

from collections.abc import Iterable, Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Compound, Index, IndexOp, Var, atoms, coefficient, hint, variables
from fusewright.ir.expr import Expr
from fusewright.ir.rewrite import Rewriter


def indices_in(roots: Iterable[Expr]) -> list[Index]:
    return [node.index for node in expr.walk(roots) if not isinstance(node.index, int)]


def from_position(axes: Sequence[Var], position: Index) -> dict[Var, Index]:
    """Each axis in terms of a position in their nest."""
    return dict(zip(axes, arith.unflatten(position, arith.extents(axes)), strict=True))


def find_split(axes: Sequence[Var], indices: Iterable[Index]) -> tuple[Var, Var, Var] | None:
    """An axis that some index divides evenly, with the two axes that should replace it."""
    for index in indices:
        for atom in atoms(index):
            if isinstance(atom, Compound) and atom.function in (IndexOp.FLOOR_DIV, IndexOp.MOD):
                axis = atom.left
                if isinstance(axis, Var) and axis in axes and not variables(atom.right):
                    if (blocks := arith.exact_quotient(axis.extent, atom.right)) is not None:
                        return axis, Var(blocks), Var(atom.right)
    return None


def with_split(axes: Sequence[Var], axis: Var, high: Var, low: Var) -> tuple[Var, ...]:
    return tuple(new for old in axes for new in ((high, low) if old is axis else (old,)))


def joined(axes: Sequence[Var], indices: Sequence[Index]) -> tuple[tuple[Var, ...], Rewriter]:
    """Makes one axis of neighbours that every index walks as one. The rewriter leads to the new axes."""
    runs: list[list[Var]] = []
    for axis in axes:
        if runs and all(_continues(index, runs[-1][-1], axis) for index in indices):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    new = [run[0] if len(run) == 1 else Var(arith.points(run)) for run in runs]
    mapping: dict[Var, Index] = {}
    for run, axis in zip(runs, new, strict=True):
        if len(run) > 1:
            mapping |= {**dict.fromkeys(run[:-1], 0), run[-1]: axis}
    return tuple(new), Rewriter(mapping)


def _continues(index: Index, outer: Var, inner: Var) -> bool:
    step = coefficient(index, inner)
    is_rectangular = not variables(outer.extent) and not variables(inner.extent)
    return (
        is_rectangular and step is not None and not variables(step) and coefficient(index, outer) == step * inner.extent
    )


def counted_axes(index: Index, total: Index) -> tuple[Var, ...] | None:
    """The axes whose position `index` is, if it counts through `range(total)` in some order of them."""
    by_monomial = arith.weights(index)
    axes = [moving[0] for moving in by_monomial if len(moving) == 1 and isinstance(moving[0], Var)]
    if len(axes) < len(by_monomial):
        return None
    axes.sort(key=lambda axis: -hint(by_monomial[axis,]))
    return tuple(axes) if arith.points(axes) == total and arith.position(axes) == index else None


def blocks_of(extent: Index, size: Index) -> tuple[Var, Var]:
    """Axes over blocks of `size` and within one; the last block may be short."""
    block = Var(arith.ceil_div(extent, size))
    even = arith.exact_quotient(extent, size) is not None
    return block, Var(size if even else arith.minimum(size, extent - block * size))
