"""A `Generator` of SmolLM2-135M beside llama.cpp: reading a prompt, decoding, a batch, and loading."""

import contextlib
import itertools
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import llama_cpp_peer, real_data
from benchmarks.harness import speedup, take_turns
from benchmarks.peaks import share_of_peak_in_turns
from benchmarks.probes.process import run_probe
from benchmarks.report import SHARE, TIMES, duration, show
from fusewright.generation import Generator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
CONTENDERS = OURS, PLAIN, FLASH = "fusewright", "llama.cpp", "llama.cpp-flash"
PROMPT = 512
CONTEXTS = (16, 2000)
NEW_TOKENS = 32
BATCH = 8
MAX_LENGTH = 2048
SECONDS_PER_CASE = 8
# Far above what either format's rounding gives, so that only a broken contender fails.
LARGEST_DIVERGENCE = 1.0


def _decode_in_llama(context, prompt):
    token = prompt[-1]
    for at in range(NEW_TOKENS):
        token = int(context.read([token], len(prompt) - 1 + at).argmax())


def _decoding(generator, prompts):
    """A call that only decodes. After the first, all of the prompt but its last token is in the cache."""
    call = partial(generator.generate, prompts, max_new_tokens=NEW_TOKENS, eos_token_id=None)
    call()
    return call


def _check(name, logits, expected):
    wanted, got = expected.log_softmax(-1), torch.as_tensor(logits).log_softmax(-1)
    if not (wanted.exp() * (wanted - got)).sum() < LARGEST_DIVERGENCE:
        raise AssertionError(f"{name} disagrees with eager")


def _against_llama(name, generator, contexts, model, text, settings, report):
    """Times prompts and decoding beside llama.cpp, and gives the speed-up by case."""
    expected = model(text[:, :PROMPT]).logits[:, -1]
    speedups = {}
    first = generator.generate(text[:, :PROMPT], max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    _check(OURS, first.logits[0], expected)
    for peer, context in contexts.items():
        _check(peer, context.read(text[0, :PROMPT].tolist(), 0), expected)

    def row(case, calls, tokens, **cells):
        times = take_turns(calls, settings, SECONDS_PER_CASE, separate_pools=True)
        speedups[f"{name}, {case}"] = gain = speedup(times, OURS, contexts)
        rates = {each: f"{tokens / seconds:.0f}" for each, seconds in times.items()}
        report.row("Tokens per second", f"{name}, {case}", rates | {"speed-up": show(gain, TIMES)} | cells)

    # Each prompt starts at another token, so that none is in the cache.
    prompts = (text[:, at : at + PROMPT] for at in itertools.cycle(range(1, 100)))
    calls = {peer: partial(context.read, text[0, :PROMPT].tolist(), 0) for peer, context in contexts.items()}
    calls[OURS] = lambda: generator.generate(next(prompts), max_new_tokens=1)
    row("prompt", calls, PROMPT, **{"of read bandwidth": "-"})
    for length in CONTEXTS:
        prompt = text[0, :length].tolist()
        for context in contexts.values():
            context.read(prompt, 0)
        calls = {peer: partial(_decode_in_llama, context, prompt) for peer, context in contexts.items()}
        calls[OURS] = _decoding(generator, text[:, :length])
        share = share_of_peak_in_turns(calls[OURS], NEW_TOKENS * _bytes_per_token(generator, length), "read_bytes")
        row(f"decode at {length}", calls, NEW_TOKENS, **{"of read bandwidth": SHARE.format(share)})
    return speedups


def _bytes_per_token(generator, length):
    """The bytes that decoding one token reads: the weights, and the filled part of the cache."""
    model = generator._instance.model
    per_place = sum(each.sizes[1] * each.sizes[3] * each.dtype.itemsize for each in model.signature.slots[3:])
    return sum(each.bytes for each in model.rounded) + per_place * (length + NEW_TOKENS // 2)


def _load_seconds(generator, folder):
    """The time from `load` to the first token, in fresh processes with an empty disk cache."""
    path = folder / "chat.fw"
    generator.save(path)
    caches = ({"FUSEWRIGHT_CACHE_DIR": tempfile.mkdtemp(dir=folder)} for _ in range(3))
    return median(run_probe("first_token", path, torch.get_num_threads(), environment=each) for each in caches)


def _batch_gain(name, one, model, text, settings):
    many = Generator.compile(model, MAX_LENGTH, BATCH, name)
    prompts = text[:, : BATCH * CONTEXTS[0]].view(BATCH, -1)
    calls = {"one": _decoding(one, prompts[:1]), "many": _decoding(many, prompts)}
    times = take_turns(calls, settings, SECONDS_PER_CASE / 2)
    return BATCH * NEW_TOKENS / times["many"], BATCH * times["one"] / times["many"]


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    cases = settings.cases(PEERS)
    if OURS not in entrants or not cases:
        return
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = real_data.passages(MODEL, 1, MAX_LENGTH)
    speedups = {}
    gains = {}
    loads = {}
    for name in cases:
        with tempfile.TemporaryDirectory() as place, contextlib.ExitStack() as stack:
            folder = Path(place)
            contexts = {}
            generator = Generator.compile(model, MAX_LENGTH, quantize=name)
            if peers := [each for each in entrants if each != OURS]:
                llama_cpp_peer.write_gguf(model, folder / "float32.gguf")
                llama_cpp_peer.quantise(folder / "float32.gguf", folder / "peer.gguf", PEERS[name])
            for peer in peers:
                context = llama_cpp_peer.Context(folder / "peer.gguf", MAX_LENGTH, flash_attention=peer == FLASH)
                contexts[peer] = stack.enter_context(context)
            speedups |= _against_llama(name, generator, contexts, model, text, settings, report)
            loads[name] = _load_seconds(generator, folder)
            rate, gains[name] = _batch_gain(name, generator, model, text, settings)
        cells = {"load to first token": duration(loads[name]), f"tokens per second of {BATCH} rows": f"{rate:.0f}"}
        report.row("Loading, and a batch", name, cells | {"over one row": TIMES.format(gains[name])})
    for kind, work, least in (("prompt", "Reading a prompt", 2), ("decode", "Decoding", 1.5)):
        own = {case: each for case, each in speedups.items() if kind in case}
        report.compare(f"{work}, int8 and int4", "llama.cpp's Q8_0 and Q4_0", own)
        report.worst_target(f"{work} against llama.cpp", own, at_least=least)
    report.worst_target("Seconds from `load` to the first token", loads, "{:.2f}", at_most=1)
    report.worst_target(f"A batch of {BATCH} over one row", gains, at_least=3)
