"""A report as tables for a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from fusewright.ir.origin import Origin
from fusewright.observe.report import Report
from fusewright.observe.wording import places


def tables(report: Report) -> Group:
    kernels = _table("Kernel and its ops", "Launches")
    for kernel in report.kernels:
        kernels.add_row(*_row(kernel.name, ", ".join(kernel.ops), kernel.launches, kernel.origins))
    fallbacks = _table("Op in ATen and why", "Calls")
    for (op, reason), calls in report._fallbacks_by_cause.items():
        fallbacks.add_row(*_row(op, reason, len(calls), calls))
    filled = (Group("", table) for table in (kernels, fallbacks) if table.row_count)
    return Group(Text(report._headline, style="bold"), *filled)


def _table(subject: str, count: str) -> Table:
    columns = Column(subject, overflow="fold"), Column(count, justify="right"), Column("Source", overflow="fold")
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _row(name: str, detail: str, count: int, origins: Iterable[Origin]) -> tuple[Text, ...]:
    # A plain string would be read as markup.
    subject = Text.assemble((name, "cyan"), "\n", (detail, "dim"))
    return subject, Text(f"{count:,}"), Text(places(origins, separator="\n"))
