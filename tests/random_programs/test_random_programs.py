import ctypes
import signal
from unittest import mock

import pytest
import torch
from long_runs import FAILED, PASSED, Journal

from random_programs import guards
from random_programs.compare import check
from random_programs.generate import FAMILY, Program


@pytest.mark.parametrize("seed", [*range(80), *range(6 * FAMILY - 1, 26 * FAMILY, FAMILY)])
def test_random_program_matches_eager(seed):
    check(Program(seed))


def test_every_launch_is_guarded():
    with guards.guarded(), mock.patch.object(guards, "_run_fenced", wraps=guards._run_fenced) as fenced:
        torch.compile(lambda x: x.sin(), backend="fusewright")(torch.ones(5))
    assert [call.kwargs["at_end"] for call in fenced.call_args_list] == [True, False]


def test_a_read_one_byte_outside_is_recorded_as_a_crash(tmp_path):
    reads = {"first": (False, 0), "before": (False, -1), "last": (True, 9), "after": (True, 10)}
    journal = Journal(tmp_path / "journal")

    def work():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        for key in filter(journal.is_due, reads):
            journal.begin([key])
            memory = guards.Fenced(10, at_end=reads[key][0])
            ctypes.string_at(memory.address + reads[key][1], 1)
            journal.record([key], PASSED)

    journal.run(work)
    resumed = Journal(tmp_path / "journal")
    assert list(resumed.with_status(PASSED)) == ["first", "last"]
    assert list(resumed.with_status(FAILED)) == ["before", "after"]
