"""Carries the events of a task's stream from the thread that generates to the event loop, and on to a client."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fusewright.hub.text.events import Event, Failed, Finished
from fusewright.hub.text.stream import Stream
from fusewright.server import wire
from fusewright.server.errors import api_error
from fusewright.server.gate import Exchange

# The loop shares its cores with the kernels, so to wake it for each token would slow every step. After its first
# text, a stream is written at multiples of this, which lets one wake serve all streams.
_TICK_SECONDS = 0.04
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no", **wire.NO_SNIFFING}


class _EventStream(Response):
    """Ends the response in the same write as its last event, at which OpenAI's clients stop reading.

    Otherwise they could not use the connection again. `next_part` gives some bytes, and whether they are the last.
    """

    media_type = "text/event-stream"

    def __init__(self, next_part: Callable[[], Awaitable[tuple[bytes, bool]]]) -> None:
        self.init_headers(_STREAM_HEADERS)
        self._next_part = next_part

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        is_last = False
        while not is_last:
            part, is_last = await self._next_part()
            await send({"type": "http.response.body", "body": part, "more_body": not is_last})


class Feed:
    """Starts a stream, which is cancelled when its exchange ends."""

    def __init__(self, stream: Stream, exchange: Exchange) -> None:
        self._exchange = exchange
        self._loop = asyncio.get_running_loop()
        self._events = deque[Event]()
        self._woken = asyncio.Event()
        self._is_waiting = False  # for any event, and not only for the last
        exchange.at_end(stream.cancel)
        stream.start(self._hear)

    async def whole(self) -> tuple[list[Event], Finished]:
        await self._woken.wait()
        events = self._take()
        finished = events.pop()
        assert isinstance(finished, Finished)
        return events, finished

    def response(self, encode: Callable[[list[Event]], bytes]) -> Response:
        """Server-sent events, which `encode` makes of each few of the stream's."""
        has_begun = False

        async def next_part() -> tuple[bytes, bool]:
            nonlocal has_begun
            await self._wait(has_begun)
            try:
                events = self._take()
                part = encode(events)
            except Exception as error:
                # The status has been sent, so the protocol puts the error in the stream.
                failure = api_error(error)
                self._exchange.status = failure.status
                return wire.event(failure.content()), True
            if not has_begun:
                has_begun = True
                self._exchange.metrics.first_token_seconds.observe(time.perf_counter() - self._exchange.start)
            return part, isinstance(events[-1], Finished)

        return _EventStream(next_part)

    async def _wait(self, waits_for_tick: bool) -> None:
        if waits_for_tick:
            tick = self._loop.call_later(_TICK_SECONDS - self._loop.time() % _TICK_SECONDS, self._woken.set)
            await self._woken.wait()
            tick.cancel()
        while not self._events:
            self._woken.clear()
            self._is_waiting = True
            if not self._events:  # one that came just before the flag was set has woken no one
                await self._woken.wait()
            self._is_waiting = False
        self._woken.clear()

    def _hear(self, event: Event) -> None:
        """Runs on the thread that generates."""
        self._events.append(event)
        if self._is_waiting or isinstance(event, Finished | Failed):
            self._is_waiting = False
            self._loop.call_soon_threadsafe(self._woken.set)

    def _take(self) -> list[Event]:
        events = [self._events.popleft() for _ in range(len(self._events))]
        last = events[-1]
        if isinstance(last, Failed):
            raise last.error
        if isinstance(last, Finished):
            self._exchange.metrics.prompt_tokens.inc(last.prompt_tokens)
            self._exchange.metrics.completion_tokens.inc(last.completion_tokens)
        return events
