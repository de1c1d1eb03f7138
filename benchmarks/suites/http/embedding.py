"""Clients that each send one sentence at a time, beside the same sentences as one batch with no server."""

import asyncio
import base64
from functools import partial

import numpy as np
import torch

from benchmarks import real_data
from benchmarks.harness import check_outputs, take_turns
from benchmarks.report import SHARE
from benchmarks.suites.http import client, servers
from fusewright.hub import tasks

CONTENDERS = OURS, BATCH = "fusewright", "one batch"
FORMATS = {"float32": None, "int8": "int8"}
CLIENTS = 32
SENTENCES = 1024
SECONDS_PER_CASE = 30


def request_of(text):
    """As OpenAI's client asks by default."""
    return client.request(servers.EMBEDDINGS, {"input": text, "encoding_format": "base64"})


def vector_of(reply):
    return torch.tensor(np.frombuffer(base64.b64decode(reply.json()["data"][0]["embedding"]), "<f4"))


async def _over_http(port, requests):
    replies = [None] * len(requests)
    waiting = enumerate(requests)

    async def one_client():
        async with client.connected(port) as connection:
            for number, request in waiting:
                replies[number] = await connection.send(request)

    await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
    return replies


def _measure(quantize, texts, settings):
    from sentence_transformers import SentenceTransformer

    path = servers.archive(servers.EMBEDDER, quantize)
    requests = list(map(request_of, texts))
    with servers.serving(path) as server:
        calls = {
            OURS: lambda: client.run(_over_http(server.port, requests)),
            BATCH: partial(tasks.load(path).embed, texts),
        }
        vectors = torch.stack(list(map(vector_of, calls[OURS]())))
        check_outputs(OURS, vectors, torch.as_tensor(calls[BATCH]()))
        if quantize is None:
            check_outputs(OURS, vectors, SentenceTransformer(servers.EMBEDDER).encode(texts, convert_to_tensor=True))
        return take_turns(calls, settings, SECONDS_PER_CASE, separate_pools=True)


def run(settings, report):
    texts = real_data.sentences()[:SENTENCES]
    shares = {}
    for name in settings.cases(FORMATS) if OURS in settings.entrants(CONTENDERS) else ():
        times = _measure(FORMATS[name], texts, settings)
        shares[name] = times[BATCH] / times[OURS]
        cells = {each: f"{len(texts) / times[each]:.0f}" for each in CONTENDERS}
        report.row(f"Sentences per second of {CLIENTS} clients", name, cells | {"share": SHARE.format(shares[name])})
    report.worst_target("Share of the rate of one large batch", shares, SHARE, at_least=0.8)
