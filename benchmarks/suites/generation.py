"""Hugging Face `generate` on SmolLM2-135M, with `model.forward` compiled."""

import copy
from functools import partial

import torch

from benchmarks.harness import race, speedup
from benchmarks.report import TIMES, show
from benchmarks.zoo import MODELS, PROMPT_TOKENS

CONTENDERS = ("eager", "fusewright", "fusewright-freeze")
CASES = {"generate-dynamic-cache": "dynamic", "generate-static-cache": "static"}
NEW_TOKENS = 64
SECONDS = 20


def _generator(contender, model, cache):
    if contender != "eager":
        model = copy.deepcopy(model)
        options = {"freeze": contender.endswith("freeze")}
        model.forward = torch.compile(model.forward, backend="fusewright", options=options)
    prompt = torch.randint(1000, 20000, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    return partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), cache_implementation=cache, **settings
    )


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    for case in settings.cases(CASES) if entrants else ():
        torch.compiler.reset()
        model = MODELS["smollm2-decode"]().model.model
        expected = _generator("eager", model, CASES[case])()
        calls = {name: _generator(name, model, CASES[case]) for name in entrants}
        for name, call in calls.items():
            # A relative tolerance would let a neighbouring token through.
            if not all(torch.equal(call(), expected) for _ in range(2)):
                raise AssertionError(f"{name} does not give eager's tokens")
        times = race(calls, expected, settings, SECONDS)
        speedups[case] = speedup(times, "fusewright-freeze", ["eager"])
        cells = {name: f"{NEW_TOKENS / seconds:.1f} tokens/s" for name, seconds in times.items()}
        report.row("Greedy generation, prompt included", case, cells | {"speed-up": show(speedups[case], TIMES)})
    report.compare("Text generation with `freeze`, 16-bit weights", "Eager", speedups)
    report.worst_target("Generation with freeze against eager", speedups, at_least=2.5)
