"""Served models of other kinds than those that the schedules were tuned on."""

from benchmarks.harness import speedup
from benchmarks.report import TIMES, durations, show
from benchmarks.suites.serving import MODEL_PEERS, SECONDS_PER_MODEL, measure
from benchmarks.zoo import UNTUNED_MODELS

CONTENDERS = (*MODEL_PEERS, "fusewright")


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    for case in settings.cases(UNTUNED_MODELS) if entrants else ():
        times = measure(case, UNTUNED_MODELS[case](), entrants, settings, SECONDS_PER_MODEL)
        speedups[case] = speedup(times, "fusewright", MODEL_PEERS)
        report.row(
            "Serving other models", case, {**durations(times, entrants), "speed-up": show(speedups[case], TIMES)}
        )
    report.compare("Other pretrained models, served", "ONNX Runtime, OpenVINO, AOTInductor", speedups)
    label = "Serving other models against the fastest peer"
    report.mean_target(label, speedups, at_least=1.2)
    report.worst_target(label, speedups, at_least=1)
