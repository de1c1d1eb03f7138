"""Makes one useful message of a failed capture, and keeps PyTorch from printing its own accounts of it."""

import contextlib
import logging
import os
import re
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

_PACKAGE = Path(__file__).parents[2]
LIBRARY_FILES = tuple(f"{folder}{os.sep}" for folder in (torch.__path__[0], _PACKAGE / "capture", _PACKAGE / "program"))
ASKS_ABOUT_DATA = "data-dependent"
REFUSES_SIZES = "constraints violated"
_ADVICE = {
    ASKS_ABOUT_DATA: "Python control flow depends on a tensor's values. Write it with torch.where or torch.cond",
    REFUSES_SIZES: "The model does not allow the sizes in dynamic_shapes. Narrow them, or use Dim.AUTO",
    "dynamic_shapes": "Give dynamic_shapes one entry per argument, nested as the argument is",
    "unsupported input type": "Pass tensors and Python scalars in tuples, lists, dicts or registered dataclasses",
    "fake tensor in the exported": "Update a buffer itself, as in `self.n += 1`, and not its `.data`",
}
# What PyTorch appends to a message for its own developers: the graph, stack traces, and switches for more logs.
_APPENDIX = re.compile(r"^\s*(While executing|from user code|Developer debug|The following call|The error above)", re.M)
_ASIDE = re.compile(r"\s*(Hint:|Caused by:|consider using|For more|For extended|For C\+\+|If you suspect|$)")
_MOST_LINES = 10


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Surrounds tracing. Other threads keep their logs, and so does whoever asks for detail with `TORCH_LOGS`."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    with contextlib.ExitStack() as cleanup:
        for log in map(logging.getLogger, torch_private.TRACING_LOGS):
            log.addFilter(is_shown)
            cleanup.callback(log.removeFilter, is_shown)
        yield


def without_printed_graph() -> contextlib.AbstractContextManager[object]:
    """Surrounds `torch.export.export`, which on failing prints all that it has traced. No setting stops that."""
    return mock.patch(torch_private.GRAPH_PRINTER, lambda *_, **__: None)


def capture_error(error: Exception) -> CaptureError:
    """Says where the model failed, what to do, and then why. Raise it from `error`, which has the rest."""
    text = _APPENDIX.split(str(error), maxsplit=1)[0].strip()
    advice = next((f"{advice}. " for sign, advice in _ADVICE.items() if sign in text.lower()), "")
    frames = traceback.extract_tb(error.__traceback__)
    users = [each for each in frames if not each.filename.startswith((*LIBRARY_FILES, "<string>", "<eval_with_key>"))]
    where = f" at {users[-1].filename}:{users[-1].lineno}" if users else ""
    first, *others = text.split("\n")
    cause = "\n".join([first, *(line for line in others if not _ASIDE.match(line))][:_MOST_LINES])
    return CaptureError(
        f"cannot capture the model{where}. {advice}"
        f"{'Otherwise' if advice else 'Change it so that torch.export accepts it, or'} use "
        f'torch.compile(model, backend="fusewright"), which takes any program.\n{type(error).__name__}: {cause}'
    )


def first_line_of(error: BaseException) -> str:
    kind = "" if isinstance(error, CaptureError) else f"{type(error).__name__}: "
    return f"{kind}{error}".partition("\n")[0]
