"""A soak of many requests on many threads. None may change another's answer, and memory must stay flat."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.probes.process import run_probe
from benchmarks.probes.soak import THREADS, WORDS, Load
from benchmarks.report import MIB, duration
from benchmarks.suites.engine import chat
from fusewright.generation import Generator

CONTENDERS = ("fusewright",)
REQUESTS = 10_000
MOST_GROWTH_MIB = 8


def _small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=WORDS, initializer_range=0.2)
    return Generator.compile(LlamaForCausalLM(config).eval(), max_length=128)


CASES = {
    # The cache cannot hold all running requests, so some wait or are read again.
    "small-float32": (_small_llama, {"blocks": 40, "longest_prompt": 80, "longest_answer": 24}),
    "smollm2-int8": (partial(chat.generator, "int8"), {"blocks": 136, "longest_prompt": 24, "longest_answer": 8}),
}


def _soak(make_generator, sizes):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "soaked.fw"
        make_generator().save(path)
        return run_probe("soak", path, *Load(torch.get_num_threads(), REQUESTS, **sizes))


def run(settings, report):
    wrong = {}
    growths = {}
    for name in settings.cases(CASES) if settings.entrants(CONTENDERS) else ():
        wrong[name], resident, seconds = _soak(*CASES[name])
        growths[name] = (resident[-1] - resident[0]) / MIB
        cells = {
            "time": duration(seconds),
            "not as when alone": str(wrong[name]),
            "resident MiB after each fifth": ", ".join(f"{each / MIB:.0f}" for each in resident),
        }
        report.row(f"{REQUESTS:,} requests on {THREADS} threads", name, cells)
    report.worst_target("Answers that are not as when alone", wrong, "{}", at_most=0)
    report.worst_target("MiB of growth after the first fifth", growths, "{:.1f}", at_most=MOST_GROWTH_MIB)
