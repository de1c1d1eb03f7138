"""Gives a place in scratch to each of a kernel's locals that registers cannot hold."""

import functools
from collections.abc import Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Kernel
from fusewright.llvm.builder import CACHE_LINE


def place_locals(kernel: Kernel, tiles: Sequence[Buffer], rows: Index) -> tuple[dict[Buffer, Index], Index]:
    """The byte offset of each local, with room for so many `rows` side by side, and the bytes in all.

    A local takes the place of one that is no longer read, so a chain of softmaxes needs no more than one does.
    """
    always = range(len(kernel.stages))
    lifetimes = _lifetimes(kernel) | dict.fromkeys(tiles, always)
    places: list[list[Buffer]] = []
    for local, stages in lifetimes.items():
        free = [place for place in places if lifetimes[place[-1]].stop <= stages.start]
        if free:
            min(free, key=lambda place: abs(hint(place[-1].nbytes - local.nbytes))).append(local)
        else:
            places.append([local])
    offsets: dict[Buffer, Index] = {}
    end: Index = 0
    for place in places:
        offsets |= dict.fromkeys(place, end)
        end += arith.round_up(functools.reduce(arith.maximum, (local.nbytes for local in place)) * rows, CACHE_LINE)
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
