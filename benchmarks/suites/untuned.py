"""Served models of other kinds than those that the schedules were tuned on, by default and under "high"."""

from benchmarks.harness import check_outputs, speedup, take_turns
from benchmarks.report import TIMES, durations, show
from benchmarks.runtimes import prepare_call
from benchmarks.suites.serving import MODEL_PEERS, SECONDS_PER_MODEL
from benchmarks.tf32 import at_precision, errors_of
from benchmarks.zoo import UNTUNED_MODELS

# ONNX Runtime and OpenVINO have nothing like TF32 on a CPU, so they are the same at both settings.
UNDER_HIGH = ("aot-inductor-high", "fusewright-high")
CONTENDERS = (*MODEL_PEERS, "fusewright", *UNDER_HIGH)


def _measure(case, entrants, settings):
    """The times, and the error under "high" over TF32's."""
    workload = UNTUNED_MODELS[case]()
    expected = workload.model(*workload.args)
    calls = {}
    error = None
    for name in entrants:
        with at_precision("high" if name in UNDER_HIGH else "highest"):
            calls[name] = prepare_call(name.removesuffix("-high"), case, workload)
        if name == "fusewright-high":
            ours, of_tf32 = errors_of(calls[name](), workload.model, workload.args)
            error = ours / of_tf32
        else:
            check_outputs(name, calls[name](), expected)
    return take_turns(calls, settings, SECONDS_PER_MODEL, separate_pools=True), error


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    under_high = {}
    errors = {}
    for case in settings.cases(UNTUNED_MODELS) if entrants else ():
        times, errors[case] = _measure(case, entrants, settings)
        speedups[case] = speedup(times, "fusewright", MODEL_PEERS)
        under_high[case] = speedup(times, "fusewright-high", [*MODEL_PEERS, "aot-inductor-high"])
        cells = {
            **durations(times, entrants),
            "speed-up": show(speedups[case], TIMES),
            'under "high"': show(under_high[case], TIMES),
            "error over TF32's": show(errors[case], TIMES),
        }
        report.row("Serving other models", case, cells)
    peers = "ONNX Runtime, OpenVINO, AOTInductor"
    report.compare("Other pretrained models, served", peers, speedups)
    report.compare('Other pretrained models, served under "high"', peers, under_high)
    label = "Serving other models against the fastest peer"
    report.mean_target(label, speedups, at_least=1.3)
    report.worst_target(label, speedups, at_least=1)
    report.mean_target(f'{label}, under "high"', under_high, at_least=1.8)
    report.worst_target('Error under "high" over TF32\'s', errors, at_most=1)
