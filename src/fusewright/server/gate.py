"""What every request passes through: access, limits, and the watch for a client that leaves."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from http import HTTPStatus
from typing import Self

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusewright.server import access
from fusewright.server.errors import ApiError, api_error, busy
from fusewright.server.limits import MIB, Limits
from fusewright.server.metrics import Metrics

HEALTH = "/health"
CLIENT_LEFT = 499  # nginx's status for it, which only the metrics show
_SCOPE_KEY = "fusewright.exchange"


class Exchange:
    """One request, from its first byte to the end of its answer."""

    def __init__(self, receive: Receive, send: Send, metrics: Metrics, patience_seconds: float) -> None:
        self.metrics = metrics
        self.start = time.perf_counter()
        self.body = b""
        self.status = CLIENT_LEFT  # until an answer is complete
        self._receive = receive
        self._send = send
        self._patience_seconds = patience_seconds
        self._sent_status = 0
        self._cancels: list[Callable[[], object]] = []
        # It expires when the client leaves, which cancels whatever the route is waiting for.
        self._presence = asyncio.timeout(None)

    @classmethod
    def of(cls, request: Request) -> Self:
        exchange: Self = request.scope[_SCOPE_KEY]
        return exchange

    @property
    def has_answered(self) -> bool:
        return bool(self._sent_status)

    def at_end(self, cancel: Callable[[], object]) -> None:
        """Has `cancel` called however the request ends, so that no work outlives it."""
        self._cancels.append(cancel)

    async def read_body(self, count_bytes: Callable[[int], None]) -> None:
        """`count_bytes` is told the length of each part before that is kept, and may refuse it."""
        body = bytearray()
        try:
            async with asyncio.timeout(self._patience_seconds):
                while (message := await self._receive())["type"] == "http.request":
                    count_bytes(len(message.get("body", b"")))
                    body += message.get("body", b"")
                    if not message.get("more_body"):
                        self.body = bytes(body)
                        return
        except TimeoutError:
            problem = f"The body did not arrive within {self._patience_seconds:g} seconds."
            raise ApiError(HTTPStatus.REQUEST_TIMEOUT, problem) from None
        raise ClientDisconnect

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        """Has `app` answer, unless the client leaves first."""
        watcher = asyncio.create_task(self._watch())
        try:
            async with self._presence:
                await app({**scope, _SCOPE_KEY: self}, self._replay, self._answer)
        except TimeoutError:
            if not self._presence.expired():
                raise
        finally:
            watcher.cancel()
            for cancel in self._cancels:
                cancel()
            self._cancels.clear()

    async def _answer(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._sent_status = message["status"]
            return await self._send(message)
        if not message.get("more_body") and self.status == CLIENT_LEFT:
            self.status = self._sent_status
        try:
            async with asyncio.timeout(self._patience_seconds):
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._presence.reschedule(0)

    async def _replay(self) -> Message:
        """Gives a route the body. None listens for the client to leave, since that cancels it."""
        return {"type": "http.request", "body": self.body}


class Gate:
    """ASGI middleware. `work_bytes` has the largest body at each path that makes work, and `telling` the others."""

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        limits: Limits,
        metrics: Metrics,
        work_bytes: Mapping[str, int],
        telling: Collection[str],
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._limits = limits
        self._metrics = metrics
        self._work_bytes = work_bytes
        self._routes = {*work_bytes, *telling}
        self._body_bytes: dict[Exchange, int] = {}  # of each request that holds a place
        self._held_bytes = 0
        metrics.in_flight.set_function(self._body_bytes.__len__)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        exchange = Exchange(receive, send, self._metrics, self._limits.patience_seconds)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            await self._serve(exchange, scope, path)
        except ClientDisconnect:
            pass
        except Exception as error:
            # A variable that kept the error would make a cycle with its traceback, and so keep the body too.
            refusal = api_error(error).response()
            exchange.status = refusal.status_code
            if not exchange.has_answered:
                await refusal(scope, receive, send)
        finally:
            self._held_bytes -= self._body_bytes.pop(exchange, 0)
            route = path if path in self._routes else "other"
            self._metrics.count_request(route, exchange.status, time.perf_counter() - exchange.start)

    async def _serve(self, exchange: Exchange, scope: Scope, path: str) -> None:
        headers = dict(scope["headers"])
        access.check_origin(headers)
        if self._api_key is None:
            access.check_local(scope, headers)
        elif path != HEALTH:
            access.check_bearer(headers, self._api_key)
        # Only these make work, so a full server still tells its health and its metrics.
        if scope["method"] == "POST" and (most_bytes := self._work_bytes.get(path)):
            _check_length(int(headers.get(b"content-length", 0)), most_bytes)
            if len(self._body_bytes) >= self._limits.requests:
                raise busy(f"it is at its limit of {self._limits.requests} requests")
            self._body_bytes[exchange] = 0
            await exchange.read_body(lambda count: self._hold(exchange, count, most_bytes))
        await exchange.run(self._app, scope)

    def _hold(self, exchange: Exchange, count: int, most_bytes: int) -> None:
        self._body_bytes[exchange] += count
        self._held_bytes += count
        _check_length(self._body_bytes[exchange], most_bytes)
        if self._held_bytes > self._limits.held_bytes:
            raise busy(f"the bodies of its requests have reached {self._limits.held_bytes / MIB:g} MiB")


def _check_length(length: int, most_bytes: int) -> None:
    if length > most_bytes:
        message = f"The body is over the limit of {most_bytes / MIB:g} MiB."
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message, code="request_too_large")
