"""How Programs speed up with threads, measured, beside eager. Weights are random, so nothing is downloaded."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, randn

import fusewright
from benchmarks import fusion_programs
from benchmarks.harness import race, speedup
from benchmarks.report import TIMES, duration, show

CONTENDERS = ("eager", "fusewright")
THREAD_COUNTS = (1, 4, 8, 16, 32, 64)
SECONDS_PER_COUNT = 0.5
ROUNDS = 3


class _LastState(nn.Module):
    def __init__(self, model_type, **sizes):
        # Imported late: it takes seconds.
        import transformers

        super().__init__()
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).eval()

    def forward(self, x):
        return self.model(x).last_hidden_state


def _minilm(batch, length):
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return _LastState("bert", **sizes), (torch.randint(1000, (batch, length)),)


def _linear(rows, depth, columns):
    return nn.Linear(depth, columns), (randn(rows, depth),)


def _fused(function):
    (program,) = (each for each in fusion_programs.PROGRAMS if each.function is function)
    return function, program.make_inputs(*program.shapes[fusion_programs.SIZES.index("memory")])


CASES = {
    "linear/m2048-k2048-n2048": partial(_linear, 2048, 2048, 2048),
    "linear/m197-k3072-n768": partial(_linear, 197, 3072, 768),
    "linear/m1-k4096-n16384": partial(_linear, 1, 4096, 16384),
    "attention/12x1024": lambda: (F.scaled_dot_product_attention, tuple(randn(3, 1, 12, 1024, 64))),
    "residual_layer_norm": partial(_fused, fusion_programs.residual_layer_norm),
    "standardise_columns": partial(_fused, fusion_programs.standardise_columns),
    "minilm-sentence": partial(_minilm, 1, 12),
    "minilm-batch": partial(_minilm, 8, 128),
    "resnet50": lambda: (_LastState("resnet"), (randn(1, 3, 224, 224),)),
    "vit-small": lambda: (
        _LastState("vit", hidden_size=384, num_attention_heads=6, intermediate_size=1536),
        (randn(1, 3, 224, 224),),
    ),
}


def run(settings, report):
    most = torch.get_num_threads()
    counts = [count for count in THREAD_COUNTS if count < most] + [most]
    settings = replace(settings, rounds=settings.rounds or ROUNDS)
    speedups = {}
    for case in settings.cases(CASES) if settings.entrants(CONTENDERS) else ():
        model, args = CASES[case]()
        calls = {"eager": partial(model, *args), "fusewright": partial(fusewright.compile(model, args), *args)}
        expected = model(*args)
        times = {}
        try:
            for count in counts:
                torch.set_num_threads(count)
                times[count] = race(calls, expected, settings, SECONDS_PER_COUNT)
        finally:
            torch.set_num_threads(most)
        alone = times[1]
        speedups[case] = speedup(times[most], "fusewright", ["eager"])
        cells = {
            "1 thread": duration(alone["fusewright"]),
            **{
                f"{count} threads": TIMES.format(alone["fusewright"] / times[count]["fusewright"])
                for count in counts[1:]
            },
            f"eager's gain at {most}": TIMES.format(alone["eager"] / times[most]["eager"]),
            f"against eager at {most}": show(speedups[case], TIMES),
        }
        report.row("Speed-up over one thread", case, cells)
    report.worst_target(f"Against eager on {most} threads", speedups, at_least=1)
