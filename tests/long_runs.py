"""Runs many checks in forked workers, so that a crash is recorded, and keeps a journal, so that a run can resume."""

import contextlib
import gc
import hashlib
import importlib.metadata
import json
import logging
import multiprocessing.connection
import os
import resource
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

import fusewright
from fusewright.support import disk_cache

PASSED, NOT_COMPILED, EXCLUDED, FAILED = OUTCOMES = "passed", "never reached the compiler", "excluded", "failed"
# PyTorch fails in the same way without us. That is a failure unless `Journal.exclude_known_faults` finds it listed.
SHARED = "shared"
_RUNNING, _SUSPECT, _PENDING = "running", "suspect", "pending"
_MOST_CPU_SECONDS = 300
_MOST_KIB_PER_WORKER = 2 << 20
_FINISHED, _TIRED = 0, 3
_TESTS = Path(__file__).parent


def fingerprint(*folders):
    """Changes with the code in the folders and with the libraries' versions.

    Pytest's files and the lists of known faults are left out: the lists are applied when a journal is read.
    """
    versions = [torch.__version__, *map(importlib.metadata.version, ("llvmlite", "transformers"))]
    digest = hashlib.sha256(repr([*versions, os.environ.get("FUSEWRIGHT_TARGET")]).encode())
    for folder in folders:
        for path in sorted(folder.rglob("*.py")) if folder.is_dir() else [folder]:
            if not path.name.startswith(("test_", "known_faults")):
                digest.update(repr((str(path.relative_to(folder)), path.read_bytes())).encode())
    return digest.hexdigest()[:12]


def add_options(parser, suite):
    parser.add_argument("--jobs", type=int, default=1, help="how many workers share the run")
    parser.add_argument("--journals", type=Path, default=_TESTS.parent / "build", help="the folder for journals")
    parser.add_argument("--summary", action="store_true", help="run nothing, and print what the journal holds")
    parser.set_defaults(suite=suite)


def journal_for(options):
    """The journal of the code as it is now, committed or not."""
    harness = _TESTS / options.suite, _TESTS / "long_runs.py", _TESTS / "differences.py"
    code = fingerprint(Path(fusewright.__file__).parent, *harness)
    return Journal(options.journals / f"{options.suite}-{code}.jsonl")


