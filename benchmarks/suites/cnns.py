"""Image classifiers of dense and of depthwise convolutions, served in float32 beside the peers."""

from benchmarks.harness import speedup
from benchmarks.report import TIMES, durations, show
from benchmarks.suites.serving import MODEL_PEERS, SECONDS_PER_MODEL, measure
from benchmarks.zoo import CNNS

CONTENDERS = (*MODEL_PEERS, "fusewright")
TARGETS = {"resnet50": 1.5, "mobilenet-v2": 1.3}


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    for case in settings.cases(CNNS) if entrants else ():
        times = measure(case, CNNS[case](), entrants, settings, SECONDS_PER_MODEL)
        gain = speedup(times, "fusewright", MODEL_PEERS)
        report.row("Serving CNNs", case, {**durations(times, entrants), "speed-up": show(gain, TIMES)})
        report.target(f"{case} against the fastest peer", gain, TIMES, at_least=TARGETS[case])
