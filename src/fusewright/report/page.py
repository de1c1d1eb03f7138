"""A report as HTML. The page runs no script, and its templates escape every value."""

import functools
import html
import itertools

import jinja2

from fusewright.report.excerpts import excerpts
from fusewright.report.picture import Picture
from fusewright.report.report import Report
from fusewright.report.wording import counted, places, size_text

_FRAME_STYLE = "width: 100%; height: 640px; border: 1px solid #8886; border-radius: 8px; resize: vertical"


def page(report: Report, *, in_notebook: bool = False) -> str:
    text = _template().render(report=report, in_notebook=in_notebook)
    # A file name that is not UTF-8 holds surrogates.
    return text.encode(errors="backslashreplace").decode()


def notebook_cell(report: Report) -> str:
    """The report as the output of a notebook's cell.

    A frame keeps styles and anchors apart, both ways. The headline is for viewers that remove frames.
    """
    document = html.escape(page(report, in_notebook=True))
    frame = f'<iframe title="Fusewright report" sandbox style="{_FRAME_STYLE}" srcdoc="{document}"></iframe>'
    return f"<p>{html.escape(report._headline)}</p>{frame}"


def _loops(source: str) -> str:
    """The comment that heads a kernel's source, without its markers."""
    if not source.startswith((";", "#")):
        return ""
    comment = itertools.takewhile(lambda line: line.startswith(source[0]), source.split("\n"))
    return "\n".join(line[1:].removeprefix(" ") for line in comment)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fusewright.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted, excerpts=excerpts, loops=_loops, picture=Picture, places=places, size=size_text
    )
    return environment.get_template("report.html")
