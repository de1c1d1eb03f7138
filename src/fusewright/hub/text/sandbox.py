"""Works on a stranger's chat template or schema in another process, which has limits on its time and memory."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

SECONDS = 3


class SandboxError(Exception):
    """A job has failed, or has passed a limit."""


class _Process:
    def __init__(self) -> None:
        # In a session of its own, it is spared the signals that a terminal sends. It ends when its input does.
        self._child = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sandboxed.py"), str(SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.parent = os.getpid()
        self.end = weakref.finalize(self, _end, self._child, self.parent)

    @property
    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self.end.alive and self._child.poll() is None

    def ask(self, line: str) -> bytes:
        """Its answer, which is no whole line if it has ended."""
        assert self._child.stdin is not None and self._child.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                self._child.stdin.write(f"{line}\n".encode())
                self._child.stdin.flush()
            return self._child.stdout.readline()
        except BaseException:
            self.end()  # or its answer would be taken for that to the next question
            raise


def _end(child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()


class Sandbox:
    """Runs the jobs of `sandboxed.py` one at a time. Its process starts at once, and again after a job has ended it."""

    def __init__(self) -> None:
        self._process = _Process()
        self._asking = threading.Lock()

    def run(self, job: str, *arguments: Any) -> Any:
        line = json.dumps([job, arguments])
        with self._asking:
            if not self._process.is_usable:
                self._process.end()
                self._process = _Process()
            reply = self._process.ask(line)
            if not reply.endswith(b"\n"):
                self._process.end()
                raise SandboxError(f"it did not finish within its limits of memory and of {SECONDS} seconds")
        answer = json.loads(reply)
        if "error" in answer:
            raise SandboxError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        with self._asking:
            self._process.end()
