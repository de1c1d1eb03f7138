"""Division, remainder, minimum and maximum of indices, simplified as they are built."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from fusewright.ir.algebra.bounds import constant_range, less_equal, within
from fusewright.ir.algebra.index import (
    Atom,
    Compound,
    Index,
    IndexOp,
    Monomial,
    Polynomial,
    Terms,
    Var,
    by_rank,
    from_terms,
    hint,
    product,
    terms,
)


def _leading(index: Index) -> tuple[Monomial, int]:
    return max(terms(index).items(), key=lambda term: (len(term[0]), [atom.rank for atom in term[0]]))


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """`dividend / divisor` if it divides as a polynomial."""
    if divisor == 0:
        return None
    if isinstance(divisor, int):
        if any(factor % divisor for factor in terms(dividend).values()):
            return None
        return from_terms({monomial: factor // divisor for monomial, factor in terms(dividend).items()})
    divisor_monomial, divisor_factor = _leading(divisor)
    quotient: Index = 0
    while dividend != 0:
        monomial, factor = _leading(dividend)
        left = list(monomial)
        for atom in divisor_monomial:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % divisor_factor:
            return None
        step = from_terms({tuple(left): factor // divisor_factor})
        quotient = quotient + step
        dividend = dividend - step * divisor
    return quotient


def is_multiple(index: Index, unit: int) -> bool:
    if isinstance(index, Compound) and index.function in (IndexOp.MIN, IndexOp.MAX):
        return is_multiple(index.left, unit) and is_multiple(index.right, unit)
    return exact_quotient(index, unit) is not None


def weights(index: Index) -> dict[Monomial, Index]:
    """`index` as a sum of loop-dependent monomials, each times a size."""
    grouped: dict[Monomial, Terms] = {}
    for monomial, factor in terms(index).items():
        moving = tuple(atom for atom in monomial if atom.variables)
        grouped.setdefault(moving, {})[tuple(atom for atom in monomial if not atom.variables)] = factor
    return {moving: from_terms(weight) for moving, weight in grouped.items()}


def _separate(dividend: Index, divisor: Index) -> tuple[Index, Index, bool]:
    """A quotient and a rest that make up `dividend`, and whether the rest is in `range(divisor)`."""
    quotient: Index = 0
    for moving, weight in weights(dividend).items():
        if (part := exact_quotient(weight, divisor)) is not None:
            quotient += part * product(moving)
        elif not moving:
            for monomial, factor in terms(weight).items():
                if not monomial and isinstance(divisor, int):
                    quotient += factor // divisor
                else:
                    quotient += exact_quotient(from_terms({monomial: factor}), divisor) or 0
    rest = dividend - quotient * divisor
    if isinstance(divisor, int) and (limits := constant_range(rest)) is not None:
        multiples = limits[0] // divisor
        if multiples == limits[1] // divisor:
            return quotient + multiples, rest - multiples * divisor, True
        return quotient, rest, False
    for multiples in (0, -1):
        if within(rest - multiples * divisor, divisor):
            return quotient + multiples, rest - multiples * divisor, True
    return quotient, rest, False


def _common_unit(rest: Index, divisor: Index) -> tuple[Index, Index, Index, Index] | None:
    """(unit, high, low, ratio) with rest = unit * high + low, 0 <= low < unit, divisor = unit * ratio."""
    units = {
        math.gcd(weight, divisor) if isinstance(weight, int) and isinstance(divisor, int) else weight
        for moving, weight in weights(rest).items()
        if moving or not isinstance(weight, int)
    }
    if isinstance(divisor, int):
        units.add(math.gcd(divisor, *(factor for monomial, factor in terms(rest).items() if monomial)))
    for unit in sorted(units, key=lambda unit: -hint(unit)):
        if hint(unit) > 1 and unit != divisor and (ratio := exact_quotient(divisor, unit)) is not None:
            high, low, fits = _separate(rest, unit)
            if fits and less_equal(0, unit):
                return unit, high, low, ratio
    return None


def floor_div(dividend: Index, divisor: Index) -> Index:
    if isinstance(divisor, int):
        if divisor <= 1:
            return dividend if divisor == 1 else 0  # an extent of 0: the result is never used
        if isinstance(dividend, int):
            return dividend // divisor
    quotient, rest, fits = _separate(dividend, divisor)
    if fits:
        return quotient
    if (common := _common_unit(rest, divisor)) is not None:
        return quotient + floor_div(common[1], common[3])
    if isinstance(rest, Compound) and rest.function is IndexOp.FLOOR_DIV:
        return quotient + floor_div(rest.left, rest.right * divisor)
    if isinstance(rest, Compound) and rest.function is IndexOp.MOD:
        if (ratio := exact_quotient(rest.right, divisor)) is not None:
            return quotient + mod(floor_div(rest.left, divisor), ratio)
    return quotient + Compound.of(IndexOp.FLOOR_DIV, rest, divisor)


def mod(dividend: Index, divisor: Index) -> Index:
    if isinstance(divisor, int):
        if divisor <= 1:
            return 0
        if isinstance(dividend, int):
            return dividend % divisor
    _, rest, fits = _separate(dividend, divisor)
    if fits:
        return rest
    if (common := _common_unit(rest, divisor)) is not None:
        unit, high, low, ratio = common
        return unit * mod(high, ratio) + low
    if isinstance(rest, Compound) and rest.function is IndexOp.MOD:
        if exact_quotient(rest.right, divisor) is not None:
            return mod(rest.left, divisor)
    return Compound.of(IndexOp.MOD, rest, divisor)


def ceil_div(dividend: Index, divisor: Index) -> Index:
    return floor_div(dividend + divisor - 1, divisor)


def round_up(index: Index, unit: int) -> Index:
    return ceil_div(index, unit) * unit


def minimum(left: Index, right: Index) -> Index:
    if less_equal(left, right):
        return left
    return right if less_equal(right, left) else Compound.of(IndexOp.MIN, left, right)


def maximum(left: Index, right: Index) -> Index:
    if less_equal(right, left):
        return left
    return right if less_equal(left, right) else Compound.of(IndexOp.MAX, left, right)


def unsimplified(function: IndexOp, left: Index, right: Index) -> Index:
    """For an index that is only ever evaluated, and so is not worth the proofs."""
    are_numbers = isinstance(left, int) and isinstance(right, int)
    return function.of(hint(left), hint(right)) if are_numbers else Compound.of(function, left, right)


def clamp(index: Index, extent: Index) -> Index:
    """The nearest index in `range(extent)`, which must not be empty."""
    return minimum(maximum(index, 0), extent - 1)


BUILDERS: dict[IndexOp, Callable[[Index, Index], Index]] = {
    IndexOp.FLOOR_DIV: floor_div,
    IndexOp.MOD: mod,
    IndexOp.MIN: minimum,
    IndexOp.MAX: maximum,
}


def recombine(index: Index) -> Index:
    """Rejoins digits that a reshape took apart, as in `4 * (i // 4) + i % 4`."""
    while isinstance(index, Polynomial) and len(compounds := _compounds(index)) > 1:
        for atom in compounds:
            if atom.function is IndexOp.MOD and (joined := _rejoin(index, atom)) is not None:
                index = joined
                break
        else:
            break
    return index


def _compounds(index: Polynomial) -> list[Compound]:
    return sorted({atom for monomial in index.terms for atom in monomial if isinstance(atom, Compound)}, key=by_rank)


def _rejoin(index: Index, low: Compound) -> Index | None:
    by_monomial = weights(index)
    if (weight := by_monomial.get((low,))) is None:
        return None
    quotient = floor_div(low.left, low.right)
    for moving, high_weight in by_monomial.items():
        if len(moving) != 1 or high_weight != weight * low.right:
            continue
        (high,) = moving
        if high is quotient:
            return index + weight * (low.left - low) - high_weight * high
        if isinstance(high, Compound) and high.function is IndexOp.MOD and high.left == quotient:
            return index + weight * (mod(low.left, low.right * high.right) - low) - high_weight * high
    return None


def replace_atoms(index: Index, replace: Callable[[Atom], Index]) -> Index:
    if isinstance(index, int):
        return index
    total: Terms = {}
    for monomial, factor in index.terms.items():
        for new, new_factor in terms(product([replace(atom) for atom in monomial])).items():
            total[new] = total.get(new, 0) + factor * new_factor
    return recombine(from_terms(total))


def substitute(index: Index, mapping: Mapping[Atom, Index]) -> Index:
    """Replaces atoms by indices, also inside divisions, minima and maxima."""

    @functools.cache
    def changed(atom: Atom) -> Index:
        if isinstance(atom, Compound):
            return BUILDERS[atom.function](replace_atoms(atom.left, changed), replace_atoms(atom.right, changed))
        return mapping.get(atom, atom)

    return replace_atoms(index, changed)


def dot(coordinates: Sequence[Index], strides: Sequence[Index]) -> Index:
    total: Index = 0
    for coordinate, stride in zip(coordinates, strides, strict=True):
        total += coordinate * stride
    return recombine(total)


def row_major_strides(sizes: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(product(list(sizes[dim + 1 :])) for dim in range(len(sizes)))


def flatten(coordinates: Sequence[Index], sizes: Sequence[Index]) -> Index:
    return dot(coordinates, row_major_strides(sizes))


def unflatten(position: Index, sizes: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of a position that is known to be in range."""
    coordinates = [floor_div(position, stride) for stride in row_major_strides(sizes)]
    outermost = next((dim for dim, size in enumerate(sizes) if size != 1), None)
    return [
        coordinate if dim == outermost else mod(coordinate, size)
        for dim, (coordinate, size) in enumerate(zip(coordinates, sizes, strict=True))
    ]


def extents(axes: Sequence[Var]) -> list[Index]:
    return [axis.extent for axis in axes]


def position(axes: Sequence[Var]) -> Index:
    """How many points of the loop nest come before the current one."""
    return flatten(axes, extents(axes))


def points(axes: Sequence[Var]) -> Index:
    return product(extents(axes))
