"""Which sizes a version serves, and a search for those that no version does."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusewright.program import formulas
from fusewright.program.signature import Dimension, Signature, Symbols

NO_LIMIT = 1 << 62
_TYPICAL_SIZE = 8
_SWEPT_VALUES = 512
_MOST_SAMPLES = 2048


@dataclass(frozen=True)
class Region:
    """The values of the signature's symbols that lie within `ranges` and meet `conditions`."""

    ranges: Mapping[str, tuple[int, int]]
    conditions: Sequence[str]

    def __contains__(self, symbols: Symbols) -> bool:
        within = all(low <= symbols[name] <= high for name, (low, high) in self.ranges.items())
        return within and _all_hold(self.conditions, symbols)


def _all_hold(conditions: Sequence[str], symbols: Symbols) -> bool:
    return all(formulas.evaluate(condition, symbols) for condition in conditions)


def typical_sizes(signature: Signature) -> Symbols:
    """The example's, unless that is 0 or 1, which would make for code that is slow at other sizes."""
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
    return (each for each in sorted(missed, key=lambda at: 0 in at.values()) if _all_hold(signature.conditions, each))


def _combinations(choices: Mapping[str, Sequence[int]]) -> Iterator[Symbols]:
    """Those that involve the fewest symbols come first."""
    names = [name for name, values in choices.items() if values]
    for count in range(len(names) + 1):
        for chosen in itertools.combinations(names, count):
            for values in itertools.product(*(choices[name] for name in chosen)):
                yield dict(zip(chosen, values, strict=True))


def _other_kinds(name: str, signature: Signature, typical: Symbols, regions: Sequence[Region]) -> list[int]:
    """A value of each kind but the typical one. Values are of one kind if no range or condition tells them apart."""
    dimension = signature.dimensions[name]
    smallest = {other: max(each.low, 1) for other, each in signature.dimensions.items()}
    ranges = {region.ranges[name] for region in regions}
    conditions = {each for region in regions for each in region.conditions if name in formulas.names_in(each)}
    landmarks = {
        *(typical[name], _highest(dimension), *itertools.chain(*ranges)),
        *(int(number) for each in conditions for number in re.findall(r"\b\d+\b", each)),
        *(1 << power for power in range(32)),
    }
    values = {each + step for each in landmarks for step in (-1, 0, 1)}
    own = [each for each in signature.conditions if formulas.names_in(each) == {name}]
    values.update(range(dimension.low, dimension.low + (_SWEPT_VALUES if conditions or own else 1)))
    kinds: dict[tuple[bool, ...], list[int]] = {}
    for value in sorted(values, key=lambda value: (abs(value - typical[name]), value)):
        if dimension.low <= value <= _highest(dimension):
            answers = [_all_hold([each], rest | {name: value}) for each in conditions for rest in (typical, smallest)]
            kind = value == 0, *(low <= value <= high for low, high in ranges), *answers
            kinds.setdefault(kind, []).append(value)
    admitted = (next((value for value in kind if _all_hold(own, {name: value})), None) for kind in kinds.values())
    return [value for value in admitted if value is not None and value != typical[name]]
