"""The example of a deployment, on a local Ray cluster of its own."""

import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from server.harness import CHAT, HELLO, LOOPBACK, MODEL, PATIENCE, Site, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/ray_serve.py"
CONVERSATIONS = 24  # all would hash to one replica once in eight million runs
LOCAL_RAY = Path(__file__).with_name("local_ray.py")


@pytest.fixture
def cluster(chat_archive, tmp_path):
    """The example's process, and its site."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, (tmp_path / "log").open("w") as log:
        command = [sys.executable, LOCAL_RAY, home, EXAMPLE, chat_archive, "--port", str(port)]
        process = psutil.Popen(command, cwd=tmp_path, stdout=log, stderr=subprocess.STDOUT)
        try:
            wait_until(lambda: process.poll() is not None or "is ready at" in (tmp_path / "log").read_text())
            assert process.poll() is None, (tmp_path / "log").read_text()
            yield process, Site(port)
        finally:
            started = [process, *process.children(recursive=True)] if process.poll() is None else []
            if started:
                process.send_signal(signal.SIGINT)
            for each in psutil.wait_procs(started, 20)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def _replicas(process):
    found = []
    for each in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each] if ":default:Replica" in " ".join(each.cmdline()) else []
    return found


def _turn(site, messages, stream=False):
    """The replica that answered, and its text."""
    raw = site.client.chat.completions.with_raw_response.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=200, logit_bias={0: -100}, stream=stream
    )
    if stream:
        return raw.headers["x-replica"], "".join(each.choices[0].delta.content or "" for each in raw.parse())
    return raw.headers["x-replica"], raw.parse().choices[0].message.content


@pytest.mark.slow
def test_conversations_stay_on_their_replicas_and_outlive_one(cluster):
    process, site = cluster
    sockets = [each for child in [process, *process.children(recursive=True)] for each in child.net_connections()]
    listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == {LOOPBACK}

    openings = [[{"role": "user", "content": f"Question {each}"}] for each in range(CONVERSATIONS)]
    homes, answers = zip(*(_turn(site, each) for each in openings), strict=True)
    assert len(set(homes)) == 2
    for opening, home, answer in zip(openings, homes, answers, strict=True):
        assert _turn(site, [*opening, {"role": "assistant", "content": answer}, *HELLO], stream=True)[0] == home
    assert site.call(CHAT, {"messages": 1}).error["param"] == "messages"
    assert site.call("/v1/models", None, {"Origin": "https://example.com"}).status == 403

    stop = threading.Event()
    seen = []

    def load(number):
        stream = number % 3 == 0
        while not stop.is_set():
            try:
                replica, text = _turn(site, openings[number], stream)
            except openai.APIError as error:
                assert stream and "replica was lost" in str(error)  # only a stream that had begun may fail
            else:
                assert text == answers[number]
                seen.append((number, replica))

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        clients = [pool.submit(load, each) for each in range(CONVERSATIONS)]
        try:
            wait_until(lambda: len(seen) > CONVERSATIONS or any(each.done() for each in clients))
            victim, _ = _replicas(process)
            victim.kill()
            # Ray starts another, which takes some of the conversations.
            wait_until(lambda: {each for _, each in seen} - set(homes) or any(each.done() for each in clients))
        finally:
            stop.set()
        for each in clients:
            each.result(PATIENCE)
    assert [_turn(site, each)[1] for each in openings] == list(answers)
