"""A scheduled kernel: the tree of loops that the emitter writes out."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Statement, largest_points
from fusewright.ir.printer import Printer, indent


@dataclass(frozen=True)
class Prefetch:
    """A place that a later point will read, which need not exist, and the level of cache to bring it to."""

    buffer: Buffer
    index: Index
    level: int
    points_per_element: int = 1  # more than 1 for one of several streams, which advance that much more slowly


@dataclass(frozen=True)
class Statements:
    statements: tuple[Statement, ...]
    prefetched: tuple[Prefetch, ...] = ()


@dataclass(frozen=True)
class AxisLoop:
    """A loop that takes `lanes` points at a time. `streamed` stores go past the caches."""

    axis: Var
    body: tuple[Node, ...]
    lanes: int = 1
    streamed: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class Shared:
    """A parallel loop, in which each thread takes one run of the points."""

    axes: tuple[Var, ...]
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Reduction:
    """The scope of some accumulators, each lane of which takes about `terms` values."""

    statements: tuple[Statement, ...]
    body: tuple[Node, ...]
    lanes: int
    terms: Index


@dataclass(frozen=True)
class Transpose:
    """`tile[row * pitch + column] = source[start + row + column * stride]`."""

    tile: Buffer
    pitch: int
    source: Buffer
    start: Index
    stride: Index
    rows: Index
    columns: Index


@dataclass(frozen=True)
class TransposingLoop:
    """Loops over the rows and columns of a tile that is never stored: the body gets its lines from registers."""

    transpose: Transpose
    row: Var
    column: Var
    body: tuple[Node, ...]


Node: TypeAlias = Statements | AxisLoop | Shared | Reduction | Transpose | TransposingLoop


@dataclass(frozen=True)
class Schedule:
    body: tuple[Node, ...]
    locals: frozenset[Buffer]  # the kernel's, or copies of them
    scratch: dict[Buffer, Index]  # the byte offset of each local that registers cannot hold
    scratch_bytes: Index
    rows_per_vector: Index  # other than 1 when lanes are rows, which interleaves them in the locals

    @property
    def tasks(self) -> Index:
        """The most threads that could have something to do, or 0 if nothing is shared."""
        counts = [largest_points(node.axes) for node in descendants(self.body) if isinstance(node, Shared)]
        return functools.reduce(arith.maximum, counts or [0])


@dataclass(frozen=True)
class Variant:
    """One of a kernel's schedules. `applies` is 1 for the sizes that it runs at, and 0 for all others."""

    applies: Index
    schedule: Schedule


def descendants(body: tuple[Node, ...]) -> Iterator[Node]:
    for node in body:
        yield node
        if isinstance(node, AxisLoop | Shared | Reduction | TransposingLoop):
            yield from descendants(node.body)


def variant_lines(variants: Sequence[Variant], printer: Printer) -> list[str]:
    lines = []
    for each in variants:
        body = loop_lines(each.schedule.body, printer)
        lines += body if each.applies == 1 else [f"if {printer.index(each.applies)}:", *indent(body)]
    return lines


def loop_lines(body: tuple[Node, ...], printer: Printer) -> list[str]:
    lines = []
    for node in body:
        match node:
            case Statements():
                lines += printer.statements(node.statements)
            case Reduction():
                lines += loop_lines(node.body, printer)
            case Shared():
                lines += [f"parallel {printer.header(node.axes)}", *indent(loop_lines(node.body, printer))]
            case AxisLoop():
                kind = ("streaming " if node.streamed else "") + (f"vector<{node.lanes}> " if node.lanes > 1 else "")
                lines += [kind + printer.header([node.axis]), *indent(loop_lines(node.body, printer))]
            case TransposingLoop():
                header = f"in registers {printer.header([node.row, node.column])}"
                lines += [*loop_lines((node.transpose,), printer), header, *indent(loop_lines(node.body, printer))]
            case Transpose():
                source = f"{printer.buffer_name(node.source)}[{printer.index(node.start)}:]"
                shape = printer.indices([node.stride, node.rows, node.columns])
                lines.append(f"{printer.buffer_name(node.tile)} = transpose({source}, {shape})")
    return lines
