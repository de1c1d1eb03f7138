"""Eight users of SmolLM2-135M who arrive at different times, beside one user and llama.cpp's parallel decoding."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from benchmarks import llama_cpp_peer, real_data
from benchmarks.harness import finalists, speedup, take_turns
from benchmarks.report import TIMES, show
from benchmarks.suites.engine import chat

CONTENDERS = OURS, PEER = "fusewright", "llama.cpp"
ALONE = "one user"
USERS = 8
PROMPT = 32
NEW_TOKENS = 128
SECONDS_APART = 0.025
SECONDS_PER_CASE = 10
ROUNDS = 5


def _on_threads(generator, prompts):
    """The answers, each from a thread of its own. No prompt is in the cache."""
    generator = chat.with_empty_cache(generator)
    start = time.perf_counter()

    def answer(user):
        time.sleep(max(start + user * SECONDS_APART - time.perf_counter(), 0))
        tokens = generator.generate(torch.tensor([prompts[user]]), max_new_tokens=NEW_TOKENS, **chat.PLAIN)
        return tokens[0, PROMPT:].tolist()

    # A single user calls from the main thread, and so has PyTorch's own team of threads.
    if len(prompts) == 1:
        return [answer(0)]
    # The threads end with the call. Teams that they left behind would make OpenMP spin less for llama.cpp too.
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(answer, range(len(prompts))))


def _in_llama(context, prompts):
    """Continuous batching: each step takes a token of each running user, and the prompts of those who have arrived."""
    answers = [[] for _ in prompts]
    start = time.perf_counter()
    while unfinished := [user for user, answer in enumerate(answers) if len(answer) < NEW_TOKENS]:
        time.sleep(max(start + unfinished[0] * SECONDS_APART - time.perf_counter(), 0))
        arrived = (time.perf_counter() - start) / SECONDS_APART
        pieces = {}
        for user in (each for each in unfinished if each <= max(arrived, unfinished[0])):
            answer = answers[user]
            pieces[user] = (answer[-1:], PROMPT + len(answer) - 1) if answer else (prompts[user], 0)
        for user, token in zip(pieces, context.read_each(pieces).argmax(-1).tolist(), strict=True):
            answers[user].append(token)
    return answers


def _measure(name, has_peer, settings):
    """The seconds of each contender, and the settings of llama.cpp that were timed."""
    generator = chat.generator(name)
    prompts = real_data.passages(chat.MODEL, USERS, PROMPT).tolist()
    with contextlib.ExitStack() as stack:
        peers = {}
        for each in llama_cpp_peer.tunings(USERS) if has_peer else ():
            context = llama_cpp_peer.Context(chat.gguf_file(name), PROMPT + NEW_TOKENS, sequences=USERS, tuning=each)
            peers[each] = partial(_in_llama, stack.enter_context(context), prompts)
        peers = finalists(peers)
        calls = peers | {OURS: partial(_on_threads, generator, prompts)}
        for contender, call in calls.items():
            for prompt, answer in zip(prompts, call(), strict=True):
                chat.check_answer(contender, prompt, answer)
        calls[ALONE] = partial(_on_threads, generator, prompts[:1])
        return take_turns(calls, settings.with_rounds(ROUNDS), SECONDS_PER_CASE), list(peers)


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    over_one = {}
    speedups = {}
    for name in settings.cases(chat.FORMATS) if OURS in entrants else ():
        times, peers = _measure(name, PEER in entrants, settings)
        best = min(peers, key=times.get, default=None)
        over_one[name] = USERS * times[ALONE] / times[OURS]
        speedups[name] = speedup(times, OURS, peers)
        cells = {
            ALONE: f"{NEW_TOKENS / times[ALONE]:.0f}",
            OURS: f"{USERS * NEW_TOKENS / times[OURS]:.0f}",
            PEER: show(best and USERS * NEW_TOKENS / times[best], "{:.0f}"),
            "its best settings": show(best, "{}"),
            "over one user": TIMES.format(over_one[name]),
            "speed-up": show(speedups[name], TIMES),
        }
        report.row(f"Tokens per second of {USERS} users", name, cells)
    report.compare("Eight users, int8 and int4", "llama.cpp's parallel decoding", speedups)
    report.worst_target(f"{USERS} users over one", over_one, at_least=3.5)
    report.worst_target(f"{USERS} users against llama.cpp", speedups, at_least=2)
