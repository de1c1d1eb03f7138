"""The chat model of these suites: as a Generator, and in llama.cpp."""

import copy
import functools
import math

import torch

from benchmarks import llama_cpp_peer, real_data
from benchmarks.onnx_files import cached
from fusewright.generation import Generator
from fusewright.generation.contract import FIRST_CACHE_ARGUMENT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}  # each with llama.cpp's
MAX_LENGTH = 2048
BATCH = 8
# Exactly `max_new_tokens` steps of one token each.
PLAIN = {"prompt_lookup_num_tokens": 0, "eos_token_id": None}
# In nats. Far above what either format's rounding gives, so that only a broken contender fails.
LARGEST_REGRET = 1.0


@functools.cache
def model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@functools.cache
def generator(name):
    return Generator.compile(model(), MAX_LENGTH, BATCH, name)


def with_empty_cache(compiled):
    """A copy shares the code and the weights, but remembers no text."""
    return copy.copy(compiled)


def block_bytes(compiled):
    """What the cache holds for each block of tokens."""
    cache = compiled._instance.model.signature.slots[FIRST_CACHE_ARGUMENT:]
    return sum(math.prod(each.sizes[1:]) * each.dtype.itemsize for each in cache)


def gguf_file(name):
    def write(path):
        original = path.with_name("float32.gguf")
        llama_cpp_peer.write_gguf(model(), original, real_data.tokenizer(MODEL))
        llama_cpp_peer.quantise(original, path, FORMATS[name])

    return cached(f"chat-{FORMATS[name]}.gguf", MODEL, ["gguf", "llama-cpp-python", "transformers"], write)


def check_answer(contender, prompt, answer):
    """Greedy tokens part ways once rounding tips one choice, so each is judged by float32's logits at its place."""
    logits = model()(torch.tensor([[*prompt, *answer[:-1]]]), logits_to_keep=len(answer)).logits[0]
    regret = logits.amax(-1) - logits[range(len(answer)), answer]
    if not regret.mean() < LARGEST_REGRET:
        raise AssertionError(f"{contender} disagrees with eager, by {regret.mean():.2f} nats a token")
