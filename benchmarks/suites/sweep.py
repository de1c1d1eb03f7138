"""Single ops at drawn shapes, strides and values, against eager: a search for cliffs."""

from functools import partial

import torch

import fusewright
from benchmarks.compilers import prepare_calls
from benchmarks.harness import race, speedup
from benchmarks.report import TIMES, durations, show
from benchmarks.swept_cases import CASES

CONTENDERS = ("eager", "fusewright")
SECONDS_PER_CASE = 0.25


def _calls(case):
    if case.example is None:
        return prepare_calls(CONTENDERS, lambda *args: case.function(*args), case.args)
    sizes = tuple(dict.fromkeys(range(each.dim()), torch.export.Dim.AUTO) for each in case.example)
    program = fusewright.compile(case.function, case.example, dynamic_shapes=sizes)
    return {"eager": partial(case.function, *case.args), "fusewright": partial(program, *case.args)}


def run(settings, report):
    speedups = {}
    for name in settings.cases(CASES) if "fusewright" in settings.entrants(CONTENDERS) else ():
        case = CASES[name]()
        times = race(_calls(case), case.function(*case.args), settings, SECONDS_PER_CASE)
        speedups[name] = speedup(times, "fusewright", ["eager"])
        cells = {"what": case.description, **durations(times, CONTENDERS), "speed-up": show(speedups[name], TIMES)}
        report.row("Swept cases", name, cells)
    report.compare("Single ops, swept", "Eager", speedups)
    report.worst_target(
        "Time of a swept case over eager's", {name: 1 / each for name, each in speedups.items()}, at_most=1.5
    )
