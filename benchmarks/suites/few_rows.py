"""Products of a few rows with quantised weights, which come from memory: Fusewright's own formats, and torchao's."""

import copy
import math
from functools import partial

import torch
from torch import nn

import fusewright
from benchmarks.harness import check_outputs, speedup, take_turns
from benchmarks.peaks import beyond_cache_bytes, share_of_peak_in_turns
from benchmarks.report import SHARE, TIMES, duration, durations, show
from benchmarks.suites.matmul import Layers
from fusewright.ir.routines.quantised import WEIGHT_FORMATS
from fusewright.quantisation.operator import dequantize
from fusewright.quantisation.weights import quantise

TORCHAO = {"torchao-weight-only": "Int8WeightOnlyConfig", "torchao-dynamic": "Int8DynamicActivationInt8WeightConfig"}
CONTENDERS = (*WEIGHT_FORMATS, "float32", *TORCHAO)
SECONDS_PER_CASE = 2
# Input features, output features.
ONE_ROW = {f"k{depth}-n{columns}": (depth, columns) for depth, columns in ((4096, 4096), (576, 49152))}
TORCHAO_ROWS = {f"m{rows}": rows for rows in (1, 4)}
TORCHAO_WIDTH = 2048


class Copies(nn.Module):
    """Enough copies of one rounded layer to overflow the cache. Rounding so many would only take longer."""

    def __init__(self, name, depth, columns):
        super().__init__()
        self.rounded, _ = quantise(torch.randn(columns, depth), WEIGHT_FORMATS[name], torch.ones(depth) / 8)
        self.layout = (name, torch.float32, *([columns, depth], [depth, 1]) * 2)
        self.nbytes = self.rounded.codes.nbytes + self.rounded.scales.nbytes
        self.count = math.ceil(beyond_cache_bytes() / self.nbytes)
        parts = self.rounded.codes, self.rounded.scales, self.rounded.factors
        self.layers = nn.ModuleList(
            nn.ParameterList(nn.Parameter(each.clone(), requires_grad=False) for each in parts)
            for _ in range(self.count)
        )

    def forward(self, *inputs):
        return [x @ dequantize(*parts, *self.layout).T for parts, x in zip(self.layers, inputs, strict=True)]


def _one_row(settings, report):
    for name in settings.entrants(WEIGHT_FORMATS):
        shares = {}
        for case in settings.cases(ONE_ROW):
            depth, columns = ONE_ROW[case]
            model = Copies(name, *ONE_ROW[case])
            row = torch.randn(1, depth)
            inputs = [row.clone() for _ in range(model.count)]
            call = partial(fusewright.compile(model, inputs), *inputs)
            check_outputs(name, call(), [model.rounded.linear(row[:, None], columns)] * model.count)
            seconds = take_turns({name: call}, settings, SECONDS_PER_CASE / 2)[name] / model.count
            shares[case] = share_of_peak_in_turns(call, model.nbytes * model.count, "read_bytes")
            cells = {"per layer": duration(seconds), "GB/s": f"{model.nbytes / seconds / 1e9:.1f}"}
            report.row(
                "One row", f"{name}, {case}", cells | {"of read bandwidth, in turns": SHARE.format(shares[case])}
            )
        report.worst_target(f"One row of {name} against read bandwidth", shares, SHARE, at_least=0.85)


def _torchao(settings, report):
    entrants = settings.entrants(["float32", *TORCHAO])
    cases = settings.cases(TORCHAO_ROWS)
    if not (entrants and cases):
        return
    from torchao import quantization

    count = math.ceil(beyond_cache_bytes() / TORCHAO_WIDTH**2)
    models = {}
    speedups = {}
    for name in entrants:
        models[name] = model = Layers(1, TORCHAO_WIDTH, TORCHAO_WIDTH).eval()
        if name in TORCHAO:
            quantization.quantize_(model, getattr(quantization, TORCHAO[name])())
        model.layers.extend(copy.deepcopy(model.layers[0]) for _ in range(count - 1))
    for case in cases:
        inputs = [torch.randn(TORCHAO_ROWS[case], TORCHAO_WIDTH) for _ in range(count)]
        calls = {}
        for name, model in models.items():
            program = fusewright.compile(model, inputs)
            calls[name] = partial(program, *inputs)
            check_outputs(name, calls[name](), model(*inputs))
            if program.report.fallbacks:
                raise AssertionError(f"{name} leaves work to ATen: {program.report.fallbacks}")
        times = {name: each / count for name, each in take_turns(calls, settings, SECONDS_PER_CASE).items()}
        gains = {name: speedup(times, name, ["float32"]) for name in entrants if name in TORCHAO}
        speedups |= {f"{name}, {case}": each for name, each in gains.items()}
        cells = durations(times, entrants) | {f"{name} speed-up": show(each, TIMES) for name, each in gains.items()}
        report.row(f"torchao's int8 in a Program, per layer of {TORCHAO_WIDTH} x {TORCHAO_WIDTH}", case, cells)
    report.worst_target("torchao's int8 against float32", speedups, at_least=2)


def run(settings, report):
    _one_row(settings, report)
    _torchao(settings, report)
