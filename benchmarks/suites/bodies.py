"""Loops, branches and `flex_attention` beside eager and Inductor."""

import warnings
from functools import partial

import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusewright
from benchmarks.compilers import prepare_calls
from benchmarks.harness import race, speedup
from benchmarks.report import TIMES, durations, show

CONTENDERS = ("eager", "inductor", "fusewright")
SECONDS_PER_CASE = 2
ITERATIONS = 100
HEADS = 8
TOKENS = 2048
WINDOW = 256


def power_iteration():
    def step(count, x):
        y = x @ matrix
        return count + 1, y / y.norm()

    def in_python(x):
        for _ in range(ITERATIONS):
            x = step(0, x)[1]
        return x

    matrix = torch.rand(256, 256)
    start = torch.zeros((), dtype=torch.int64)
    return (
        lambda x: while_loop(lambda count, _: count < ITERATIONS, step, (start, x))[1],
        in_python,
        [torch.rand(4, 256)],
    )


def gated_average():
    def step(state, row):
        new = torch.lerp(state, row.tanh(), row.sigmoid())
        return new, new.clone()

    def in_python(rows, state):
        return torch.stack([state := torch.lerp(state, row.tanh(), row.sigmoid()) for row in rows])

    return (
        lambda rows, state: scan(step, state, rows)[1],
        in_python,
        [torch.randn(ITERATIONS, 16, 512), torch.zeros(16, 512)],
    )


def mapped_layer():
    def layer(x, weight):
        return (x @ weight).softmax(-1)

    arguments = [torch.randn(ITERATIONS, 16, 128), torch.randn(128, 128)]
    return partial(map_rows, layer), lambda rows, weight: torch.stack([layer(x, weight) for x in rows]), arguments


def branch():
    def gate(x):
        return (x * x.sigmoid() + 1).log_softmax(-1)

    return (
        lambda x: torch.cond(x[0, 0] > 0, gate, torch.neg, (x,)),
        lambda x: gate(x) if x[0, 0] > 0 else -x,
        [torch.rand(512, 1024)],
    )


def flex(score_function, mask_function):
    blocks = mask_function and create_block_mask(mask_function, None, None, TOKENS, TOKENS, device="cpu")
    function = partial(flex_attention, score_mod=score_function, block_mask=blocks)
    return function, function, [torch.randn(1, HEADS, TOKENS, 64) for _ in range(3)]


def alibi():
    slopes = torch.exp2(-torch.arange(1.0, HEADS + 1))
    return flex(lambda score, b, h, q, k: score + slopes[h] * (k - q), lambda b, h, q, k: q >= k)


def documents():
    ids = torch.arange(TOKENS) // 300
    return flex(None, lambda b, h, q, k: ids[q] == ids[k])


# Each gives the function, the same as eager runs it best, and its arguments.
CASES = {
    "while-power-iteration": power_iteration,
    "scan-gated-average": gated_average,
    "map-layer": mapped_layer,
    "cond-log-softmax": branch,
    "flex-causal-alibi": alibi,
    "flex-soft-cap": lambda: flex(lambda score, *_: 30 * torch.tanh(score / 30), None),
    "flex-sliding-window": lambda: flex(None, lambda b, h, q, k: (q >= k) & (q - k < WINDOW)),
    "flex-documents": documents,
}


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    warnings.filterwarnings("ignore", "flex_attention called without")
    for case in settings.cases(CASES) if entrants else ():
        function, in_eager, arguments = CASES[case]()
        expected = in_eager(*arguments)
        if left := fusewright.explain(function, *arguments).fallbacks:
            raise AssertionError(f"{case} leaves work to ATen: {left}")
        calls = prepare_calls([name for name in entrants if name != "eager"], function, arguments)
        if "eager" in entrants:
            # Eager's `flex_attention` traces its functions in its first call.
            eager = partial(in_eager, *arguments)
            eager()
            calls["eager"] = eager
        times = race(calls, expected, settings, SECONDS_PER_CASE)
        speedups[case] = speedup(times, "fusewright", CONTENDERS[:2])
        report.row("Ops with bodies", case, durations(times, entrants) | {"speed-up": show(speedups[case], TIMES)})
    report.compare("Loops, branches and `flex_attention`", "Eager, Inductor", speedups)
    report.worst_target("Ops with bodies against the faster peer", speedups, at_least=1)
