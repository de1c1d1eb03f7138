"""A report as tables for a terminal."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from fusewright.ir.origin import Origin
from fusewright.report.report import Report
from fusewright.report.wording import places, size_text

_STYLE: dict[str, Any] = {"box": box.SIMPLE_HEAD, "show_edge": False, "pad_edge": False}


def tables(report: Report) -> Group:
    kernels = _table("Kernel and its ops", "Launches")
    for kernel in report.kernels:
        kernels.add_row(*_row(kernel.name, ", ".join(kernel.ops), kernel.launches, kernel.origins))
    fallbacks = _table("Op in ATen and why", "Calls")
    for (op, reason), calls in report._fallbacks_by_cause.items():
        fallbacks.add_row(*_row(op, reason, len(calls), calls))
    breaks = _table("Graph break and why")
    for each in report.graph_breaks:
        breaks.add_row(Text(each.reason), Text(places([each.origin])))
    rows = _table("Rows that are skipped, or not, and why")
    for note in (*report.skipped, *report.not_skipped):
        rows.add_row(_subject(note.origin.op, note.description), Text(places([note.origin])))
    numbers = (Column(name, justify="right") for name in ("Size", "Error"))
    weights = Table(Column("Weight", overflow="fold"), "Format", *numbers, **_STYLE)
    for weight in report.weights:
        name = Text.assemble(weight.name, (f"\nkept wide: {weight.reason}" if weight.reason else "", "dim"))
        weights.add_row(name, *map(Text, (weight.format, size_text(weight.bytes), f"{weight.error:.2%}")))
    filled = (Group("", table) for table in (kernels, fallbacks, breaks, rows, weights) if table.row_count)
    return Group(Text(report._headline, style="bold"), *filled)


def _table(subject: str, *counts: str) -> Table:
    numbers = (Column(count, justify="right") for count in counts)
    columns = Column(subject, overflow="fold"), *numbers, Column("Source", overflow="fold")
    return Table(*columns, **_STYLE)


def _subject(name: str, detail: str) -> Text:
    # A plain string would be read as markup.
    return Text.assemble((name, "cyan"), "\n", (detail, "dim"))


def _row(name: str, detail: str, count: int, origins: Iterable[Origin]) -> tuple[Text, ...]:
    return _subject(name, detail), Text(f"{count:,}"), Text(places(origins, separator="\n"))
