"""Access, limits, cancellation, failures and metrics."""

import asyncio
import contextlib
import gc
import logging
import threading

import openai
import pytest
from server.harness import CHAT, HELLO, MODEL, PATIENCE, reply_on, running, wait_until

from fusewright.hub.text.events import Delta, Failed, Finished
from fusewright.server import access
from fusewright.server.app import app_of
from fusewright.server.gate import Exchange
from fusewright.server.limits import MIB, Limits
from fusewright.server.served import Served
from fusewright.support.errors import OptionError

SHORT = {"messages": HELLO, "max_tokens": 2}
LONG = {"messages": HELLO, "max_tokens": 2000, "logit_bias": {"0": -100}}
SECRET = "swordfish"


class Held:
    """A chat task whose engine stops at each stream's first text, until it is released."""

    kind = "text-generation"

    def __init__(self, task):
        self.task = task
        self.events = []
        self.streams = []
        self.released = threading.Event()

    def chat(self, request):
        stream = self.task.chat(request)
        start = stream.start
        stream.start = lambda listener: start(lambda event: self._hear(listener, event))
        self.streams.append(stream)
        return stream

    def _hear(self, listener, event):
        listener(event)
        self.events.append(event)
        assert self.released.wait(PATIENCE)


@pytest.fixture
def held(chat_task):
    task = Held(chat_task)
    yield task
    task.released.set()


class Told:
    """A chat task whose streams are these events."""

    kind = "text-generation"

    def __init__(self, *events):
        self.events = events

    def chat(self, request):
        return self

    def start(self, listener):
        for event in self.events:
            listener(event)

    def cancel(self):
        pass


def test_the_models(site):
    (model,) = site.client.models.list()
    assert site.client.models.retrieve(MODEL) == model and model.id == MODEL
    with pytest.raises(openai.NotFoundError, match=MODEL):
        site.client.models.retrieve("an/other")
    with pytest.raises(openai.NotFoundError, match=MODEL):
        site.client.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match=CHAT):
        site.client.embeddings.create(model=MODEL, input="a")


def test_every_error_has_openais_form(site):
    for path in ("/", "/docs", "/openapi.json", "/v1/models/../../../etc/hostname"):
        assert (site.call(path).status, site.call(path).error["type"]) == (404, "invalid_request_error")
    reply = site.call(CHAT)
    assert (reply.status, reply.headers["allow"], reply.error["param"]) == (405, "POST", None)
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 100_000, b'{"n": NaN}', b'{"user": "\\ud800"}', b"9" * 10_000):
        reply = site.call(CHAT, body)
        assert reply.status == 400 and "JSON" in reply.error["message"]


def test_an_error_repeats_little_of_a_request(site):
    assert len(site.call(CHAT, SHORT | {"x" * MIB: 1}).body) < 1000
    assert len(site.call(CHAT, {"messages": [0] * MIB}).body) < 1000


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "example.com", "Origin": "http://example.com", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.example.com"},
        {"Host": "localhost:80@example.com"},
    ],
)
def test_no_other_page_can_call_it_even_by_rebinding_its_name(site, headers):
    replies = [site.call(CHAT, SHORT, headers), site.call("/metrics", None, headers)]
    for reply in [*replies, site.call(CHAT, None, headers, "OPTIONS")]:
        assert (reply.status, reply.error["type"]) == (403, "permission_error")
        assert not any(name.lower().startswith("access-control") for name in reply.headers)


def test_its_own_names_and_origin_are_let_in(site):
    own = f"localhost:{site.port}"
    assert site.call(CHAT, SHORT, {"Host": own, "Origin": f"http://{own}"}).status == 200
    assert site.call("/health", None, {"Sec-Fetch-Site": "none"}).json == {"status": "ok"}


