"""The first call of each model in a fresh process, when an earlier one has compiled it."""

import tempfile
from statistics import median

import torch

from benchmarks.harness import speedup
from benchmarks.probes.process import run_probe
from benchmarks.report import TIMES, durations, show
from benchmarks.zoo import MODELS

CONTENDERS = ("dynamo", "fusewright")
ROUNDS = 7  # one process differs from the next by more than the margin of the target


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    costs = {}
    for case in settings.cases(MODELS) if entrants else ():
        with tempfile.TemporaryDirectory() as folder:

            def first_call(name, case=case, folder=folder):
                cache = {"FUSEWRIGHT_CACHE_DIR": folder}
                return run_probe("first_call", name, case, torch.get_num_threads(), environment=cache)

            cold = first_call("fusewright")
            rounds = [{name: first_call(name) for name in entrants} for _ in range(settings.rounds or ROUNDS)]
        times = {name: median(each[name] for each in rounds) for name in entrants} | {"fusewright, cold": cold}
        costs[case] = speedup(times, "dynamo", ["fusewright"])
        report.row("Warm first call", case, durations(times, times) | {"warm over Dynamo's": show(costs[case], TIMES)})
    report.worst_target("Warm first call over Dynamo's alone", costs, at_most=1.2)
