"""What the compiler made of a program. A report is plain data; what draws one is imported on use."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fusewright.ir.origin import Origin
from fusewright.quantisation.summary import WeightReport
from fusewright.report.wording import counted

if TYPE_CHECKING:
    from rich.console import RenderableType

    from fusewright.report.timeline import Timeline


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel. `origins` covers every place that launches it."""

    name: str
    source: str = field(repr=False)
    binary: bytes = field(repr=False)
    ops: tuple[str, ...]
    origins: tuple[Origin, ...]
    launches: int = 0  # none if it runs inside another kernel, or ahead of the call on frozen weights


@dataclass(frozen=True)
class Fallback:
    """One call of an op that runs through ATen, and why."""

    op: str
    reason: str
    origin: Origin


@dataclass(frozen=True)
class GraphBreak:
    """Where Dynamo ended a graph or left a function to eager, and why in its own words."""

    reason: str
    origin: Origin


@dataclass(frozen=True)
class Rows:
    """Rows that so many matrix products leave out, because of the op at `origin`.

    If they are none, it is padding that is computed because that op reads it.
    """

    products: int
    description: str
    origin: Origin


@dataclass(frozen=True)
class Report:
    """The kernels, fallbacks and memory of all graphs of a program.

    The graphs use one arena, one after another, so each size is that of the largest.
    """

    kernels: list[KernelReport]
    fallbacks: list[Fallback]
    host_ir: str = field(repr=False)
    arena_bytes: int
    peak_live_bytes: int
    _timelines: tuple[Timeline, ...] = field(default=(), repr=False)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    weights: list[WeightReport] = field(default_factory=list)  # those that `quantize` covers
    skipped: list[Rows] = field(default_factory=list)
    not_skipped: list[Rows] = field(default_factory=list)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one page that needs no other file and no network."""
        from fusewright.report.page import page

        Path(path).write_text(page(self), encoding="utf-8")

    def _repr_html_(self) -> str:
        from fusewright.report.page import notebook_cell

        return notebook_cell(self)

    def __rich__(self) -> RenderableType:
        from fusewright.report.terminal import tables

        return tables(self)

    @property
    def _headline(self) -> str:
        memory = f"an arena of {self.arena_bytes:,} bytes ({self.peak_live_bytes:,} live)"
        breaks = f", {counted(len(self.graph_breaks), 'graph break')}" if self.graph_breaks else ""
        return f"{counted(len(self.kernels), 'kernel')}, {memory}{breaks}"

    @property
    def _fallbacks_by_cause(self) -> dict[tuple[str, str], list[Origin]]:
        """The calls of each op and reason."""
        calls: dict[tuple[str, str], list[Origin]] = {}
        for fallback in self.fallbacks:
            calls.setdefault((fallback.op, fallback.reason), []).append(fallback.origin)
        return calls

    def __str__(self) -> str:
        lines = [self._headline]
        lines += [f"  {kernel.name}: {', '.join(kernel.ops)}" for kernel in self.kernels]
        lines += dict.fromkeys(f"  ATen runs {each.origin}: {each.reason}" for each in self.fallbacks)
        lines += [f"  {each.origin}: {each.reason}" for each in self.graph_breaks]
        lines += [f"  {each.origin}: {each.description}" for each in (*self.skipped, *self.not_skipped)]
        lines += [f"  {each}" for each in self.weights]
        return "\n".join(lines)
