"""Ten minutes of load on a chat server and an embedding server at once, with disconnects and bad requests.

A round is a minute, so `--rounds` sets the length.
"""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks import real_data
from benchmarks.harness import TOLERANCE
from benchmarks.report import MIB
from benchmarks.suites.engine import chat
from benchmarks.suites.engine.soak import MOST_GROWTH_MIB
from benchmarks.suites.http import client, embedding, servers

CONTENDERS = ("fusewright",)
MINUTES = 10
PARTS = 5
CLIENTS = 16
PLACES = 14  # fewer than the clients, so that some get a 429
GOOD_REQUESTS = 48
FILLER_TOKENS = 256
SCHEMA = {"type": "object", "properties": {"topic": {"type": "string", "maxLength": 20}}, "required": ["topic"]}


class Load(NamedTuple):
    model: str
    quantize: str | None
    good: Callable  # makes a request of a sentence and its number
    read: Callable  # what must be the same in every reply to a request
    agree: Callable
    path: str
    valid: dict  # a body
    refused: list[dict]  # changes to it
    longest_stay: float  # of a client that leaves, in seconds
    cached_tokens: int = 0  # more than its cache holds


def _chat_request(number, sentence):
    variants = [
        {},
        {"temperature": 0.8, "seed": number, "n": 2},
        {"stop": [" the", "."], "logprobs": True, "top_logprobs": 2},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "topic", "schema": SCHEMA}}},
    ]
    fields = {"stream": number % 3 > 0, **variants[number % len(variants)]}
    return client.request(servers.CHAT, servers.chat_body(sentence, 24, **fields))


def _chat_texts(reply):
    if not reply.parts[0][1].startswith(b"data:"):
        return {each["index"]: each["message"]["content"] for each in reply.json()["choices"]}
    texts = {}
    for _, event in reply.events():
        if "error" in event:
            return event
        for each in event["choices"]:
            texts[each["index"]] = texts.get(each["index"], "") + (each["delta"].get("content") or "")
    return texts


LOADS = {
    "smollm2-int8": Load(
        chat.MODEL,
        "int8",
        _chat_request,
        _chat_texts,
        dict.__eq__,
        servers.CHAT,
        servers.chat_body("Hello", 8),
        [
            {"messages": []},
            {"messages": [{"role": "user", "content": "word " * 10_000}]},
            {"temperature": "hot"},
            {"audio": {}},
            {"n": 10**6},
            {"logit_bias": {"99999999": 1}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
        ],
        0.3,
        cached_tokens=70_000,
    ),
    "minilm-float32": Load(
        servers.EMBEDDER,
        None,
        lambda _, sentence: embedding.request_of(sentence),
        embedding.vector_of,
        lambda a, b: torch.allclose(a, b, atol=TOLERANCE),
        servers.EMBEDDINGS,
        {"input": "Hello"},
        [{"input": []}, {"input": [10**8]}, {"input": ["a"] * 5000}, {"dimensions": 10**6}, {"encoding_format": "hex"}],
        0.02,
    ),
}


def _bad_requests(load):
    return [
        *(client.request(load.path, load.valid | each) for each in load.refused),
        client.request(load.path, load.valid | {"model": "another"}),
        client.request(load.path, load.valid, "Origin: https://example.com"),
        client.request(load.path, b'{"input": "cut sh'),
        client.request(load.path, b"[" * 10_000),
        client.request(load.path, b"\xff\xfe"),
        client.request(load.path, b" " * 5 * MIB),
        client.request("/nowhere", b""),
    ]


async def _fill_cache(port, tokens):
    """Its memory is touched only as it fills, which would look like a leak."""
    for number in range(tokens // FILLER_TOKENS):
        body = {"prompt": [100 + number] * FILLER_TOKENS, "max_tokens": 1}
        if (await client.ask(port, client.request("/v1/completions", body))).status != 200:
            raise AssertionError("the server refused a prompt that was to fill its cache")


async def _one_client(port, load, known, bad, chance, counts, until):
    while time.perf_counter() < until:
        request, expected = chance.choice(known)
        kind = chance.choices(["good", "left", "cut off", "bad"], [70, 15, 3, 12])[0]
        if kind in ("left", "cut off"):
            message = request if kind == "left" else request[: chance.randrange(len(request))]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(client.ask(port, message), chance.uniform(0, load.longest_stay))
            counts["left"] += 1
            continue
        reply = await client.ask(port, chance.choice(bad) if kind == "bad" else request)
        if reply.status >= 500:
            counts["5xx"] += 1
        elif reply.status == 429:
            counts["429"] += 1
            await asyncio.sleep(load.longest_stay)
        elif kind == "bad":
            counts["refused" if reply.status >= 400 and reply.json()["error"]["message"] else "wrong"] += 1
        else:
            counts["right" if reply.status == 200 and load.agree(load.read(reply), expected) else "wrong"] += 1


async def _soak(server, load, seconds):
    """The count of each outcome, and the resident bytes in a lull after each part."""
    import psutil

    await _fill_cache(server.port, load.cached_tokens)
    requests = [load.good(*each) for each in enumerate(real_data.sentences()[:GOOD_REQUESTS])]
    known = [(each, load.read(await client.ask(server.port, each))) for each in requests]
    bad = _bad_requests(load)
    chance = random.Random(0)
    counts = Counter()
    resident = []
    for _ in range(PARTS):
        until = time.perf_counter() + seconds / PARTS
        await asyncio.gather(
            *(_one_client(server.port, load, known, bad, chance, counts, until) for _ in range(CLIENTS))
        )
        await asyncio.sleep(0.5)
        resident.append(psutil.Process(server.pid).memory_info().rss)
    return counts, resident


async def _soak_all(started, seconds):
    return await asyncio.gather(*(_soak(server, LOADS[name], seconds) for name, server in started.items()))


def run(settings, report):
    names = settings.cases(LOADS) if settings.entrants(CONTENDERS) else []
    minutes = settings.with_rounds(MINUTES).rounds
    with contextlib.ExitStack() as stack:
        started = {}
        for name in names:
            path = servers.archive(LOADS[name].model, LOADS[name].quantize)
            threads = max(torch.get_num_threads() // len(names), 1)
            started[name] = stack.enter_context(servers.serving(path, "--max-requests", PLACES, threads=threads))
        outcomes = dict(zip(names, client.run(_soak_all(started, 60 * minutes)), strict=True))
    for name, (counts, resident) in outcomes.items():
        cells = {each: f"{counts[each]:,}" for each in ("right", "refused", "left", "429", "wrong", "5xx")}
        cells["resident MiB after each fifth"] = ", ".join(f"{each / MIB:.0f}" for each in resident)
        report.row(f"{minutes} minutes of {CLIENTS} clients", name, cells)
    report.worst_target("Answers of 5xx", {name: each[0]["5xx"] for name, each in outcomes.items()}, "{}", at_most=0)
    report.worst_target("Wrong answers", {name: each[0]["wrong"] for name, each in outcomes.items()}, "{}", at_most=0)
    growths = {name: (resident[-1] - resident[0]) / MIB for name, (_, resident) in outcomes.items()}
    report.worst_target("MiB of growth after the first fifth", growths, "{:.1f}", at_most=MOST_GROWTH_MIB)
