"""An HTTP client that costs a few microseconds a request, since all that it takes is taken from the server."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass, field

LOOPBACK = "127.0.0.1"


@dataclass
class Reply:
    sent_at: float
    status: int = 0
    parts: list = field(default_factory=list)  # when each part of the body came, and its bytes

    def json(self):
        return json.loads(b"".join(part for _, part in self.parts))

    def events(self):
        """Yields each server-sent event with the time at which it was whole."""
        pending = b""
        for moment, part in self.parts:
            *whole, pending = (pending + part).split(b"\n\n")
            for event in whole:
                if event.startswith(b"data: {"):
                    yield moment, json.loads(event.removeprefix(b"data: "))

    def texts(self):
        """Each piece of a streamed chat, with its time."""
        deltas = ((moment, choice["delta"]) for moment, event in self.events() for choice in event["choices"])
        return [(moment, delta["content"]) for moment, delta in deltas if delta.get("content")]

    def text(self):
        return "".join(piece for _, piece in self.texts())


def request(path, body, *headers):
    """The bytes of a POST, which are made before any timing starts."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", f"Host: {LOOPBACK}", "Content-Type: application/json", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


class Connection(asyncio.Protocol):
    """Sends one request at a time, and keeps the parts of its reply for later."""

    def connection_made(self, transport):
        import httptools

        self._transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._done = None

    def send(self, message):
        """A future of the reply."""
        self._reply = Reply(time.perf_counter())
        self._done = asyncio.get_running_loop().create_future()
        self._transport.write(message)
        return self._done

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, part):
        self._reply.parts.append((time.perf_counter(), part))

    def on_message_complete(self):
        self._reply.status = self._parser.get_status_code()
        if not self._done.done():
            self._done.set_result(self._reply)

    def connection_lost(self, error):
        if self._done is not None and not self._done.done():
            self._done.set_exception(error or ConnectionError("the server closed the connection"))


@contextlib.asynccontextmanager
async def connected(port):
    transport, connection = await asyncio.get_running_loop().create_connection(Connection, LOOPBACK, port)
    try:
        yield connection
    finally:
        transport.abort()


async def ask(port, message):
    """The reply, over a connection of its own."""
    async with connected(port) as connection:
        return await connection.send(message)


def run(coroutine):
    import uvloop

    return uvloop.run(coroutine)
