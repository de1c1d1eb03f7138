"""Whole pretrained models through `torch.compile`, with live and with frozen weights."""

from benchmarks.compilers import BACKENDS, prepare_calls
from benchmarks.harness import race, speedup
from benchmarks.report import TIMES, durations, show
from benchmarks.zoo import MODELS

CONTENDERS = ("eager", *BACKENDS)
SECONDS_PER_MODEL = 8
LIVE_PEERS = ("eager", "inductor")
FROZEN_PEERS = (*LIVE_PEERS, "inductor-freeze", "inductor-max-autotune")
# The peers that assume no more about the weights, and the geometric mean to reach. 16-bit storage is in no mean.
MATCHES = {
    "fusewright": (LIVE_PEERS, 1.4),
    "fusewright-freeze": (FROZEN_PEERS, None),
    "fusewright-freeze-wide": (FROZEN_PEERS, 1.7),
}
SUMMARY = {
    "fusewright": ("Pretrained models", "Eager, Inductor"),
    "fusewright-freeze-wide": ("Pretrained models with `freeze`", "Those, Inductor's freezing and `max-autotune`"),
}


def _measure(case, entrants, settings):
    model, args, _ = MODELS[case]()
    expected = model(*args)
    return race(prepare_calls(entrants, model, args), expected, settings, SECONDS_PER_MODEL)


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    if not entrants:
        return
    speedups = {name: {} for name in entrants if name in MATCHES}
    for case in settings.cases(MODELS):
        times = _measure(case, entrants, settings)
        cells = durations(times, entrants)
        for name, by_case in speedups.items():
            by_case[case] = speedup(times, name, MATCHES[name][0])
            cells[f"{name} speed-up"] = show(by_case[case], TIMES)
        report.row("Models through torch.compile", case, cells)
    for name, by_case in speedups.items():
        peers, mean = MATCHES[name]
        label = f"Models: {name} against the fastest of {', '.join(settings.entrants(peers))}"
        if mean is not None:
            report.compare(*SUMMARY[name], by_case)
            report.mean_target(label, by_case, at_least=mean)
        report.worst_target(label, by_case, at_least=1)
