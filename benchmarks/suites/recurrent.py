"""Served LSTMs and GRUs beside eager and ONNX Runtime."""

from functools import partial

import torch
from torch import nn
from torch.export import Dim

import fusewright
from benchmarks.harness import race, speedup
from benchmarks.onnx_files import onnx_file
from benchmarks.onnx_runtimes import onnxruntime_call
from benchmarks.report import TIMES, durations, show

CONTENDERS = ("eager", "onnxruntime", "fusewright")
SECONDS_PER_CASE = 2
# Layers, width, steps, rows, and whether it runs both ways.
SHAPES = ((1, 64, 100, 1, False), (2, 256, 100, 1, False), (2, 128, 50, 8, True), (1, 512, 50, 32, False))
CASES = {
    f"{kind.__name__.lower()}-{shape[0]}x{shape[1]}-{shape[2]}x{shape[3]}{'-both-ways' * shape[4]}": (kind, *shape)
    for kind in (nn.LSTM, nn.GRU)
    for shape in SHAPES
}


class Outputs(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


def _call(contender, case, model, x):
    if contender == "onnxruntime":
        # The older exporter gives each layer as one of ONNX's own recurrent operators.
        return onnxruntime_call(onnx_file(case, model, (x,), dynamo=False), [x.numpy()], torch.get_num_threads())
    sizes = ({0: Dim("time"), 1: Dim("rows")} if x.shape[1] > 1 else {0: Dim("time")},)
    return partial(model if contender == "eager" else fusewright.compile(model, x, dynamic_shapes=sizes), x)


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    for case in settings.cases(CASES) if entrants else ():
        kind, layers, width, steps, rows, both_ways = CASES[case]
        torch.manual_seed(0)
        model = Outputs(kind(width, width, layers, bidirectional=both_ways)).eval()
        x = torch.randn(steps, rows, width)
        calls = {name: _call(name, case, model, x) for name in entrants}
        times = race(calls, model(x), settings, SECONDS_PER_CASE, separate_pools=True)
        speedups[case] = speedup(times, "fusewright", CONTENDERS[:2])
        report.row("Recurrent layers", case, durations(times, entrants) | {"speed-up": show(speedups[case], TIMES)})
    report.compare("LSTMs and GRUs, served", "Eager, ONNX Runtime", speedups)
    report.worst_target("Recurrent layers against the faster peer", speedups, at_least=1)
