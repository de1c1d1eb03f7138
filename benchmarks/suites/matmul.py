"""`F.linear` over transformer shapes, against eager, packed oneDNN and the machine's peaks."""

import math
from functools import partial

import torch
from torch import nn

from benchmarks.compilers import prepare_calls
from benchmarks.harness import race, speedup
from benchmarks.peaks import beyond_cache_bytes, measured_peaks, share_of_peak_in_turns
from benchmarks.report import SHARE, TIMES, durations, show

PEERS = ("eager", "onednn-packed")
OURS = ("fusewright", "fusewright-freeze")
CONTENDERS = (*PEERS, *OURS)
SECONDS_PER_CASE = 1.5
# Up to this many rows a layer is part of a decoding step, where weights always come from memory.
DECODE_ROWS = 8
LARGE_ROWS = 512
# Some milliseconds of work, beside which torch.compile's cost per call is about 1%.
FLOPS_PER_CALL = 1e9
MAX_LAYERS = 64
# Rows, input features, output features.
SHAPES = (
    (1, 576, 1536),
    (1, 768, 3072),
    (1, 3072, 768),
    (1, 4096, 4096),
    (1, 768, 50257),
    (4, 2048, 2048),
    (8, 768, 3072),
    (12, 384, 1536),
    (16, 768, 768),
    (32, 768, 2304),
    (32, 3072, 768),
    (64, 1536, 576),
    (128, 384, 384),
    (128, 768, 3072),
    (197, 768, 768),
    (197, 3072, 768),
    (512, 768, 3072),
    (512, 4096, 4096),
    (1024, 384, 1536),
    (2048, 768, 768),
    (2048, 2048, 2048),
)
CASES = {f"m{rows}-k{depth}-n{columns}": (rows, depth, columns) for rows, depth, columns in SHAPES}


class Layers(nn.Module):
    """Linear layers side by side. Each has its own input, so that no compiler can merge them into one product."""

    def __init__(self, count, depth, columns):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(depth, columns) for _ in range(count))

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def _layer_count(rows, depth, columns):
    if rows <= DECODE_ROWS:
        return math.ceil(beyond_cache_bytes() / (4 * depth * columns))
    return min(MAX_LAYERS, math.ceil(FLOPS_PER_CALL / (2 * rows * depth * columns)))


def _packed_onednn_call(model, inputs):
    pack = torch.ops.mkldnn._reorder_linear_weight
    linear = torch.ops.mkldnn._linear_pointwise.default
    calls = [
        partial(linear, x, pack(layer.weight, len(x)), layer.bias, "none", [], "")
        for layer, x in zip(model.layers, inputs, strict=True)
    ]
    return lambda: [call() for call in calls]


def _seconds_per_layer(shape, count, entrants, settings):
    rows, depth, columns = shape
    model = Layers(count, depth, columns).eval()
    inputs = [torch.randn(rows, depth) for _ in range(count)]
    calls = prepare_calls([name for name in entrants if name != "onednn-packed"], model, inputs)
    if "onednn-packed" in entrants:
        calls["onednn-packed"] = _packed_onednn_call(model, inputs)
    times = race(calls, model(*inputs), settings, SECONDS_PER_CASE)
    return {name: seconds / count for name, seconds in times.items()}, calls


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    if not entrants:
        return
    rated = [name for name in entrants if name in OURS] or entrants
    speedups, of_fma, of_read, fma_in_turns, read_in_turns = ({name: {} for name in CONTENDERS} for _ in range(5))
    for case in settings.cases(CASES):
        peaks = measured_peaks()
        rows, depth, columns = shape = CASES[case]
        count = _layer_count(*shape)
        times, calls = _seconds_per_layer(shape, count, entrants, settings)
        cells = {"layers": str(count), **durations(times, entrants)}
        for name in rated:
            flops = 2 * rows * depth * columns / times[name]
            traffic = 4 * (rows * depth + depth * columns + columns + rows * columns) / times[name]
            fma_share = flops / peaks.flops
            read_share = traffic / peaks.read_bytes
            of_fma[name][case] = fma_share if rows >= LARGE_ROWS else None
            of_read[name][case] = read_share if rows == 1 else None
            cells[f"{name} GFLOP/s"] = f"{flops / 1e9:.0f} ({fma_share:.0%})"
            cells[f"{name} GB/s"] = f"{traffic / 1e9:.1f} ({read_share:.0%})" if rows <= DECODE_ROWS else "-"
            cells[f"{name} of peak, in turns"] = "-"
            if rows == 1 or rows >= LARGE_ROWS:
                shares, rate, peak = (
                    (read_in_turns, traffic, "read_bytes") if rows == 1 else (fma_in_turns, flops, "flops")
                )
                shares[name][case] = share_of_peak_in_turns(calls[name], rate * times[name] * count, peak)
                cells[f"{name} of peak, in turns"] = show(shares[name][case], SHARE)
            if name in OURS:
                speedups[name][case] = speedup(times, name, PEERS)
                cells[f"{name} speed-up"] = show(speedups[name][case], TIMES)
        report.row(f"Matmul, per layer (peaks: {peaks})", case, cells)
    for name in OURS:
        label = f"Matmul, {name}"
        report.compare(label, "Eager, packed oneDNN", speedups[name])
        report.worst_target(f"{label}: {LARGE_ROWS}+ rows against FMA peak", of_fma[name], SHARE, at_least=0.85)
        report.worst_target(f"{label}: one row against read bandwidth", of_read[name], SHARE, at_least=0.9)
        report.worst_target(f"{label}: the same FMA peak, in turns", fma_in_turns[name], SHARE, at_least=0.85)
        report.worst_target(f"{label}: the same bandwidth, in turns", read_in_turns[name], SHARE, at_least=0.9)
        report.worst_target(f"{label}: against the faster of eager and oneDNN", speedups[name], at_least=1)
