"""What an integer micro-kernel is given: one group of some rows of activations, and of some columns of weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.ir.routines.quantised import PANEL, WORD_BYTES, WeightFormat
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import I32, U32, Type, Value

LINE_BYTES = PANEL * WORD_BYTES


@dataclass(frozen=True)
class Group:
    """The addresses of a group: each row's record, and the first line of each vector of `columns`.

    A micro-kernel calls `prefetch` once for each step.
    """

    builder: Builder
    weights: WeightFormat
    records: Sequence[Value]
    columns: Sequence[Value]
    prefetch: Callable[[Value, int], None] = lambda _step, _half: None

    @property
    def vector(self) -> Type:
        return I32.times(self.builder.target.lanes(32))

    def word(self, record: Value, number: Value | int) -> Value:
        """Loads one word of a record into every lane."""
        return self.builder.load(I32, record.advance(I32, number)).splat(self.vector.lanes)

    def line(self, step: Value, half: int) -> list[Value]:
        """The unsigned codes of a step, one in each byte. `step` counts within its half of the group."""
        is_narrow = self.weights.bits == 4
        line = step if is_narrow else step + half * self.weights.lines // 2
        words = [self.builder.load(self.vector, start.advance(I32, line * PANEL)) for start in self.columns]
        return [(each.to(U32) >> 4 * half).to(I32) & 0x0F0F0F0F for each in words] if is_narrow else words
