"""Many threads send requests of random lengths, some of which are cancelled or fail. None may change another's."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.probes.server import resident_bytes
from benchmarks.report import MIB, duration
from benchmarks.suites.engine import chat
from fusewright.generation import Generator

CONTENDERS = ("fusewright",)
REQUESTS = 10_000
# Each is first answered alone, and then sent many times.
DISTINCT_REQUESTS = 400
THREADS = 32
# Memory is read after each of so many parts of the run. The first fills the cache and the threads' heaps.
PARTS = 5
WORDS = 1000
MOST_GROWTH_MIB = 8


def _small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=WORDS, initializer_range=0.2)
    return Generator.compile(LlamaForCausalLM(config).eval(), max_length=128)


@dataclass(frozen=True)
class Case:
    compile: object
    blocks: int  # in the cache
    longest_prompt: int
    longest_answer: int


CASES = {
    # The cache has room for a third of the running requests, so the others wait or are read again.
    "small-float32": Case(_small_llama, blocks=40, longest_prompt=80, longest_answer=24),
    "smollm2-int8": Case(partial(chat.generator, "int8"), blocks=136, longest_prompt=24, longest_answer=8),
}


class _Fault(Exception):
    pass


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    settings: dict
    mishap: str | None  # which befalls it once it has `mishap_after` tokens
    mishap_after: int


def _draw_request(case, starts, draw):
    length = draw.randint(1, case.longest_prompt)
    shared = draw.choice(starts)[: draw.randint(0, length)]
    prompt = shared + [draw.randrange(WORDS) for _ in range(length - len(shared))]
    count = draw.randint(1, case.longest_answer)
    searches = [{}, {"do_sample": True, "seed": draw.getrandbits(32), "top_p": 0.9}, {"num_beams": 2}]
    (search,) = draw.choices(searches, [6, 3, 1])
    (mishap,) = draw.choices([None, "cancel", "fail", "refuse"], [16, 0 if "num_beams" in search else 2, 1, 1])
    return Request(prompt, search | {"max_new_tokens": count, "eos_token_id": None}, mishap, draw.randrange(count))


class _CancellingStreamer:
    """A Ctrl-C falls on the caller's thread, as its streamer's code does."""

    def __init__(self, after):
        self.parts = []
        self._after = after

    def put(self, tokens):
        self.parts.append(tokens.tolist())
        if len(self.parts) > self._after + 1:
            raise KeyboardInterrupt

    def end(self):
        pass


def _outcome(generator, request):
    """The tokens, or else the kind of error and what was streamed before it."""
    streamer = _CancellingStreamer(request.mishap_after)

    def failing(tokens, scores):
        if tokens.shape[1] == len(request.prompt) + request.mishap_after:
            raise _Fault
        return scores

    mishaps = {
        None: ({}, ()),
        "cancel": ({"streamer": streamer}, KeyboardInterrupt),
        "fail": ({"logits_processor": [failing]}, _Fault),
        "refuse": ({"max_new_tokens": generator.max_length}, ValueError),
    }
    arguments, foreseen = mishaps[request.mishap]
    try:
        return generator.generate(torch.tensor([request.prompt]), **request.settings | arguments).tolist()
    except foreseen as error:
        return type(error), streamer.parts


def _soak(case):
    """How many outcomes differ from those alone, the resident bytes after each part, and the seconds of all parts."""
    compiled = case.compile()
    generator = Generator(
        compiled._program, compiled._facts | {"cache_bytes": case.blocks * chat.block_bytes(compiled)}
    )
    draw = random.Random(0)
    starts = [[draw.randrange(WORDS) for _ in range(case.longest_prompt)] for _ in range(4)]
    requests = [_draw_request(case, starts, draw) for _ in range(DISTINCT_REQUESTS)]
    alone = [_outcome(chat.with_empty_cache(generator), each) for each in requests]
    if any((request.mishap is None) != isinstance(each, list) for request, each in zip(requests, alone, strict=True)):
        raise AssertionError("a request that was meant to end early did not")

    def count_differing(numbers):
        return sum(_outcome(generator, requests[each]) != alone[each] for each in numbers)

    differing = 0
    resident = []
    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(PARTS):
            numbers = draw.choices(range(len(requests)), k=REQUESTS // PARTS)
            differing += sum(threads.map(count_differing, (numbers[each::THREADS] for each in range(THREADS))))
            gc.collect()
            resident.append(resident_bytes())
    return differing, resident, time.perf_counter() - start


def run(settings, report):
    wrong = {}
    growths = {}
    for name in settings.cases(CASES) if settings.entrants(CONTENDERS) else ():
        wrong[name], resident, seconds = _soak(CASES[name])
        growths[name] = (resident[-1] - resident[0]) / MIB
        cells = {
            "time": duration(seconds),
            "not as when alone": str(wrong[name]),
            "resident MiB after each fifth": ", ".join(f"{each / MIB:.0f}" for each in resident),
        }
        report.row(f"{REQUESTS:,} requests on {THREADS} threads", name, cells)
    report.worst_target("Answers that are not as when alone", wrong, "{}", at_most=0)
    report.worst_target("MiB of growth after the first fifth", growths, "{:.1f}", at_most=MOST_GROWTH_MIB)
