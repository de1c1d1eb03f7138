"""Collects Dynamo's graph breaks. Only its log has them all: no backend hears of a function that is left to eager."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from fusewright.ir.origin import Origin
from fusewright.report.report import GraphBreak
from fusewright.support import torch_private
from fusewright.support.trace import loggers

_CAUSE = re.compile(r"^(?:Graph Break Reason: )?(.+)\n  Explanation: (.+)", re.MULTILINE)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_STACK_HEADING = re.compile("User code traceback:|in the following user code:")
_LIBRARIES = (torch.__path__[0], str(Path(__file__).parents[1]))


@contextlib.contextmanager
def collecting_graph_breaks() -> Iterator[list[GraphBreak]]:
    """Collects this thread's graph breaks, each once. The log prints them only if it did before."""
    loggers()  # the first call sets up all of PyTorch's logs anew
    found: list[GraphBreak] = []
    log = torch_private.graph_break_log
    thread = threading.get_ident()
    level = log.level
    is_shown = log.isEnabledFor(logging.DEBUG)

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            graph_break = _graph_break(record)
            if graph_break not in found:
                found.append(graph_break)
        torch_private.logged_graph_breaks.reset()  # or a break that comes again is logged without its lines
        return bool(is_shown)

    torch_private.logged_graph_breaks.reset()
    log.setLevel(logging.DEBUG)
    log.filters.insert(0, note)
    try:
        yield found
    finally:
        log.removeFilter(note)
        log.setLevel(level)


def _graph_break(record: logging.LogRecord) -> GraphBreak:
    sections = _STACK_HEADING.split(record.getMessage())
    text = sections[0]
    stack = sections[-1]
    if record.exc_info:
        text = str(record.exc_info[1])
    cause = _CAUSE.search(text)
    reason = f"{cause[1].rstrip('.')}. {cause[2]}" if cause else text.rpartition("Reason: ")[2].strip().split("\n")[0]
    frames = _FRAME.findall(stack)
    frames = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    file, line = frames[-1] if frames else ("", 0)
    return GraphBreak(reason.strip(), Origin("graph break", file, int(line)))
