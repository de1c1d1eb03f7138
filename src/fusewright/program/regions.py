"""Which sizes a version or a case serves, and a search for those that none does."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir.algebra.index import Compound, Index, atoms, terms
from fusewright.program import sizes
from fusewright.program.signature import Signature
from fusewright.program.size_checks import Dimension
from fusewright.program.sizes import Condition, Symbols, all_hold

NO_LIMIT = 1 << 62
_TYPICAL_SIZE = 8
_SWEPT_VALUES = 512
_MOST_SAMPLES = 2048


@dataclass(frozen=True)
class Region:
    """The values of the signature's symbols that lie within `ranges` and meet `conditions`."""

    ranges: Mapping[str, tuple[int, int]]
    conditions: Sequence[Condition]

    @functools.cached_property
    def margin(self) -> Index:
        """Passes, as a `SizeCheck` does, for the sizes in the region."""
        ranges = (sizes.within(sizes.symbol(name), low, high) for name, (low, high) in self.ranges.items())
        return sizes.all_of([*ranges, *(each.margin for each in self.conditions)])

    def __contains__(self, symbols: Symbols) -> bool:
        is_within = all(low <= symbols[name] <= high for name, (low, high) in self.ranges.items())
        return is_within and all_hold(self.conditions, symbols)


def typical_sizes(signature: Signature) -> Symbols:
    """The example's sizes, but for those of 0 or 1, which would make for code that is slow at others."""
    return {
        name: each.example if each.example > 1 else max(min(_TYPICAL_SIZE, _highest(each)), each.low)
        for name, each in signature.dimensions.items()
    }


def _highest(dimension: Dimension) -> int:
    return NO_LIMIT if dimension.high is None else min(dimension.high, NO_LIMIT)


def uncovered(signature: Signature, regions: Sequence[Region]) -> Iterator[Symbols]:
    """Sizes that the signature admits and no region holds, one of each kind, with empty ones last.

    This samples, so a gap that only an odd combination of large sizes falls into can be missed.
    """
    typical = typical_sizes(signature)
    others = {name: _other_kinds(name, signature, typical, regions) for name in signature.dimensions}
    samples = (typical | changes for changes in itertools.islice(_combinations(others), _MOST_SAMPLES))
    missed = (each for each in samples if not any(each in region for region in regions))
    return (each for each in sorted(missed, key=lambda at: 0 in at.values()) if all_hold(signature.conditions, each))


def _combinations(choices: Mapping[str, Sequence[int]]) -> Iterator[Symbols]:
    """Each way to change some symbols, starting with those that change the fewest."""
    names = [name for name, values in choices.items() if values]
    for count in range(len(names) + 1):
        for chosen in itertools.combinations(names, count):
            for values in itertools.product(*(choices[name] for name in chosen)):
                yield dict(zip(chosen, values, strict=True))


class _Kind(NamedTuple):
    """All that tells one value of a symbol from another."""

    is_zero: bool
    is_one: bool
    in_ranges: tuple[bool, ...]
    answers: tuple[bool, ...]


def _other_kinds(name: str, signature: Signature, typical: Symbols, regions: Sequence[Region]) -> list[int]:
    """A value of the symbol for each kind but the typical value's."""
    dimension = signature.dimensions[name]
    smallest = {other: max(each.low, 1) for other, each in signature.dimensions.items()}
    ranges = {region.ranges[name] for region in regions if name in region.ranges}
    conditions = {each for region in regions for each in region.conditions if name in each.names}
    own = [each for each in signature.conditions if each.names == {name}]
    landmarks = {
        *(typical[name], _highest(dimension), *itertools.chain(*ranges)),
        *(number for each in conditions for number in _constants(each.margin)),
        *(1 << power for power in range(32)),
    }
    values = {each + step for each in landmarks for step in (-2, -1, 0, 1, 2)}
    values.update(range(dimension.low, dimension.low + (_SWEPT_VALUES if conditions or own else 1)))
    kinds: dict[_Kind, list[int]] = {}
    for value in sorted(values, key=lambda value: (abs(value - typical[name]), value)):
        if dimension.low <= value <= _highest(dimension):
            in_ranges = tuple(low <= value <= high for low, high in ranges)
            answers = tuple(each.holds(rest | {name: value}) for each in conditions for rest in (typical, smallest))
            kinds.setdefault(_Kind(value == 0, value == 1 and bool(conditions), in_ranges, answers), []).append(value)
    admitted = (next((value for value in kind if all_hold(own, {name: value})), None) for kind in kinds.values())
    return [value for value in admitted if value is not None and value != typical[name]]


def _constants(margin: Index) -> set[int]:
    parts = [
        margin,
        *(side for each in atoms(margin) if isinstance(each, Compound) for side in (each.left, each.right)),
    ]
    return {abs(number) for part in parts for number in terms(part).values()}
