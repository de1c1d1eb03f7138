"""Symbolic sizes as values of a host function."""

from collections.abc import Iterable

from fusewright.cpu.builder import Builder
from fusewright.cpu.indices import emit_compound, emit_index
from fusewright.cpu.values import BOOL, Value
from fusewright.host.native.support import Support
from fusewright.host.native.words import Words
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Atom, Compound, Index


class SizeValues:
    """Each size is computed once, where it is first asked for. That must not be inside a branch."""

    def __init__(self, builder: Builder, support: Support) -> None:
        self._builder, self._support = builder, support
        self.known: dict[Index, Value] = {}

    def __call__(self, index: Index) -> Value:
        if isinstance(index, int):
            return self._builder.integer(index)
        if index not in self.known:
            self.known[index] = emit_index(self._builder, index, self._atom)
        return self.known[index]

    def _atom(self, atom: Atom) -> Value:
        if atom not in self.known:
            assert isinstance(atom, Compound), "a symbol is used before it is bound"
            self.known[atom] = emit_compound(self._builder, atom, self._atom)
        return self.known[atom]

    def highest(self, indices: Iterable[Index]) -> Value:
        distinct = list(dict.fromkeys(indices))
        highest = self._builder.integer(max((each for each in distinct if isinstance(each, int)), default=0))
        for index in distinct:
            if not isinstance(index, int):
                highest = self._builder.max(highest, self(index))
        return highest

    def fits(self, tensor: Value, buffer: Buffer) -> Value:
        """Whether a Python object is a plain tensor that is laid out as `buffer`."""
        dims = [self(each) for pair in zip(buffer.sizes, buffer.strides, strict=True) for each in pair]
        layout = Words.on_stack(self._builder, [self._support.dtype_code(buffer.dtype), len(buffer.sizes), *dims])
        return self._builder.call("fits", BOOL, tensor, layout.pointer)
