"""One user of SmolLM2-135M, beside llama.cpp: reading a prompt, decoding, a batch, and loading."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import llama_cpp_peer, real_data
from benchmarks.harness import finalists, speedup, take_turns
from benchmarks.peaks import share_of_peak_in_turns
from benchmarks.probes.process import run_probe
from benchmarks.report import SHARE, TIMES, duration, show
from benchmarks.suites.engine import chat
from fusewright.generation.contract import BLOCK

CONTENDERS = OURS, PEER = "fusewright", "llama.cpp"
PROMPT = 512
CONTEXTS = {16: 1.7, 2000: 2.5}  # each with its target
NEW_TOKENS = 32
SECONDS_PER_CASE = 5
ROUNDS = 5


def _answer_of_llama(context, prompt, cached, count):
    answer = [int(context.read(prompt[cached:], cached).argmax())]
    for place in range(len(prompt), len(prompt) + count - 1):
        answer.append(int(context.read(answer[-1:], place).argmax()))
    return answer


def _answer(generator, prompts, count):
    """That of the first row."""
    return generator.generate(prompts, max_new_tokens=count, **chat.PLAIN)[0, -count:].tolist()


def _decoding(generator, prompts):
    """A call that only decodes, since all of each prompt but its last token is in the cache."""
    _answer(generator, prompts, 1)
    return partial(_answer, generator, prompts, NEW_TOKENS)


def _compare(prompt, ours, peers, tokens, settings):
    """The speed-up over the fastest of `peers`, and the cells of its row. Each call gives an answer to `prompt`."""
    peers = finalists(peers)
    calls = peers | {OURS: ours}
    # Settings often give one and the same answer.
    for answer, contender in {tuple(call()): contender for contender, call in calls.items()}.items():
        chat.check_answer(contender, prompt, list(answer))
    times = take_turns(calls, settings.with_rounds(ROUNDS), SECONDS_PER_CASE, separate_pools=True)
    best = min(peers, key=times.get, default=None)
    gain = speedup(times, OURS, peers)
    return gain, {
        OURS: f"{tokens / times[OURS]:.0f}",
        PEER: show(best and tokens / times[best], "{:.0f}"),
        "its best settings": show(best, "{}"),
        "speed-up": show(gain, TIMES),
    }


def _prompt(generator, contexts, text, settings):
    prompt = text[0, :PROMPT].tolist()
    peers = {each: partial(_answer_of_llama, context, prompt, 0, 1) for each, context in contexts.items()}

    def ours():
        return _answer(chat.with_empty_cache(generator), text[:, :PROMPT], 1)

    gain, cells = _compare(prompt, ours, peers, PROMPT, settings)
    return gain, cells | {"of read bandwidth": "-"}


def _decode(length, generator, contexts, text, settings):
    prompt = text[0, :length].tolist()
    peers = {}
    for each, context in contexts.items():
        context.read(prompt, 0)
        peers[each] = partial(_answer_of_llama, context, prompt, length - 1, NEW_TOKENS)
    ours = _decoding(generator, text[:, :length])
    gain, cells = _compare(prompt, ours, peers, NEW_TOKENS, settings)
    share = share_of_peak_in_turns(ours, NEW_TOKENS * _bytes_per_token(generator, length), "read_bytes", rounds=3)
    return gain, cells | {"of read bandwidth": SHARE.format(share)}


def _bytes_per_token(generator, length):
    """The bytes of the weights, and of the filled part of the cache."""
    weights = sum(each.bytes for each in generator._instance.model.rounded)
    return weights + chat.block_bytes(generator) * (length + NEW_TOKENS // 2) // BLOCK


def _load_seconds(generator):
    """The time from `load` to the first token, in fresh processes with an empty disk cache."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chat.fw"
        generator.save(path)
        caches = ({"FUSEWRIGHT_CACHE_DIR": tempfile.mkdtemp(dir=folder)} for _ in range(3))
        return median(run_probe("first_token", path, torch.get_num_threads(), environment=each) for each in caches)


def _batch(generator, text, settings):
    """The tokens per second of a batch, and their ratio to those of one row."""
    prompts = text[:, : chat.BATCH * min(CONTEXTS)].view(chat.BATCH, -1)
    calls = {"one": _decoding(generator, prompts[:1]), "many": _decoding(generator, prompts)}
    times = take_turns(calls, settings.with_rounds(ROUNDS), SECONDS_PER_CASE / 2)
    return chat.BATCH * NEW_TOKENS / times["many"], chat.BATCH * times["one"] / times["many"]


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    if OURS not in entrants:
        return
    cases = {"prompt": _prompt} | {f"decode at {length}": partial(_decode, length) for length in CONTEXTS}
    speedups = {case: {} for case in cases}
    loads = {}
    for name in settings.cases(chat.FORMATS):
        generator = chat.generator(name)
        text = real_data.passages(chat.MODEL, 1, chat.MAX_LENGTH)
        with contextlib.ExitStack() as stack:
            contexts = {
                each: stack.enter_context(llama_cpp_peer.Context(chat.gguf_file(name), chat.MAX_LENGTH, tuning=each))
                for each in (llama_cpp_peer.tunings(sequences=1) if PEER in entrants else ())
            }
            for case, measure in cases.items():
                speedups[case][f"{name}, {case}"], cells = measure(generator, contexts, text, settings)
                report.row("Tokens per second", f"{name}, {case}", cells)
        loads[name] = _load_seconds(generator)
        rate, gain = _batch(generator, text, settings)
        cells = {"load to first token": duration(loads[name]), f"tokens per second of {chat.BATCH} rows": f"{rate:.0f}"}
        report.row("Loading, and a batch", name, cells | {"over one row": TIMES.format(gain)})
    peers = "llama.cpp's Q8_0 and Q4_0"
    prompts = speedups.pop("prompt")
    decodings = {case: gain for each in speedups.values() for case, gain in each.items()}
    report.compare("Reading a prompt, int8 and int4", peers, prompts)
    report.compare("Decoding, int8 and int4", peers, decodings)
    report.worst_target("Reading a prompt against llama.cpp", prompts, at_least=2.8)
    for length, least in CONTEXTS.items():
        report.worst_target("Decoding against llama.cpp", speedups[f"decode at {length}"], at_least=least)
    report.worst_target("Seconds from `load` to the first token", loads, "{:.2f}", at_most=1)
