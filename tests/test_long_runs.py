"""The journal must keep every failure, and forget every pass when the code changes."""

import ctypes
import os
import signal

import pytest
from long_runs import EXCLUDED, FAILED, PASSED, SHARED, Journal, fingerprint
from random_programs.guards import Fenced


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def statuses(path, keys):
    return list(map(Journal(path).status, keys))


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_read_one_byte_outside_is_recorded_as_a_crash(tmp_path, jobs):
    reads = {"first": (False, 0), "before": (False, -1), "last": (True, 9), "after": (True, 10)}
    journal = Journal(tmp_path / "journal")

    def work(share):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        for key in filter(journal.is_due, list(reads)[share::jobs]):
            journal.begin([key])
            memory = Fenced(10, at_end=reads[key][0])
            ctypes.string_at(memory.address + reads[key][1], 1)
            journal.record([key], PASSED, [])

    journal.run(work, jobs)
    assert statuses(journal.path, reads) == [PASSED, FAILED, PASSED, FAILED]


@pytest.mark.parametrize(("culprits", "expected"), [("a", [FAILED, PASSED]), ("ab", [FAILED, FAILED])])
def test_a_crash_in_a_batch_is_pinned_on_its_culprit_or_else_on_all(tmp_path, culprits, expected):
    journal = Journal(tmp_path / "journal")

    def work(_):
        for batch in [[key] for key in "ab" if journal.is_suspect(key)] or [list(filter(journal.is_due, "ab"))]:
            journal.begin(batch)
            if {*culprits} <= {*batch}:
                crash()
            journal.record(batch, PASSED, [])

    journal.run(work)
    assert statuses(journal.path, "ab") == expected


def test_a_crash_while_blaming_leaves_the_failure(tmp_path):
    journal = Journal(tmp_path / "journal")

    def work(_):
        if journal.is_due("a"):
            journal.record(["a"], FAILED, "wrong")
            with journal.blaming():
                crash()

    journal.run(work)
    journal.run(work)
    assert journal.summary().startswith("FAILED a: wrong\n1 ran")


def test_a_run_is_clean_only_if_all_ran_and_every_shared_failure_is_known():
    journal = Journal()
    journal.record(["known", "new"], SHARED, "wrong")
    assert not journal.is_clean(["known"])
    journal.exclude_known_faults(lambda key, _: {"known": "a reason"}.get(key))
    assert [journal.status("known"), journal.status("new")] == [EXCLUDED, FAILED]
    assert [journal.is_clean([key]) for key in ("known", "new", "never ran")] == [True, False, False]


def test_the_fingerprint_follows_code_and_pytorch_but_not_prose(tmp_path, monkeypatch):
    (source := tmp_path / "pass.py").write_text("x = 1")
    first = fingerprint(tmp_path)
    (tmp_path / "notes.md").write_text("prose")
    assert fingerprint(tmp_path) == first
    source.write_text("x = 2")
    second = fingerprint(tmp_path)
    monkeypatch.setattr("torch.__version__", "1.0")
    assert len({first, second, fingerprint(tmp_path)}) == 3
