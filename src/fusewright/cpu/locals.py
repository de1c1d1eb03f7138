"""Gives a place in scratch to each of a kernel's locals that registers cannot hold."""

from collections.abc import Sequence

from fusewright.cpu.builder import CACHE_LINE
from fusewright.ir import arith, expr
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.kernel import Kernel


def place_locals(kernel: Kernel, tiles: Sequence[Buffer], rows: Index) -> tuple[dict[Buffer, Index], Index]:
    """The byte offsets, with room for so many `rows` side by side, and the bytes in all.

    A local takes the place of an equal one that is no longer read, so a chain of softmaxes needs no more than one does.
    """
    offsets: dict[Buffer, Index] = {}
    end: Index = 0
    holders: list[tuple[Buffer, range]] = []
    always = range(len(kernel.stages))
    for local, stages in (*_lifetimes(kernel).items(), *((tile, always) for tile in tiles)):
        finished = (each for each in holders if each[0].nbytes == local.nbytes and each[1].stop <= stages.start)
        if (old := next(finished, None)) is not None:
            holders.remove(old)
            offsets[local] = offsets[old[0]]
        else:
            offsets[local] = end
            end += arith.round_up(local.nbytes * rows, CACHE_LINE)
        holders.append((local, stages))
    return offsets, end


def _lifetimes(kernel: Kernel) -> dict[Buffer, range]:
    """The stages from writing to last reading, of the locals that vary within a row and are read in a later stage."""
    written = {each.buffer: number for number, stage in enumerate(kernel.stages) for each in stage.statements}
    last_read = {buffer: number for number, stage in enumerate(kernel.stages) for buffer, _ in expr.loads(stage.values)}
    return {
        buffer: range(start, last_read[buffer] + 1)
        for buffer, start in written.items()
        if buffer in kernel.locals and buffer.numel != 1 and last_read.get(buffer, start) > start
    }
