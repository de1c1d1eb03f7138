"""Attention against eager's flash kernel and our own matmul, under "high", and how its memory grows with length."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright
from benchmarks.compilers import prepare_calls
from benchmarks.harness import check_outputs, race, speedup, take_turns
from benchmarks.peaks import measured_peaks
from benchmarks.report import MIB, SHARE, TIMES, durations, show
from benchmarks.tf32 import SimulatedTf32, at_precision, relative_error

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
    (8, 128, 12, 32, "padding"),
    (1, 128, 12, 64, "full"),
    (1, 200, 12, 64, "full"),
    (1, 257, 6, 64, "full"),
    (4, 256, 12, 32, "full"),
    (4, 256, 8, 64, "causal"),
    (1, 512, 8, 64, "bias"),
    (1, 512, 12, 64, "causal"),
    (1, 1500, 6, 64, "full"),
    (1, 2048, 4, 128, "causal"),
    (1, 4096, 2, 64, "full"),
)
RATE_CASES = {
    f"{shape[0]}x{shape[1]}-h{shape[2]}x{shape[3]}-{shape[4]}-{direction}": (shape, direction == "backward")
    for direction in ("forward", "backward")
    for shape in SHAPES
}
SHORT = range(128, 513)
MATMUL_ROWS = 1024
MATMUL_WIDTH = 512


def _projected_attention(query, key, value, bias, is_causal):
    heads = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads, attn_mask=bias, is_causal=is_causal)


def _bias(mask, batch, heads, tokens):
    if mask == "padding":
        # As in a model, every query has a row. The last token of each text is hidden, so that no work is saved.
        return torch.zeros(batch, 1, tokens, tokens).index_fill(-1, torch.tensor(tokens - 1), -torch.inf)
    return torch.randn(1, heads, tokens, tokens) if mask == "bias" else None


def _call(function, args, upstream):
    """A call of the forward pass, or if there is an `upstream` gradient, of the backward one."""
    if upstream is None:
        return partial(function, *args)
    with torch.enable_grad():
        result = function(*args)
    return partial(torch.autograd.grad, result, args[:3], upstream, retain_graph=True)


def _compiled_call(setting, args, upstream):
    with at_precision(setting):
        if upstream is None:
            # A Program that takes only tensors is entered with no Python, as the matmul is.
            tensors = tuple(filter(torch.is_tensor, args))
            program = fusewright.compile(lambda *given: _projected_attention(*given, *args[len(given) :]), tensors)
            return partial(program, *tensors)
        torch.compiler.reset()
        # Backward runs many times, so it may not overwrite what forward saved.
        with torch._functorch.config.patch(donated_buffer=False):
            call = _call(torch.compile(_projected_attention, backend="fusewright"), args, upstream)
            call()
        return call


def _rate(case, settings, report):
    """Our rate as a share of our matmul's, the speed-up under "high", and the error there over TF32's."""
    (batch, tokens, heads, width, mask), is_backward = RATE_CASES[case]
    operands = [torch.randn(batch, tokens, heads, width, requires_grad=is_backward) for _ in range(3)]
    args = (*operands, _bias(mask, batch, heads, tokens), mask == "causal")
    upstream = torch.randn_like(operands[0]).transpose(1, 2) if is_backward else None
    calls = {
        "eager": _call(_projected_attention, args, upstream),
        "fusewright": _compiled_call("highest", args, upstream),
        "high": _compiled_call("high", args, upstream),
    }
    exact = calls["eager"]()
    check_outputs("fusewright", calls["fusewright"](), exact)
    error = relative_error(calls["high"](), exact)
    with sdpa_kernel(SDPBackend.MATH), SimulatedTf32():
        of_tf32 = relative_error(_call(_projected_attention, args, upstream)(), exact)

    rows = torch.randn(MATMUL_ROWS, MATMUL_WIDTH)
    calls["matmul"] = partial(fusewright.compile(torch.nn.Linear(MATMUL_WIDTH, MATMUL_WIDTH), (rows,)), rows)
    times = take_turns(calls, settings, SECONDS_PER_CASE / 2)
    flops = (10 if is_backward else 4) * batch * heads * tokens**2 * width / (2 if mask == "causal" else 1)
    share = (flops / times["fusewright"]) / (2 * MATMUL_ROWS * MATMUL_WIDTH**2 / times["matmul"])
    gain = speedup(times, "high", ["fusewright"])
    cells = {
        **durations(times, CONTENDERS),
        "speed-up": show(speedup(times, "fusewright", ["eager"]), TIMES),
        "of matmul's rate": show(share, SHARE),
        '"high" over that': show(gain, TIMES),
        "its error over TF32's": show(error / of_tf32, TIMES),
    }
    report.row("Attention beside matmul", case, cells)
    return share, gain, error / of_tf32


def _rates(settings, report):
    shares, gains, errors, short = {}, {}, {}, {}
    for case in settings.cases(RATE_CASES):
        shares[case], gains[case], errors[case] = _rate(case, settings, report)
        shape, is_backward = RATE_CASES[case]
        if shape[1] in SHORT and not is_backward:
            short[case] = shares[case]
    report.worst_target("Attention against our matmul's rate", shares, SHARE, at_least=0.85)
    report.worst_target("Forward attention of 128 to 512 tokens against that rate", short, SHARE, at_least=0.8)
    report.worst_target('Attention under "high" against "highest"', gains, at_least=1)
    report.worst_target("Its error over TF32's", errors, at_most=1)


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
        _rates(settings, report)
    report.compare("Long attention", "Eager", speedups)
    report.worst_target("Attention against eager", speedups, at_least=1)
    report.worst_target("Attention arena at twice the length", growth, at_most=2)
