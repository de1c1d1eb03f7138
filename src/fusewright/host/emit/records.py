"""Records of 64-bit words, which is all the structure that native host code has."""

from collections.abc import Sequence

from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import I64, PTR, Value


class Record:
    """A pointer to words. Indexing it emits a load or a store."""

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer
        self._builder = pointer.builder

    @classmethod
    def on_stack(cls, builder: Builder, values: Sequence[Value | int]) -> "Record":
        words = cls(builder.stack(I64, max(len(values), 1)))
        for number, value in enumerate(values):
            words[number] = value
        return words

    @classmethod
    def zeroed(cls, builder: Builder, count: Value) -> "Record":
        """A record of `count` zeros, on the stack until the function returns, and aligned to a cache line."""
        words = cls(builder.instruction(PTR, f"alloca i64, {count}, align 64"))
        with builder.loop(0, count) as number:
            words[number] = 0
        return words

    def place(self, number: Value | int) -> Value:
        """A pointer to one word."""
        return self.pointer.advance(I64, number if isinstance(number, Value) else int(number))

    def __getitem__(self, number: Value | int) -> Value:
        return self._builder.load(I64, self.place(number))

    def __setitem__(self, number: Value | int, value: Value | int) -> None:
        self._builder.store(self._builder.integer(value), self.place(number))

    def address(self, number: Value | int) -> Value:
        """Loads one word as a pointer."""
        return self._builder.load(PTR, self.place(number))
