"""Decides how much memory is set aside, when a call begins, for something whose size comes from data."""

from fusewright.host.ir import Allocate, HostProgram, used_values
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.ceilings import ceiling
from fusewright.ir.algebra.index import Index, Symbol, evaluate, hint, symbols
from fusewright.ir.buffer import Buffer

# A bound is worth reserving if it is this small, or within this factor of what the call is expected to use anyway.
_ALWAYS_RESERVED_BYTES = 16 << 20
_MOST_WASTE = 16
# The example may be far smaller than the calls, so a bound is also judged with each size this many times as large.
_LARGER_CALL = 64


class Reserves:
    """The bytes to plan for the sizes of one program."""

    def __init__(self, program: HostProgram) -> None:
        self.known = {binding.symbol for binding in program.bindings}
        self._program = program
        self._planned: dict[Index, Index | None] = {}
        self._largest: dict[int, int] = {}

    def __call__(self, nbytes: Index) -> Index | None:
        """A bound that is known when the call begins, or None if there is none that is worth reserving."""
        if nbytes not in self._planned:
            self._planned[nbytes] = nbytes if symbols(nbytes) <= self.known else self._bound(nbytes)
        return self._planned[nbytes]

    def taken_by(self, allocation: Allocate) -> Index:
        """The bytes of a buffer's place in the arena, or else of its own storage."""
        nbytes = allocation.buffer.nbytes
        most = self(nbytes) if allocation.is_in_arena else None
        return nbytes if most is None else most

    def _bound(self, nbytes: Index) -> Index | None:
        most = ceiling(nbytes, self.known)
        if most is None or not all(self._is_modest(most, nbytes, scale) for scale in (1, _LARGER_CALL)):
            return None
        # The checks that would keep it from being negative wait for the data.
        return arith.maximum(most, 0)

    def _is_modest(self, most: Index, nbytes: Index, scale: int) -> bool:
        usual = max(self._expected(nbytes, scale), self._largest_buffer(scale))
        return self._expected(most, scale) <= max(_ALWAYS_RESERVED_BYTES, _MOST_WASTE * usual)

    def _expected(self, index: Index, scale: int) -> int:
        """A typical value in a call that is `scale` times the example. A size whose hint is its bound grows with it."""

        def value(symbol: Symbol) -> int:
            if symbol in self.known:
                return symbol.hint * scale
            if symbol.high is not None and symbol.hint >= hint(symbol.high):
                return self._expected(symbol.high, scale)
            return symbol.hint

        return evaluate(index, {symbol: value(symbol) for symbol in symbols(index)})

    def _largest_buffer(self, scale: int) -> int:
        if scale not in self._largest:
            sizes = {each.nbytes for each in used_values(self._program) if isinstance(each, Buffer)}
            known = (each for each in sizes if symbols(each) <= self.known)
            self._largest[scale] = max((self._expected(each, scale) for each in known), default=0)
        return self._largest[scale]
