"""A real server on 127.0.0.1, in a thread or as the command, and the clients that call it."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from fusewright.server import listening
from fusewright.server.app import app_of
from fusewright.server.limits import Limits
from fusewright.server.served import Served

MODEL = "tiny"
LOOPBACK = "127.0.0.1"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# Only a test that is failing waits this long.
PATIENCE = 300


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """In OpenAI's form."""
        assert set(self.json["error"]) == {"message", "type", "param", "code"}
        return self.json["error"]


class Site:
    def __init__(self, port, api_key=None):
        self.port = port
        self._authorisation = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # With strict validation, the client checks each answer against OpenAI's own types.
        self.client = openai.OpenAI(
            base_url=f"http://{LOOPBACK}:{port}/v1",
            api_key=api_key or "unused",
            max_retries=0,
            timeout=PATIENCE,
            _strict_response_validation=True,
        )

    def call(self, path, body=None, headers=None, method=None):
        """A body that is no dict goes as it is, and in chunks if it is an iterator."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=PATIENCE)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
            return reply_of(connection.getresponse())

    def begin(self, path, body, *headers, length=None):
        """A socket on which a request has been sent, or only the start of one whose `length` is more."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        lines = [f"POST {path} HTTP/1.1", f"Host: {LOOPBACK}", *headers]
        if "Transfer-Encoding: chunked" not in headers:
            lines.append(f"Content-Length: {length or len(body)}")
        connection = socket.create_connection((LOOPBACK, self.port), PATIENCE)
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics", headers=self._authorisation).body.decode())
        samples = (each for family in families for each in family.samples if each.name == name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_for_places(self, count):
        wait_until(lambda: self.metric("fusewright_requests_in_flight") == count)


def reply_of(response):
    return Reply(response.status, response.headers, response.read())


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return reply_of(response)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def running(task, api_key=None, **limits):
    server = listening.server_of(app_of(Served(task, MODEL, ()), api_key, Limits(**limits)))
    with listening.listener_at(LOOPBACK, 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        site = Site(listener.getsockname()[1], api_key)
        try:
            yield site
        finally:
            site.client.close()
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def command(*arguments, api_key=None):
    """Yields the process of `fusewright serve`, and its site."""
    main = "from fusewright.cli.main import main; main()"
    line = [sys.executable, "-c", main, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            greeting = process.stdout.readline()
            assert f" at http://{LOOPBACK}:" in greeting, process.communicate()
            yield process, Site(int(greeting.partition(f"{LOOPBACK}:")[2].split()[0]), api_key)
        finally:
            process.kill()
