"""Gathers a report from compiled graphs."""

from collections import Counter
from collections.abc import Sequence

from fusewright.cpu.codegen import KernelSource
from fusewright.demand.notes import PaddingRead, Reason, Skipped
from fusewright.gpu.codegen.generator import TritonSource
from fusewright.gpu.codegen.variants import typical_variant
from fusewright.gpu.device.binaries import binaries
from fusewright.gpu.targets import INTERPRETER, target_of
from fusewright.llvm.assemble import object_code
from fusewright.pipeline import Compilation
from fusewright.report.report import Fallback, KernelReport, Report, Rows
from fusewright.report.timeline import timeline_of
from fusewright.report.wording import counted

_SKIPPED_ROWS = {
    Reason.MASKED: "padding and other rows that a mask hides",
    Reason.UNREAD: "rows that are not read",
    Reason.NO_GRADIENT: "in backward, rows whose gradient is zero",
}


def _binaries(graph: Compilation) -> list[bytes]:
    """The machine code of each kernel of a graph.

    A GPU kernel's is for the sizes that it was traced with. Triton's interpreter has none.
    """
    code = [object_code(source.text, graph.target) for source in graph.kernels]
    named = graph.placement.stand_in if graph.placement else None
    if named == INTERPRETER:
        return code + [b""] * len(graph.gpu_kernels)
    jobs = [
        (each.function, typical_variant(each.function), named or target_of(each.device)) for each in graph.gpu_kernels
    ]
    return code + [binary.code for binary in binaries(jobs)]


def _skipped(note: Skipped) -> Rows:
    products = counted(note.products, "matrix product")
    return Rows(note.products, f"{_SKIPPED_ROWS[note.reason]} are skipped in {products}", note.origin)


def _not_skipped(note: PaddingRead) -> Rows:
    cause = "this result shows padded positions" if note.is_result else "this op reads padded positions"
    remedy = "multiplying the result by the mask" + ("" if note.is_result else ", before this op,")
    return Rows(0, f"padding is computed because {cause}; {remedy} would allow it to be skipped", note.origin)


def report_on(graphs: Sequence[Compilation]) -> Report:
    kernels: list[KernelReport] = []
    timelines = []
    for graph in graphs:
        # Names repeat from graph to graph, so a step knows its kernel by its place in the report.
        sources: list[KernelSource | TritonSource] = [*graph.kernels, *graph.gpu_kernels]
        numbers = {source.handle.name: number for number, source in enumerate(sources, len(kernels))}
        timeline = timeline_of(graph.host, numbers)
        timelines.append(timeline)
        launches = Counter(step.kernel for step in timeline.steps)
        for source, binary in zip(sources, _binaries(graph), strict=True):
            name = source.handle.name
            text = source.text
            ops = tuple(dict.fromkeys(origin.op for origin in source.origins))
            kernels.append(KernelReport(name, text, binary, ops, source.origins, launches[numbers[name]]))
    notes = [note for graph in graphs for note in graph.notes]
    return Report(
        kernels,
        [Fallback(call.origin.op, call.reason or "", call.origin) for graph in graphs for call in graph.fallbacks],
        "\n\n".join(timeline.text for timeline in timelines),
        max((timeline.arena_bytes for timeline in timelines), default=0),
        max((timeline.peak_live_bytes for timeline in timelines), default=0),
        tuple(timelines),
        skipped=[_skipped(note) for note in notes if isinstance(note, Skipped)],
        not_skipped=[_not_skipped(note) for note in notes if isinstance(note, PaddingRead)],
    )
