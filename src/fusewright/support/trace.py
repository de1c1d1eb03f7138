"""TORCH_LOGS artifacts and FUSEWRIGHT_DUMP_DIR. Text is built only if something will receive it."""

import functools
import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from fusewright.support import torch_private
from fusewright.support.errors import OptionError

ARTIFACTS = ("ir_pre_fusion", "fusion", "ir_post_fusion", "kernel_code", "output_code", "perf_hints")
_graph_numbers = itertools.count()


@functools.cache
def loggers() -> dict[str, logging.Logger]:
    # A logger outside `torch` stays silent until it is registered and the handlers are set up again.
    torch_private.register_log("fusewright", "fusewright")
    by_name = {name: torch_private.get_artifact_logger("fusewright", name) for name in ARTIFACTS}
    torch_private.init_logs()
    return by_name


def _is_on(logger: logging.Logger) -> bool:
    return logger.propagate and logger.isEnabledFor(logging.DEBUG)


def is_watched() -> bool:
    """Whether any stage would go anywhere."""
    return bool(os.environ.get("FUSEWRIGHT_DUMP_DIR")) or any(map(_is_on, loggers().values()))


def _new_folder(root: Path) -> Path:
    rank = f"rank{dist.get_rank()}-" if dist.is_available() and dist.is_initialized() else ""
    # Process ids repeat, above all in containers.
    candidates = (root / f"{rank}{os.getpid()}-graph{number}" for number in _graph_numbers)
    folder = next(each for each in candidates if not each.exists())
    folder.mkdir(parents=True)
    return folder


class Trace:
    """Where the stages of one graph's compilation go."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        if root := os.environ.get("FUSEWRIGHT_DUMP_DIR"):
            try:
                self._folder = _new_folder(Path(root))
            except OSError as error:
                raise OptionError(f"cannot write to FUSEWRIGHT_DUMP_DIR={root}: {error.strerror}") from error

    def record_fallback(self, origin: object, reason: str | None) -> None:
        self.record("fallbacks.txt", "perf_hints", lambda: f"{origin} runs in ATen: {reason}")

    def record(self, file_name: str, artifact: str | None, text: Callable[[], str]) -> None:
        """Sends a stage's text to the log of `artifact` and to a file of the dump, whichever are on."""
        logger = loggers()[artifact] if artifact else None
        logged = logger is not None and _is_on(logger)
        if not logged and self._folder is None:
            return
        built = text()
        if logger is not None and logged:
            logger.debug("%s", built, stacklevel=2)
        if self._folder is not None:
            with (self._folder / file_name).open("a", encoding="utf-8") as file:
                print(built, file=file)