def test_a_key_guards_all_but_health(chat_task):
    with running(chat_task, api_key=SECRET) as site:
        assert site.client.chat.completions.create(model=MODEL, **SHORT).choices
        for key in ("", "Bearer", f"Bearer {SECRET}x", f"Basic {SECRET}", SECRET, "Bearer é"):
            for path, body in [(CHAT, SHORT), ("/v1/models", None), ("/metrics", None), ("/health/../metrics", None)]:
                reply = site.call(path, body, {"Authorization": key})
                assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")
        assert site.call("/health").status == 200
        keyed = {"Authorization": f"bearer {SECRET}"}
        assert site.call(CHAT, SHORT, keyed | {"Host": "models.example.com"}).status == 200
        assert site.call(CHAT, SHORT, keyed | {"Origin": "https://example.com"}).status == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "::1", "127.0.0.2", "192.0.2.1", "example.com"])
def test_any_other_address_needs_a_key(host):
    with pytest.raises(OptionError, match="needs --api-key"):
        access.address_to_bind(host, None)
    with pytest.raises(OptionError, match="not empty"):
        access.address_to_bind(host, "")
    assert access.address_to_bind(host, SECRET) == host


def _statuses(app, client, body=b"", path="/health", send=None):
    """Calls the application with no socket."""
    sent = []

    async def call():
        received = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "client": (client, 1)}
        await app(scope | {"headers": [(b"host", b"localhost")]}, received.get, send or keep)

    async def keep(message):
        sent.append(message)

    asyncio.run(call())
    return [each["status"] for each in sent if "status" in each]


def test_without_a_key_another_machine_is_refused_whatever_serves_the_application():
    app = app_of(Served(Told(), MODEL, ()), None, Limits())
    assert [_statuses(app, each) for each in ("192.0.2.1", "unknown", "::1")] == [[403], [403], [200]]


def test_a_long_body_is_refused_before_it_is_sent(site):
    with site.begin(CHAT, b"", length=4 * MIB + 1) as connection:
        assert reply_on(connection).status == 413
    with site.begin("/v1/audio/transcriptions", b"", length=25 * MIB + 1) as connection:
        assert reply_on(connection).status == 413
    chunk = b"%x\r\n%s\r\n" % (MIB, b" " * MIB)
    with site.begin(CHAT, chunk * 5, "Transfer-Encoding: chunked") as connection:  # it never ends
        assert reply_on(connection).error["code"] == "request_too_large"
    with pytest.raises(openai.APIStatusError, match="413"):
        site.client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "a" * 20 * MIB}])
    assert (
        site.call(CHAT, iter([b'{"max_tokens": 1, "messages": [{"role": "user", ', b'"content": "a"}]}'])).status == 200
    )


def test_a_refused_body_does_not_wait_for_the_garbage_collector(site):
    gc.collect()
    gc.disable()
    try:
        assert site.call(CHAT, SHORT | {"user": SECRET, "unknown": 1}).status == 400
        site.wait_for_places(0)
        assert not [each for each in gc.get_objects() if type(each) is Exchange and SECRET.encode() in each.body]
    finally:
        gc.enable()


def test_a_long_schema_is_refused(site):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 200_000}}}
    reply = site.call(CHAT, SHORT | {"response_format": schema})
    assert (reply.status, reply.error["param"]) == (413, "response_format")


def test_a_long_list_of_messages_or_parts_is_refused(site):
    parts = [{"role": "user", "content": [{"type": "text", "text": ""}] * 4097}]
    for messages, param in [(HELLO * 4097, "messages"), (parts, "messages[0].content")]:
        reply = site.call(CHAT, {"messages": messages})
        assert (reply.status, reply.error["param"]) == (413, param)


def test_headers_without_end_are_refused(site):
    with pytest.raises(ConnectionError):
        site.begin(CHAT, b"", "X-Long: " + "a" * 64 * MIB)
    assert site.call("/health").status == 200


def test_a_full_server_says_429_and_still_tells_its_health(held):
    with running(held, requests=2) as site, site.begin(CHAT, SHORT) as first, site.begin(CHAT, SHORT) as second:
        site.wait_for_places(2)
        with pytest.raises(openai.RateLimitError) as raised:
            site.client.chat.completions.create(model=MODEL, **SHORT)
        assert raised.value.response.headers["retry-after"] == "1"
        assert site.call("/health").status == 200
        held.released.set()
        assert [reply_on(each).status for each in (first, second)] == [200, 200]
        assert site.call(CHAT, SHORT).status == 200


