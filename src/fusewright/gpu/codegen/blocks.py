"""Chooses a kernel's block sizes, once the sizes of a call are known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.gpu.coverage import ENOUGH_PROGRAMS, LONGEST_HELD_ROW
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp, Lookup, Symbol, Var, evaluate, terms

SymbolValues = dict[Symbol, int]

# Triton makes wide loads and stores only of addresses and sizes that it knows to be multiples of this.
UNIT = 16
# Lanes beyond the end of an axis count on for at most a block.
_NARROW_LIMIT = 2**31 - 2**20
_STREAMING_TILE = 1024
_SQUARE_TILE = 4096
_LOOP_BLOCK = 2048
_ADJACENT_ROWS = range(16, 65)
_THREADS = range(64, 513)
_ELEMENTS_PER_THREAD = 8


@dataclass(frozen=True)
class Blocks:
    """A program's tile: `rows` by one of `lengths`, for each inner axis."""

    rows: int
    lengths: tuple[int, ...]
    threads: int
    holds_rows: bool = False

    @property
    def elements(self) -> int:
        return self.rows * max(self.lengths, default=1)


@dataclass(frozen=True)
class Extents:
    """The sizes of a tiled kernel, from which a launch chooses its blocks. `spread` is a position in `lengths`."""

    rows: Index
    lengths: tuple[Index, ...]
    spread: int | None
    rows_are_adjacent: bool
    is_ragged: bool
    passes: int
    indices: tuple[Index, ...]

    def holds_rows(self, lengths: Sequence[int]) -> bool:
        """Whether a row stays in registers, so that memory is read once however many passes there are."""
        longest = LONGEST_HELD_ROW if self.passes > 1 else _LOOP_BLOCK
        if self.rows_are_adjacent:
            longest //= _ADJACENT_ROWS[0]
        walked = [length for number, length in enumerate(lengths) if number != self.spread]
        return not self.is_ragged and all(0 < length <= longest for length in walked)

    def blocks(self, sizes: SymbolValues) -> Blocks:
        """The heuristic's choice of tile and threads for a call of these sizes."""
        rows = evaluate(self.rows, sizes)
        lengths = [evaluate(each, sizes) for each in self.lengths]
        holds = self.holds_rows(lengths)
        if not self.rows_are_adjacent:
            tile = _STREAMING_TILE
            fewest_rows = 1
            longest = _LOOP_BLOCK if self.spread is None else _STREAMING_TILE
        else:
            wanted = _ADJACENT_ROWS[-1] if self.spread is not None else _power_below(rows // ENOUGH_PROGRAMS)
            tile = _SQUARE_TILE
            fewest_rows = min(_clamp(wanted, _ADJACENT_ROWS), _power_above(rows))
            longest = tile // fewest_rows
        inner = tuple(
            _power_above(length) if holds and number != self.spread else min(_power_above(length), longest)
            for number, length in enumerate(lengths)
        )
        width = max(inner, default=1)
        fewest_rows = min(fewest_rows, max(LONGEST_HELD_ROW // width, 1))
        # A small problem is better spread thinly than left to a few programs, but not below two elements a thread.
        sharing = max(_power_below(rows // ENOUGH_PROGRAMS), 2 * _THREADS[0] // width)
        height = min(max(min(tile // width, sharing), fewest_rows), _power_above(rows))
        return Blocks(height, inner, _clamp(height * width // _ELEMENTS_PER_THREAD, _THREADS), holds)

    def alternatives(self, blocks: Blocks) -> Iterator[Blocks]:
        """The neighbours of a choice, for autotuning."""
        tiles = [replace(blocks, rows=rows) for rows in (blocks.rows // 2, blocks.rows * 2, blocks.rows * 4) if rows]
        free = [not blocks.holds_rows or number == self.spread for number in range(len(self.lengths))]
        for factor in (0.5, 2) if any(free) else ():
            pairs = zip(blocks.lengths, free, strict=True)
            lengths = tuple(max(int(length * factor), 1) if is_free else length for length, is_free in pairs)
            tiles.append(replace(blocks, lengths=lengths))
        tiles += [replace(blocks, threads=threads) for threads in (blocks.threads // 2, blocks.threads * 2)]
        return (each for each in tiles if each.threads in _THREADS and each.elements <= LONGEST_HELD_ROW)

    def programs(self, blocks: Blocks, sizes: SymbolValues) -> int:
        """The size of the launch grid."""
        count = -(-evaluate(self.rows, sizes) // blocks.rows)
        if self.spread is None:
            return count
        # Other stages run even if the spread axis is empty.
        return count * max(-(-evaluate(self.lengths[self.spread], sizes) // blocks.lengths[self.spread]), 1)

    def is_wide(self, sizes: SymbolValues) -> bool:
        """Whether some index, or a step towards one, may not fit 32 bits."""
        reach = _Reach(sizes)
        for index in self.indices:
            reach.of(index)
        return reach.largest >= _NARROW_LIMIT


class _Reach:
    """Bounds the magnitudes of indices, and remembers the largest."""

    def __init__(self, sizes: Mapping[Symbol, int]) -> None:
        self.largest = 0
        self._atoms: dict[Atom, int] = {symbol: abs(size) for symbol, size in sizes.items()}
        self._sizes = dict(sizes)

    def of(self, index: Index) -> int:
        total = 0
        for monomial, factor in terms(index).items():
            self.largest = max(self.largest, abs(factor))
            for atom in monomial:
                factor *= self._atom(atom)
            total += abs(factor)
        self.largest = max(self.largest, total)
        return total

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            if isinstance(atom, Compound):
                self._atoms[atom] = self._compound(atom)
            else:
                assert isinstance(atom, Var | Lookup)
                self._atoms[atom] = self.of(atom.extent if isinstance(atom, Var) else atom.bound)
        return self._atoms[atom]

    def _compound(self, atom: Compound) -> int:
        left, right = self.of(atom.left), self.of(atom.right)
        if atom.function is not IndexOp.FLOOR_DIV:
            return right if atom.function is IndexOp.MOD else max(left, right)
        is_fixed = isinstance(atom.right, int) or not atom.right.variables
        return left // max(evaluate(atom.right, self._sizes), 1) + 1 if is_fixed else left


def _power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _power_below(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def _clamp(number: int, allowed: range) -> int:
    return min(max(number, allowed[0]), allowed[-1])
