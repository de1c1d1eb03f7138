"""What the compiler made of a program."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusewright.cpu.assemble import object_code
from fusewright.host.plan import peak_live_bytes
from fusewright.host.printer import host_text
from fusewright.ir.index import hint
from fusewright.ir.origin import Origin
from fusewright.pipeline import Compilation


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel. `origins` covers every place that launches it."""

    name: str
    source: str = field(repr=False)
    binary: bytes = field(repr=False)
    ops: tuple[str, ...]
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Fallback:
    op: str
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

    def __str__(self) -> str:
        lines = [f"{len(self.kernels)} kernels, an arena of {self.arena_bytes:,} bytes ({self.peak_live_bytes:,} live)"]
        lines += [f"  {kernel.name}: {', '.join(kernel.ops)}" for kernel in self.kernels]
        lines += dict.fromkeys(f"  ATen runs {each.origin}: {each.reason}" for each in self.fallbacks)
        return "\n".join(lines)


def report_on(graphs: Sequence[Compilation]) -> Report:
    kernels = [
        KernelReport(
            source.handle.name,
            source.text,
            object_code(source.text, graph.target),
            tuple(dict.fromkeys(origin.op for origin in source.origins)),
            source.origins,
        )
        for graph in graphs
        for source in graph.kernels
    ]
    return Report(
        kernels,
        [Fallback(call.origin.op, call.reason or "", call.origin) for graph in graphs for call in graph.fallbacks],
        "\n\n".join(host_text(graph.host) for graph in graphs),
        max((hint(graph.host.arena_bytes) for graph in graphs), default=0),
        max((peak_live_bytes(graph.host) for graph in graphs), default=0),
    )
