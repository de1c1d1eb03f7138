"""Renders a chat template, which may be a stranger's, in a process with limits on its time, memory and output."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusewright.hub.errors import RequestError

SECONDS = 3
MOST_BYTES = 1 << 30
MOST_ADDED_CHARACTERS = 1 << 20


class _Process:
    def __init__(self, source: str) -> None:
        # In a session of its own, it is spared the signals that a terminal sends. It ends when its input does.
        self._child = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("renderer.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.parent = os.getpid()
        self.end = weakref.finalize(self, _end, self._child, self.parent)
        limits = {"seconds": SECONDS, "bytes": MOST_BYTES, "characters": MOST_ADDED_CHARACTERS}
        self._unsent = json.dumps({"source": source, **limits}) + "\n"

    @property
    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self.end.alive and self._child.poll() is None

    def ask(self, line: str) -> bytes:
        """Its answer, which is no whole line if it has ended."""
        assert self._child.stdin is not None and self._child.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                self._child.stdin.write(f"{self._unsent}{line}\n".encode())
                self._child.stdin.flush()
            self._unsent = ""
            return self._child.stdout.readline()
        except BaseException:
            self.end()  # or its answer would be taken for that to the next question
            raise


def _end(child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()


class Sandbox:
    """A template, for any number of threads. Its process starts at once, and again after a template has ended it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._process = _Process(source)
        self._asking = threading.Lock()

    def render(self, variables: Mapping[str, Any]) -> str:
        line = json.dumps(variables)
        with self._asking:
            if not self._process.is_usable:
                self._process = _Process(self._source)
            reply = self._process.ask(line)
            if not reply.endswith(b"\n"):
                self._process.end()
                raise RequestError(f"the model's chat template did not finish within {SECONDS} seconds", "messages")
        answer = json.loads(reply)
        if "error" in answer:
            raise RequestError(f"the model's chat template fails on these messages: {answer['error']}", "messages")
        return str(answer["text"])

    def close(self) -> None:
        with self._asking:
            self._process.end()
