"""Rows of A that are packed or transformed before they are multiplied, a block of MC at a time, into scratch.

With a block for each thread, each prepares the rows of its own tasks. With more, several would prepare the same
rows, so they share them. The host runs the kernel twice, with a wait between. First each thread prepares an equal
part of all rows, and block `n` goes into the scratch of thread `n`. Then any thread reads it from there.
"""

from collections.abc import Callable
from typing import NamedTuple

from fusewright.cpu.loops.emit import KernelFrame
from fusewright.llvm.ssa import BOOL, I8, Value


class RowRun(NamedTuple):
    """The rows from `first` to `stop` of a matrix of the batch. They lie in the `block` that starts at row `top`."""

    batch: Value
    matrix: Value  # its address, which is the same for all if A is broadcast
    first: Value
    stop: Value
    block: Value
    top: Value


class PreparedRows:
    """Finds each task's rows in scratch, and prepares them if they are not yet there.

    `room` is this thread's, for one block. `prepare` fills the place of a run, and `place_of` finds a row's.
    Unless it `may_share`, each thread prepares the rows of its own tasks however many there are.
    """

    def __init__(
        self,
        frame: KernelFrame,
        room: Value,
        place_of: Callable[[Value, Value], Value],
        prepare: Callable[[RowRun, Value], None],
        *,
        may_share: bool,
    ) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._room = room
        self._place_of = place_of
        self._prepare = prepare
        word = frame.take_sharing_word() if may_share else frame.builder.integer(0)
        self._pitch = frame.builder.max(word, -word)
        self.is_preparing = word < 0
        self._held = [frame.builder.variable(frame.builder.integer(-1)) for _ in ("matrix", "first", "stop")]

    def are_shared(self, blocks: Value) -> Value:
        return self._pitch.ne(0) & (self._frame.threads > blocks)

    def find(self, run: RowRun, are_shared: Value) -> Value:
        """Where the run lies, once it is prepared. A thread keeps its own while its tasks use the same rows."""
        builder = self._builder
        owners = self._room.advance(I8, (run.block - self._frame.thread) * self._pitch)
        place = builder.select(are_shared, self._place_of(owners, run.first - run.top), self._room)
        is_held = builder.constant(BOOL, True)
        for held, wanted in zip(self._held, (run.matrix, run.first, run.stop), strict=True):
            is_held &= held.value.eq(wanted)
            held.value = wanted
        with builder.when(self.is_preparing | ~(are_shared | is_held)):
            self._prepare(run, place)
        return place
