"""Runs many checks in a forked worker, so that a crash is recorded, and keeps a journal, so that a run can resume."""

import gc
import json
import os
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch

PASSED, EXCLUDED, FAILED = "passed", "excluded", "failed"
_RUNNING, _SUSPECT, _PENDING = "running", "suspect", "pending"
_MOST_CPU_SECONDS = 300
_ATTEMPTS_PER_WORKER = 400
_FINISHED, _TIRED = 0, 3


class LayoutError(AssertionError):
    """Values are right, but not strides or the sharing of storage."""


def excuses(traced_error, error):
    """Whether `aot_eager`'s error excuses the backend's. A wrong layout never excuses a wrong value."""
    return traced_error is not None and (isinstance(error, LayoutError) or not isinstance(traced_error, LayoutError))


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    return None


class Journal:
    """The latest outcome of each check, as a status and a note. With no path it lives in memory."""

    def __init__(self, path=None):
        self.path, self.outcomes = path and Path(path), {}
        self._read_to, self._attempts, self._is_worker = 0, 0, False
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            self.catch_up()

    def catch_up(self):
        with self.path.open() as file:
            file.seek(self._read_to)
            for keys, status, note in map(json.loads, file.readlines()):
                self.outcomes.update(dict.fromkeys(keys, (status, note)))
            self._read_to = file.tell()

    def record(self, keys, status, note=""):
        self.outcomes.update(dict.fromkeys(keys, (status, note)))
        if self.path and keys:
            with self.path.open("a") as file:
                file.write(json.dumps([keys, status, note]) + "\n")

    def with_status(self, *statuses):
        return {key: note for key, (status, note) in self.outcomes.items() if status in statuses}

    def is_due(self, key):
        return self.outcomes.get(key, (_PENDING,))[0] in (_PENDING, _SUSPECT)

    def is_suspect(self, key):
        """Whether it was one of several in a worker that crashed, and so must now run alone."""
        return self.outcomes.get(key, (_PENDING,))[0] == _SUSPECT

    def begin(self, keys, *, on_crash=FAILED):
        """Says what is about to run, and what a crash would mean."""
        self.record(keys, _RUNNING, on_crash)
        self._attempts += 1
        if self._is_worker:
            signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)

    def rest(self):
        """A point at which a worker may hand over to a fresh one, since PyTorch's tracing keeps memory."""
        if self._is_worker and self._attempts > _ATTEMPTS_PER_WORKER:
            sys.exit(_TIRED)

    def run(self, work, wanted=lambda key: True):
        """Calls `work` in one worker after another until it returns. Earlier failures are due again."""
        self.record([*filter(wanted, self.with_status(FAILED)), *self.with_status(_RUNNING)], _PENDING)
        while (code := self._in_worker(work)) != _FINISHED:
            self.catch_up()
            running = self.with_status(_RUNNING)
            if code == _TIRED:
                continue
            if code > 0 or not running or -code in (signal.SIGINT, signal.SIGTERM):
                raise SystemExit(f"the worker ended with status {code}")
            if len(running) > 1:
                self.record(list(running), _SUSPECT)
            else:
                self.record(list(running), *running.values(), f"crashed with {signal.Signals(-code).name}")
        self.catch_up()

    def _in_worker(self, work):
        sys.stdout.flush()
        if worker := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        code, self._is_worker = 1, True
        gc.set_threshold(100_000)
        try:
            work()
            code = _FINISHED
        except SystemExit as leaving:
            code = leaving.code
        except Exception:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code)

    def summary(self, wanted=lambda key: True):
        """Every failure, then the counts, with those of each kind of note."""
        done = {key: each for key, each in self.outcomes.items() if each[0] in (PASSED, EXCLUDED, FAILED)}
        done = {key: each for key, each in done.items() if wanted(key)}
        lines = [f"FAILED {key}: {note}" for key, (status, note) in done.items() if status == FAILED]
        lines.append(f"{len(done):,} ran")
        for status in (PASSED, EXCLUDED, FAILED):
            notes = Counter(note.partition(":")[0] for found, note in done.values() if found == status)
            lines.append(f"{notes.total():,} {status}")
            lines += [f"    {count:,} {note}" for note, count in notes.most_common() if note and status != FAILED]
        return "\n".join(lines)


def warm_up():
    """Pays for PyTorch's lazy imports once, before any worker is forked. Its thread pool would not survive that."""
    torch.set_num_threads(1)
    x = torch.ones(3, 4, requires_grad=True)
    torch.compile(lambda x: x.sin().sum(0), backend="fusewright", dynamic=True)(x).sum().backward()
    torch.compiler.reset()
    gc.collect()
    gc.freeze()