def test_the_bodies_of_all_requests_have_a_limit_together(chat_task):
    with running(chat_task, held_bytes=1000) as site:
        with site.begin(CHAT, b" " * 990, length=999):
            wait_until(lambda: site.call(CHAT, b" " * 20).status == 429)
        site.wait_for_places(0)
        assert site.call(CHAT, SHORT).status == 200


def test_a_client_that_stops_sending_loses_its_place(chat_task):
    with running(chat_task, patience_seconds=0.05) as site, site.begin(CHAT, b"{", length=2) as connection:
        assert reply_on(connection).status == 408
        site.wait_for_places(0)


def test_a_client_that_stops_reading_has_its_work_cancelled():
    task = Told(Delta(0, "a"))
    task.cancel = lambda: cancelled.append(True)
    cancelled = []

    async def stall(message):
        if message.get("more_body"):
            await asyncio.Event().wait()

    app = app_of(Served(task, MODEL, ()), None, Limits(patience_seconds=0.05))
    _statuses(app, "127.0.0.1", b'{"stream": true, "messages": [{"role": "user", "content": ""}]}', CHAT, stall)
    assert cancelled


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_cancel_their_work_whether_it_runs_or_waits(held, stream):
    with running(held) as site:
        with site.begin(CHAT, LONG | {"stream": stream}) as runs:
            wait_until(lambda: held.events)
            if stream:
                received = b""
                while b'"content"' not in received:  # text arrives while the answer is still being written
                    received += runs.recv(4096)
            with site.begin(CHAT, LONG | {"stream": stream}):
                wait_until(lambda: len(held.streams) == 2)
        site.wait_for_places(0)
        held.released.set()
        assert site.call(CHAT, SHORT).status == 200
        assert not held.task.compiled._current.engine._served
        assert sum(isinstance(each, Finished) for each in held.events) == 1
        assert site.metric("fusewright_requests_total", status="499") == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_told_to_the_client_and_logged_without_its_message(stream, caplog):
    with running(Told(Delta(0, "a"), Failed(KeyError(SECRET)))) as site:
        with pytest.raises(openai.APIError, match="KeyError") as raised:
            list(site.client.chat.completions.create(model=MODEL, messages=HELLO, stream=stream))
        assert raised.value.type == "server_error"
        wait_until(lambda: site.metric("fusewright_requests_total", status="500") == 1)
    assert "KeyError" in caplog.text and SECRET not in caplog.text + str(raised.value)


def test_metrics_count_requests_and_neither_they_nor_logs_hold_a_clients_text(chat_task, caplog):
    caplog.set_level(logging.DEBUG, "fusewright")
    messages = [{"role": "user", "content": SECRET}]
    with running(chat_task) as site:
        usage = site.call(CHAT, SHORT | {"messages": messages}).json["usage"]
        site.call(f"{CHAT}?{SECRET}", {"messages": messages, SECRET: SECRET})
        site.call(CHAT, {"messages": messages, "model": SECRET})
        site.call(f"/{SECRET}")
        with contextlib.suppress(openai.NotFoundError):
            site.client.models.retrieve(SECRET)
        counts = [site.metric("fusewright_requests_total", route=CHAT, status=each) for each in ("200", "400", "404")]
        assert counts == [1, 1, 1]
        assert site.metric("fusewright_request_seconds_count", route="other") == 2
        assert site.metric("fusewright_prompt_tokens_total") == usage["prompt_tokens"]
        assert site.metric("fusewright_completion_tokens_total") == usage["completion_tokens"]
        site.call(CHAT, SHORT | {"stream": True})
        assert site.metric("fusewright_first_token_seconds_count") == 1
        assert SECRET not in site.call("/metrics").body.decode() + caplog.text
