"""Many threads send requests of random lengths to one Generator, and some are cancelled or fail.

It has a process of its own, since the suites' malloc never gives memory back.
"""

import gc
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchmarks.probes.process import send
from benchmarks.probes.server import resident_bytes
from benchmarks.suites.engine import chat
from fusewright.generation import Generator

THREADS = 32
# Each request is first answered alone, and then sent about so many times.
REPEATS = 25
# Memory is read after each of so many parts of the run. The first fills the cache and the threads' heaps.
PARTS = 5
WORDS = 1000


class Load(NamedTuple):
    threads: int  # PyTorch's
    requests: int
    blocks: int  # in the cache
    longest_prompt: int
    longest_answer: int


class _Fault(Exception):
    pass


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    settings: dict
    mishap: str | None  # which befalls it once it has `mishap_after` tokens
    mishap_after: int


def _draw_request(load, starts, draw):
    length = draw.randint(1, load.longest_prompt)
    shared = draw.choice(starts)[: draw.randint(0, length)]
    prompt = shared + [draw.randrange(WORDS) for _ in range(length - len(shared))]
    count = draw.randint(1, load.longest_answer)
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


def main(path, load):
    """Sends how many outcomes differ from those alone, the resident bytes after each part, and the seconds of all."""
    torch.set_num_threads(load.threads)
    stored = Generator.load(path)
    generator = Generator(stored._program, stored._facts | {"cache_bytes": load.blocks * chat.block_bytes(stored)})
    draw = random.Random(0)
    starts = [[draw.randrange(WORDS) for _ in range(load.longest_prompt)] for _ in range(4)]
    requests = [_draw_request(load, starts, draw) for _ in range(load.requests // REPEATS)]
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
            numbers = draw.choices(range(len(requests)), k=load.requests // PARTS)
            differing += sum(threads.map(count_differing, (numbers[each::THREADS] for each in range(THREADS))))
            gc.collect()
            resident.append(resident_bytes())
    send([differing, resident, time.perf_counter() - start])


if __name__ == "__main__":
    main(sys.argv[1], Load(*map(int, sys.argv[2:])))
