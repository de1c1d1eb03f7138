"""How evenly each model's launches divide among many threads. Computed from the shares, which run one at a time."""

import ctypes
import time
from array import array
from unittest import mock

import numpy as np

import fusewright
from benchmarks.harness import check_outputs
from benchmarks.report import SHARE, TIMES
from benchmarks.zoo import MODELS
from fusewright.ir.handle import signs_of_runs
from fusewright.runtime import threads
from fusewright.serving.program import instance_of

CONTENDERS = ("fusewright",)
THREAD_COUNTS = (16, 64)
ROUNDS = 5
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def _share_times(program, args, thread_count):
    """The results of a call on so many threads, and for each launch the seconds of each of its shares."""
    launches = []

    def launch(kernel, arguments, scratch, pitch, shares, shares_scratch):
        for sign in signs_of_runs(shares_scratch):
            run = _KERNEL(kernel)
            words = array("q", [*arguments, sign * pitch]).tobytes()
            times = []
            for share in range(shares):
                # Where it can, each share uses the scratch that this one core has in its cache.
                own = scratch + share * pitch * shares_scratch
                start = time.perf_counter()
                if status := run(words, own, share, shares):
                    return status
                times.append(time.perf_counter() - start)
            launches.append(times)
        return 0

    executable, arguments = instance_of(program).prepare(list(args))
    with mock.patch.multiple(threads, launch=launch, available=lambda _=None: thread_count):
        return executable.interpret(arguments, {}, None), launches


def _least_times(case, program, workload, thread_count):
    rounds = []
    for _ in range(ROUNDS):
        results, launches = _share_times(program, workload.args, thread_count)
        rounds.append(launches)
    check_outputs(f"{case} on {thread_count} threads", results, workload.model(*workload.args))
    return [np.min(each, axis=0) for each in zip(*rounds, strict=True)]


def run(settings, report):
    for case in settings.cases(MODELS) if settings.entrants(CONTENDERS) else ():
        workload = MODELS[case]()
        program = fusewright.compile(workload.model, workload.args)
        alone = sum(map(np.sum, _least_times(case, program, workload, 1)))
        for count in THREAD_COUNTS:
            launches = _least_times(case, program, workload, count)
            longest = sum(map(np.max, launches))
            total = sum(map(np.sum, launches))
            cells = {
                "load balance": SHARE.format(total / (count * longest)),
                "serial share": SHARE.format(sum(each[0] for each in launches if len(each) == 1) / longest),
                "added work": SHARE.format(total / alone - 1),
                "speed-up at most": TIMES.format(alone / longest),
            }
            report.row("Computed scaling", f"{case}, {count} threads", cells)
