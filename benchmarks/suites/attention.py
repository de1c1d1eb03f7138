"""Attention against eager's flash kernel and our own matmul, and how its memory grows with length."""

from functools import partial

import torch
import torch.nn.functional as F

import fusewright
from benchmarks.compilers import prepare_calls
from benchmarks.harness import check_outputs, race, speedup, take_turns
from benchmarks.peaks import measured_peaks
from benchmarks.report import MIB, SHARE, TIMES, durations, show

CONTENDERS = ("eager", "fusewright")
HEADS = 8
TOKENS = 4096
HEAD_WIDTH = 64
SECONDS_PER_CASE = 3


def full_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value)


def causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


# The function, and the share of the score matrix that it needs.
CASES = {"full": (full_attention, 1), "causal": (causal_attention, 0.5)}


# Batch, tokens, heads, their width, and the mask.
SHAPES = (
    (1, 200, 12, 64, "full"),
    (1, 257, 6, 64, "full"),
    (4, 256, 12, 32, "full"),
    (4, 256, 8, 64, "causal"),
    (1, 512, 8, 64, "bias"),
    (1, 1500, 6, 64, "full"),
    (1, 2048, 4, 128, "causal"),
    (1, 4096, 2, 64, "full"),
)
RATE_CASES = {
    f"{shape[0]}x{shape[1]}-h{shape[2]}x{shape[3]}-{shape[4]}-{direction}": (shape, direction == "backward")
    for direction in ("forward", "backward")
    for shape in SHAPES
}
MATMUL_ROWS = 1024
MATMUL_WIDTH = 512


def _projected_attention(query, key, value, bias, is_causal):
    heads = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads, attn_mask=bias, is_causal=is_causal)


def _backward_call(function, args, upstream):
    with torch.enable_grad():
        result = function(*args)
    return partial(torch.autograd.grad, result, args[:3], upstream, retain_graph=True)


def _rate(case, settings, report):
    """Our rate, as a share of our matmul's."""
    (batch, tokens, heads, width, mask), is_backward = RATE_CASES[case]
    operands = [torch.randn(batch, tokens, heads, width, requires_grad=is_backward) for _ in range(3)]
    args = (*operands, torch.randn(1, heads, tokens, tokens) if mask == "bias" else None, mask == "causal")
    if is_backward:
        torch.compiler.reset()
        upstream = torch.randn_like(operands[0]).transpose(1, 2)
        ours = torch.compile(_projected_attention, backend="fusewright")
        # Backward runs many times, so it may not overwrite what forward saved.
        with torch._functorch.config.patch(donated_buffer=False):
            eager, ours = (_backward_call(each, args, upstream) for each in (_projected_attention, ours))
            check_outputs("fusewright", ours(), eager())
    else:
        eager, ours = (
            partial(each, *args) for each in (_projected_attention, fusewright.compile(_projected_attention, args))
        )
        check_outputs("fusewright", ours(), eager())
    rows = torch.randn(MATMUL_ROWS, MATMUL_WIDTH)
    matmul = partial(fusewright.compile(torch.nn.Linear(MATMUL_WIDTH, MATMUL_WIDTH), (rows,)), rows)
    times = take_turns({"eager": eager, "fusewright": ours, "matmul": matmul}, settings, SECONDS_PER_CASE / 2)
    flops = (10 if is_backward else 4) * batch * heads * tokens**2 * width / (2 if mask == "causal" else 1)
    share = (flops / times["fusewright"]) / (2 * MATMUL_ROWS * MATMUL_WIDTH**2 / times["matmul"])
    gain = speedup(times, "fusewright", ["eager"])
    cells = {**durations(times, CONTENDERS), "speed-up": show(gain, TIMES), "of matmul's rate": show(share, SHARE)}
    report.row("Attention beside matmul", case, cells)
    return share


def _inputs(tokens):
    return tuple(torch.randn(1, HEADS, tokens, HEAD_WIDTH) for _ in range(3))


def _planned_arena_bytes(case, tokens, report):
    function = CASES[case][0]
    args = _inputs(tokens)
    planned = fusewright.explain(function, *args).arena_bytes
    torch.compiler.reset()
    fusewright.empty_cache()
    prepare_calls(["fusewright"], function, args)
    cells = {
        "arena bytes": f"{planned:,}",
        "score matrix": f"{4 * HEADS * tokens**2 / MIB:.0f} MiB",
        "peak bytes of a call": f"{fusewright.stats()['last_call_peak_bytes']:,}",
    }
    report.row("Attention memory", f"{case}, {tokens} tokens", cells)
    return planned


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    growth = {}
    if not entrants:
        return
    for case in settings.cases(CASES):
        peaks = measured_peaks()
        function, needed = CASES[case]
        args = _inputs(TOKENS)
        times = race(prepare_calls(entrants, function, args), function(*args), settings, SECONDS_PER_CASE)
        speedups[case] = speedup(times, "fusewright", ["eager"])
        flops = needed * 4 * HEADS * TOKENS**2 * HEAD_WIDTH / times[entrants[-1]]
        cells = {
            **durations(times, entrants),
            "speed-up": show(speedups[case], TIMES),
            f"{entrants[-1]} GFLOP/s": f"{flops / 1e9:.0f} ({flops / peaks.flops:.0%})",
        }
        report.row(f"Attention, {HEADS} heads of {HEAD_WIDTH} at {TOKENS} tokens (peaks: {peaks})", case, cells)
    if "fusewright" in entrants:
        for case in settings.cases(CASES):
            short, long = (_planned_arena_bytes(case, tokens, report) for tokens in (TOKENS // 2, TOKENS))
            growth[case] = max(long, 1) / max(short, 1)
        shares = {case: _rate(case, settings, report) for case in settings.cases(RATE_CASES)}
        report.worst_target("Attention against our matmul's rate", shares, SHARE, at_least=0.85)
    report.compare("Long attention", "Eager", speedups)
    report.worst_target("Attention against eager", speedups, at_least=1)
    report.worst_target("Attention arena at twice the length", growth, at_most=2)
