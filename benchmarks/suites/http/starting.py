"""From before `fusewright serve` starts on a sealed archive, to the end of its first answer."""

import time
from statistics import median

from benchmarks.report import duration
from benchmarks.suites.engine import chat
from benchmarks.suites.http import client, embedding, servers

CONTENDERS = ("fusewright",)
ROUNDS = 5
QUESTION = "What is the capital of France?"


def _chat(port):
    reply = client.run(client.ask(port, client.request(servers.CHAT, servers.chat_body(QUESTION, 16))))
    if "Paris" not in reply.json()["choices"][0]["message"]["content"]:
        raise AssertionError(f"the first answer is wrong: {reply.json()}")


def _embed(port):
    vector = embedding.vector_of(client.run(client.ask(port, embedding.request_of(QUESTION))))
    if not abs(vector.norm() - 1) < 1e-4:
        raise AssertionError("the first embedding is not of length 1")


CASES = {
    "smollm2-int8": (chat.MODEL, "int8", _chat),
    "smollm2-float32": (chat.MODEL, None, _chat),
    "minilm-float32": (servers.EMBEDDER, None, _embed),
}


def _seconds(path, ask):
    start = time.perf_counter()
    with servers.serving(path) as server:
        ask(server.port)
        return time.perf_counter() - start


def run(settings, report):
    times = {}
    for name in settings.cases(CASES) if settings.entrants(CONTENDERS) else ():
        model, quantize, ask = CASES[name]
        path = servers.archive(model, quantize)
        times[name] = median(_seconds(path, ask) for _ in range(settings.with_rounds(ROUNDS).rounds))
        report.row("From the command to its first answer", name, {"time": duration(times[name])})
    report.worst_target("Seconds to the first answer", times, "{:.1f}", at_most=5)