class Journal:
    """The latest outcome of each check, as a status and a note. With no path it lives in memory.

    The note of a pass is a list of remarks, which the summary counts.
    """

    def __init__(self, path=None):
        self.path, self.outcomes = path and Path(path), {}
        self._crashed_batches = []
        self._read_to, self._is_worker, self._most_kib = 0, False, 0
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            self._catch_up()

    def _catch_up(self):
        with self.path.open("rb") as file:
            file.seek(self._read_to)
            whole_lines = file.read().rpartition(b"\n")  # another worker may be writing the last
        self._read_to += len(whole_lines[0] + whole_lines[1])
        for keys, status, note in map(json.loads, whole_lines[0].splitlines()):
            self.outcomes.update(dict.fromkeys(keys, (status, note)))
            if status == _SUSPECT:
                self._crashed_batches.append((keys, note))

    def record(self, keys, status, note=""):
        self.outcomes.update(dict.fromkeys(keys, (status, note)))
        if self.path and keys:
            with self.path.open("ab", buffering=0) as file:
                file.write(json.dumps([keys, status, note]).encode() + b"\n")

    def with_status(self, *statuses):
        return {key: note for key, (status, note) in self.outcomes.items() if status in statuses}

    def status(self, key):
        return self.outcomes.get(key, (_PENDING,))[0]

    def is_due(self, key):
        return self.status(key) in (_PENDING, _SUSPECT)

    def is_suspect(self, key):
        """Whether it was one of several in a worker that crashed, and so must now run alone."""
        return self.status(key) == _SUSPECT

    def begin(self, keys, *, on_crash=FAILED):
        """Says what is about to run, and what a crash would mean. It stays a worker's until it has an outcome."""
        self.record(keys, _RUNNING, [os.getpid(), on_crash])
        self._restart_clock()

    def postpone(self, keys):
        """They will begin one at a time, so a crash meanwhile says nothing of the rest."""
        self.record(keys, _PENDING)

    @contextlib.contextmanager
    def blaming(self):
        """Meanwhile PyTorch runs without us, on failures that are already on record. A crash leaves them so."""
        marker = [f"blame in {os.getpid()}"]
        self.begin(marker, on_crash=_PENDING)
        yield
        self.postpone(marker)

    def _restart_clock(self):
        if self._is_worker:
            signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)

    def rest(self):
        """A point at which a worker may hand over to a fresh one, since PyTorch's tracing keeps memory."""
        if self._is_worker and resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > self._most_kib:
            sys.exit(_TIRED)

    def run(self, work, jobs=1):
        """Calls `work(share)` for each share below `jobs`, in one worker after another until it returns."""
        self.record(list(self.with_status(_RUNNING)), _PENDING)
        workers = {self._start(work, share): share for share in range(jobs)}
        try:
            while workers:
                ended = multiprocessing.connection.wait([each.sentinel for each in workers])
                for worker in [each for each in workers if each.sentinel in ended]:
                    worker.join()
                    share = workers.pop(worker)
                    self._catch_up()
                    if worker.exitcode not in (_FINISHED, _TIRED):
                        self._record_crash(worker)
                    if worker.exitcode != _FINISHED:
                        workers[self._start(work, share)] = share
        finally:
            for worker in workers:
                worker.terminate()
                worker.join()
        self._fail_batches_that_crashed_only_together()

    def _start(self, work, share):
        def main():
            self._is_worker = True
            self._most_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + _MOST_KIB_PER_WORKER
            gc.set_threshold(100_000)
            work(share)

        worker = multiprocessing.get_context("fork").Process(target=main)
        worker.start()
        return worker

    def _record_crash(self, worker):
        running = {key: on_crash for key, (pid, on_crash) in self.with_status(_RUNNING).items() if pid == worker.pid}
        if worker.exitcode > 0 or not running or -worker.exitcode in (signal.SIGINT, signal.SIGTERM):
            raise SystemExit(f"a worker ended with status {worker.exitcode}, so the run is not complete")
        note = f"crashed with {signal.Signals(-worker.exitcode).name}"
        self.record(list(running), _SUSPECT if len(running) > 1 else next(iter(running.values())), note)

    def _fail_batches_that_crashed_only_together(self):
        for keys, note in self._crashed_batches:
            has_culprit = any(self.outcomes[key][1] == note for key in keys)
            if not has_culprit and not any(map(self.is_due, keys)):
                innocent = [key for key in keys if self.status(key) != FAILED]
                self.record(innocent, FAILED, f"{note}, but only in one graph with {', '.join(keys)}")

    def exclude_known_faults(self, reason_for):
        """Settles each SHARED failure, in memory: `reason_for(key, note)` names a known fault, or gives None."""
        for key, note in self.with_status(SHARED).items():
            reason = reason_for(key, note)
            unknown = f"PyTorch fails alike without us, but the fault is not a known one: {note}"
            self.outcomes[key] = (EXCLUDED, reason) if reason else (FAILED, unknown)

    def is_clean(self, keys):
        """Whether none of them failed or is still to run."""
        return all(self.status(key) in (PASSED, NOT_COMPILED, EXCLUDED) for key in keys)

    def summary(self, wanted=lambda key: True):
        """Every failure, then the counts, with those of each remark and of each reason for an exclusion."""
        done = {key: each for key, each in self.outcomes.items() if each[0] in OUTCOMES and wanted(key)}
        lines = [f"FAILED {key}: {note}" for key, (status, note) in done.items() if status == FAILED]
        lines.append(f"{len(done):,} ran")
        for status in OUTCOMES:
            notes = [note for found, note in done.values() if found == status]
            lines.append(f"{len(notes):,} {status}")
            if status in (PASSED, EXCLUDED):
                remarks = Counter(each for note in notes for each in (note if status == PASSED else [note]))
                lines += [f"    {count:,} {remark}" for remark, count in remarks.most_common()]
        return "\n".join(lines)


def prepare_process():
    """Turns off what checks nothing, and pays for PyTorch's lazy imports once, before any worker is forked."""
    logging.disable(logging.CRITICAL)
    mock.patch.object(disk_cache, "folder", lambda: None).start()
    torch.set_num_threads(1)  # the pool would not survive a fork
    x = torch.ones(3, 4, requires_grad=True)
    torch.compile(lambda x: x.sin().sum(0), backend="fusewright", dynamic=True)(x).sum().backward()
    torch.compiler.reset()
    gc.collect()
    gc.freeze()
