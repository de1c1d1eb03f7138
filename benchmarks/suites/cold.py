"""The first call of each model in a fresh process with empty caches."""

import tempfile
from statistics import median

import torch

from benchmarks.harness import speedup
from benchmarks.probes.process import run_probe
from benchmarks.report import TIMES, durations, show
from benchmarks.zoo import MODELS

CONTENDERS = ("inductor", "fusewright")
# Under "high" a product has two micro-kernels to compile.
CASES = {name: (name, "highest") for name in MODELS} | {
    f"{name}-high": (name, "high") for name in ("minilm-batch", "resnet50")
}


def _first_call_seconds(contender, case):
    with tempfile.TemporaryDirectory() as folder:
        empty_caches = {
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            "FUSEWRIGHT_CACHE_DIR": f"{folder}/fusewright",
            # Inductor keeps precompiled headers in the temporary folder, wherever its cache is.
            "TMPDIR": folder,
        }
        model, precision = CASES[case]
        return run_probe("first_call", contender, model, torch.get_num_threads(), precision, environment=empty_caches)


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    if not entrants:
        return
    for case in settings.cases(CASES):
        # A round takes up to minutes, so one is the default.
        rounds = [{name: _first_call_seconds(name, case) for name in entrants} for _ in range(settings.rounds or 1)]
        times = {name: median(each[name] for each in rounds) for name in entrants}
        speedups[case] = speedup(times, "fusewright", ["inductor"])
        cells = {**durations(times, entrants), "sooner by": show(speedups[case], TIMES)}
        report.row("Cold first call", case, cells)
    report.compare("Cold first call", "Inductor", speedups)
    report.mean_target("Cold first call against Inductor", speedups, at_least=3)
    report.worst_target("Cold first call against Inductor", speedups, at_least=3)
