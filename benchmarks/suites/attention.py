"""Long attention against eager's flash kernel, and how its memory grows with length."""

import torch
import torch.nn.functional as F

import fusewright
from benchmarks.compilers import prepare_calls
from benchmarks.harness import race, speedup
from benchmarks.peaks import measured_peaks
from benchmarks.report import MIB, TIMES, durations, show

CONTENDERS = ("eager", "fusewright")
HEADS, TOKENS, HEAD_WIDTH = 8, 4096, 64
SECONDS_PER_CASE = 3


def full_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value)


def causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


# The function, and the share of the score matrix that it needs.
CASES = {"full": (full_attention, 1), "causal": (causal_attention, 0.5)}


def _inputs(tokens):
    return tuple(torch.randn(1, HEADS, tokens, HEAD_WIDTH) for _ in range(3))


def _planned_arena_bytes(case, tokens, report):
    function, args = CASES[case][0], _inputs(tokens)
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
    entrants, speedups, growth = settings.entrants(CONTENDERS), {}, {}
    if not entrants:
        return
    for case in settings.cases(CASES):
        peaks = measured_peaks()
        (function, needed), args = CASES[case], _inputs(TOKENS)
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
    report.compare("Long attention", "Eager", speedups)
    report.worst_target("Attention against eager", speedups, at_least=1)
    report.worst_target("Attention arena at twice the length", growth, at_most=2)
