"""`fusewright.compile` beside ONNX Runtime, OpenVINO, AOTInductor and Static Runtime."""

from benchmarks import deployment
from benchmarks.harness import race, speedup
from benchmarks.report import TIMES, durations, show
from benchmarks.runtimes import prepare_call
from benchmarks.small_programs import SMALL_PROGRAMS
from benchmarks.zoo import MODELS

MODEL_PEERS = ("onnxruntime", "onnxruntime-iobinding", "openvino", "openvino-export", "aot-inductor")
SMALL_PEERS = ("onnxruntime", "onnxruntime-iobinding", "aot-inductor", "static-runtime")
CONTENDERS = (*MODEL_PEERS, "static-runtime", "fusewright", "fusewright-dynamic")
DYNAMIC_LENGTH_MODELS = ("minilm-sentence", "minilm-batch", "distilgpt2-prefill")
# A Program stores these weights in 16 bits, in which they are exact. That is no float32 result, so it is in no mean.
NARROW_MODELS = ("smollm2-decode",)
SECONDS_PER_MODEL = 8
SECONDS_PER_SMALL_PROGRAM = 1.5


def measure(case, workload, entrants, settings, seconds):
    expected = workload.model(*workload.args)
    calls = {name: prepare_call(name, case, workload) for name in entrants}
    return race(calls, expected, settings, seconds, separate_pools=True)


def _small_programs(settings, report):
    entrants = settings.entrants([*SMALL_PEERS, "fusewright"])
    speedups = {}
    if not entrants:
        return
    for case in settings.cases(SMALL_PROGRAMS):
        times = measure(case, SMALL_PROGRAMS[case](), entrants, settings, SECONDS_PER_SMALL_PROGRAM)
        speedups[case] = speedup(times, "fusewright", SMALL_PEERS)
        cells = {**durations(times, entrants), "speed-up": show(speedups[case], TIMES)}
        report.row("Serving small programs", case, cells)
    report.compare("Small programs, served", "ONNX Runtime, AOTInductor, Static Runtime", speedups)
    label = "Small programs against the fastest peer"
    report.worst_target(label, speedups, at_least=3)


def _models(settings, report):
    entrants = settings.entrants([*MODEL_PEERS, "fusewright", "fusewright-dynamic"])
    static_entrants = [name for name in entrants if name != "fusewright-dynamic"]
    speedups = {}
    dynamic_costs = {}
    for case in settings.cases(MODELS):
        if not (running := entrants if case in DYNAMIC_LENGTH_MODELS else static_entrants):
            continue
        times = measure(case, MODELS[case](), running, settings, SECONDS_PER_MODEL)
        speedups[case] = speedup(times, "fusewright", MODEL_PEERS)
        dynamic_costs[case] = speedup(times, "fusewright", ["fusewright-dynamic"])
        cells = {
            **durations(times, entrants),
            "speed-up": show(speedups[case], TIMES),
            "dynamic over static": show(dynamic_costs[case], TIMES),
        }
        report.row("Serving models", case, cells)
    label = "Serving against the fastest peer"
    in_float32 = {case: each for case, each in speedups.items() if case not in NARROW_MODELS}
    report.compare("Pretrained models, served", "ONNX Runtime, OpenVINO, AOTInductor", in_float32)
    report.mean_target(label, in_float32, at_least=1.5)
    report.worst_target(label, speedups, at_least=1)
    report.worst_target("Time with dynamic length over static", dynamic_costs, at_most=1.1)


def run(settings, report):
    _small_programs(settings, report)
    _models(settings, report)
    deployment.run(settings, report)
