"""Runs the application on uvicorn."""

import gc
import os
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HEADER_BYTES = 64 * 1024
# After SIGTERM. It is how long OpenAI's clients wait for an answer.
_DRAINING_SECONDS = 600
# Longer than clients and proxies keep an idle connection, so that none sends a request just as it is closed.
_KEEP_ALIVE_SECONDS = 75


class _Protocol(HttpToolsProtocol):
    """httptools is uvicorn's quick parser, but it would gather headers without end."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too large.")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit:  # at a second Ctrl-C, where uvicorn would print a traceback for each request
            os._exit(128 + sig)


def listener_at(address: str, port: int) -> socket.socket:
    """Takes the port at once, so that one in use is no surprise after a long compile. Early clients wait their turn."""
    listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    # Connections inherit it. asyncio sets it only on those of a listener that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def server_of(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,  # a path and its query are the client's text
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAINING_SECONDS,
    )
    return _Server(config)


def run(app: ASGIApp, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until the requests in hand have their answers."""
    # A full collection of all that PyTorch and a compile leave behind would stall every stream.
    gc.freeze()
    server = server_of(app)
    # uvicorn raises the signal again when it has finished, which would make a clean end look like a kill.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    announce()
    server.run([listener])
