"""What the compiler made of a program. A report is plain data; what builds or draws one is imported on use."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fusewright.ir.origin import Origin
from fusewright.report.wording import counted

if TYPE_CHECKING:
    from rich.console import RenderableType

    from fusewright.cpu.codegen import KernelSource
    from fusewright.gpu.codegen.generator import TritonSource
    from fusewright.pipeline import Compilation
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
    op: str
    reason: str
    origin: Origin


@dataclass(frozen=True)
class GraphBreak:
    """Where Dynamo ended a graph or left a function to eager, and why in its own words."""

    reason: str
    origin: Origin


@dataclass(frozen=True)
class Report:
    """Covers every graph of a program. Graphs take turns in one arena, so sizes are the largest."""

    kernels: list[KernelReport]
    fallbacks: list[Fallback]
    host_ir: str = field(repr=False)
    arena_bytes: int
    peak_live_bytes: int
    _timelines: tuple[Timeline, ...] = field(default=(), repr=False)
    graph_breaks: list[GraphBreak] = field(default_factory=list)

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
        return "\n".join(lines)


def _binaries(graph: Compilation) -> list[bytes]:
    """A GPU kernel's is for the sizes that it was traced with. Triton's interpreter has none."""
    from fusewright.gpu.codegen.variants import typical_variant
    from fusewright.gpu.device.binaries import binaries
    from fusewright.gpu.targets import INTERPRETER, target_of
    from fusewright.llvm.assemble import object_code

    code = [object_code(source.text, graph.target) for source in graph.kernels]
    if (named := graph.placement and graph.placement.stand_in) == INTERPRETER:
        return code + [b""] * len(graph.gpu_kernels)
    jobs = [
        (each.function, typical_variant(each.function), named or target_of(each.device)) for each in graph.gpu_kernels
    ]
    return code + [binary.code for binary in binaries(jobs)]


def report_on(graphs: Sequence[Compilation]) -> Report:
    from fusewright.report.timeline import timeline_of

    kernels: list[KernelReport] = []
    timelines = []
    for graph in graphs:
        # Names repeat from graph to graph, so a step knows its kernel by its place in the report.
        sources: list[KernelSource | TritonSource] = [*graph.kernels, *graph.gpu_kernels]
        numbers = {source.handle.name: number for number, source in enumerate(sources, len(kernels))}
        timelines.append(timeline := timeline_of(graph.host, numbers))
        launches = Counter(step.kernel for step in timeline.steps)
        for source, binary in zip(sources, _binaries(graph), strict=True):
            name, text = source.handle.name, source.text
            ops = tuple(dict.fromkeys(origin.op for origin in source.origins))
            kernels.append(KernelReport(name, text, binary, ops, source.origins, launches[numbers[name]]))
    return Report(
        kernels,
        [Fallback(call.origin.op, call.reason or "", call.origin) for graph in graphs for call in graph.fallbacks],
        "\n\n".join(timeline.text for timeline in timelines),
        max((timeline.arena_bytes for timeline in timelines), default=0),
        max((timeline.peak_live_bytes for timeline in timelines), default=0),
        tuple(timelines),
    )
