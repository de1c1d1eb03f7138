"""Eight clients stream from SmolLM2-135M, beside llama.cpp's server and the same Generator with no server."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks import llama_cpp_peer, real_data
from benchmarks.harness import FINALISTS, wait_for_idle_threads
from benchmarks.report import SHARE, TIMES, duration, show
from benchmarks.suites.engine import chat
from benchmarks.suites.engine.users import NEW_TOKENS, PROMPT, SECONDS_APART, USERS
from benchmarks.suites.http import client, llama_server, servers
from fusewright.generation import Generator

CONTENDERS = OURS, ALONE, PEER = "fusewright", "Generator", "llama.cpp"
ROUNDS = 7
SLOT_TOKENS = 256
SCREENING_TOKENS = 64
# A Generator drafts from its own text by default, so the peer may too.
DRAFTS = ("ngram-simple", "ngram-map-k", "ngram-mod")


class Round(NamedTuple):
    tokens_per_second: float
    first_token_seconds: float | None  # the mean over the clients
    answers: list[str]


def _questions(number):
    """Those of one round. No other round has them, so no cache holds more than the template's opening."""
    passages = real_data.passages(chat.MODEL, (number + 1) * USERS, PROMPT)[-USERS:]
    # llama.cpp cuts two spaces before a digit otherwise than transformers does.
    texts = (each.strip() for each in real_data.tokenizer(chat.MODEL).batch_decode(passages))
    return [f"Write a long essay about this: {each}" for each in texts]


def _over_http(port, questions, most_tokens=NEW_TOKENS):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    requests = [client.request(servers.CHAT, servers.chat_body(each, most_tokens, **streamed)) for each in questions]

    async def user(number):
        await asyncio.sleep(number * SECONDS_APART)
        return await client.ask(port, requests[number])

    async def everyone():
        return await asyncio.gather(*map(user, range(len(requests))))

    replies = client.run(everyone())
    seconds = max(each.parts[-1][0] for each in replies) - replies[0].sent_at
    usages = [event["usage"] for each in replies for _, event in each.events() if event.get("usage")]
    for question, usage in zip(questions, usages, strict=True):
        if usage["prompt_tokens"] != real_data.chat_prompt(chat.MODEL, question).numel():
            raise AssertionError("a server read other tokens than transformers does")
    waits = [each.texts()[0][0] - each.sent_at for each in replies]
    tokens = sum(each["completion_tokens"] for each in usages)
    return Round(tokens / seconds, sum(waits) / len(waits), [each.text() for each in replies])


def _on_threads(generator, questions):
    prompts = [real_data.chat_prompt(chat.MODEL, each) for each in questions]

    def user(number):
        time.sleep(max(start + number * SECONDS_APART - time.perf_counter(), 0))
        prompt = prompts[number]
        tokens = generator.generate(prompt, prompt >= 0, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokens[0, prompt.numel() :].tolist()

    with ThreadPoolExecutor(len(prompts)) as threads:
        start = time.perf_counter()
        answers = list(threads.map(user, range(len(prompts))))
        seconds = time.perf_counter() - start
    texts = real_data.tokenizer(chat.MODEL).batch_decode(answers, skip_special_tokens=True)
    return Round(sum(map(len, answers)) / seconds, None, texts)


def _peer(name, options):
    return llama_server.serving(chat.gguf_file(name), USERS, SLOT_TOKENS, options)


def _finalists(name):
    """The peer's fastest settings of its cache, and the fastest of those with its fastest drafts."""

    def rate(options, most_tokens):
        with _peer(name, options) as port:
            return _over_http(port, _questions(0), most_tokens).tokens_per_second

    plain = map(llama_server.options_of, llama_cpp_peer.tunings(USERS))
    fastest = sorted(plain, key=partial(rate, most_tokens=SCREENING_TOKENS), reverse=True)[:FINALISTS]
    drafting = [(*fastest[0], "--spec-type", each) for each in DRAFTS]
    return [*fastest, max(drafting, key=partial(rate, most_tokens=NEW_TOKENS))]


def _check(contender, call):
    questions = _questions(0)
    for question, answer in zip(questions, call(questions).answers, strict=True):
        prompt = real_data.chat_prompt(chat.MODEL, question)[0].tolist()
        chat.check_answer(contender, prompt, real_data.tokenizer(chat.MODEL)(answer).input_ids)


def _measure(name, entrants, rounds):
    """The rounds of each contender. The peer's are under its options."""
    with contextlib.ExitStack() as stack:
        calls = {}
        for options in _finalists(name) if PEER in entrants else ():
            calls[options] = partial(_over_http, stack.enter_context(_peer(name, options)))
        if OURS in entrants:
            calls[OURS] = partial(
                _over_http, stack.enter_context(servers.serving(servers.archive(chat.MODEL, name))).port
            )
        if ALONE in entrants:
            calls[ALONE] = partial(_on_threads, Generator.load(servers.archive(chat.MODEL, name)))
        for contender, call in calls.items():
            _check(contender, call)
        names = list(calls)
        measured = {each: [] for each in names}
        for number in range(1, rounds + 1):
            first = number % len(names)
            for contender in names[first:] + names[:first]:
                questions = _questions(number)
                wait_for_idle_threads()
                measured[contender].append(calls[contender](questions))
        return measured


def _ratio(measured, field, ours, other):
    """The median over the rounds, since each has questions of its own."""
    if ours not in measured or other not in measured:
        return None
    return median(getattr(a, field) / getattr(b, field) for a, b in zip(measured[ours], measured[other], strict=True))


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    shares = {}
    waits = {}
    for name in settings.cases(chat.FORMATS) if entrants else ():
        measured = _measure(name, entrants, settings.with_rounds(ROUNDS).rounds)
        rates = {each: median(one.tokens_per_second for one in rounds) for each, rounds in measured.items()}
        served = (each for each in measured if each != ALONE)
        firsts = {each: median(one.first_token_seconds for one in measured[each]) for each in served}
        peers = [each for each in measured if each not in CONTENDERS]
        best = max(peers, key=rates.get, default=None)
        quickest = min(peers, key=firsts.get, default=None)
        speedups[name] = _ratio(measured, "tokens_per_second", OURS, best)
        shares[name] = _ratio(measured, "tokens_per_second", OURS, ALONE)
        waits[name] = _ratio(measured, "first_token_seconds", OURS, quickest)
        cells = {
            OURS: show(rates.get(OURS), "{:.0f}"),
            "its Generator alone": show(rates.get(ALONE), "{:.0f}"),
            PEER: show(rates.get(best), "{:.0f}"),
            "its best settings": show(best and " ".join(best), "`{}`"),
            "first token": duration(firsts.get(OURS)),
            "llama.cpp's first token": duration(firsts.get(quickest)),
            "speed-up": show(speedups[name], TIMES),
        }
        report.row(f"Tokens per second of {USERS} clients", name, cells)
    report.compare("Chat over HTTP, int8 and int4", "llama.cpp's server", speedups)
    report.worst_target("Tokens per second against llama.cpp's server", speedups, at_least=2)
    report.worst_target("Time to the first token, over llama.cpp's", waits, at_most=1)
    report.worst_target("Share of the rate of the Generator alone", shares, SHARE, at_least=0.9)
