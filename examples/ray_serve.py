"""Serves one archive from several replicas on Ray Serve, and keeps each conversation on one of them.

    pip install '.[serve]' 'ray[serve]'
    fusewright compile HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8 -o chat.fw
    python examples/ray_serve.py chat.fw --replicas 2 --threads 1

Each replica runs the application of `fusewright serve`. Its cache holds the earlier turns of its conversations, so it
reads only the new one. Ray's proxy routes without seeing a body, and OpenAI's clients name no session, so a light
deployment in front works the session out.

    client -> Ray's proxy -> Front --(consistent hash of the conversation's opening)--> Replica

It joins the cluster at RAY_ADDRESS, or starts a local one. Every node needs the archive at the same path, and the
FUSEWRIGHT_SEAL_KEY that it was compiled with, or else compiles it again.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import os
from pathlib import Path

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.config import RequestRouterConfig
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount

PLACES = 256  # requests that a replica holds at once
MOST_BODY_BYTES = 25 * 2**20  # no route takes more
MOST_JSON_BYTES = 4 * 2**20
ATTEMPTS = 3
QUIET = {"enable_access_log": False}  # a path is the client's text
LOST = {"error": {"message": "The replica was lost. Try again.", "type": "server_error", "param": None, "code": None}}


@serve.deployment(
    # Twice the places, so that it is the application that says 429, and at once.
    max_ongoing_requests=2 * PLACES,
    graceful_shutdown_timeout_s=600,
    logging_config=QUIET,
    request_router_config=RequestRouterConfig(
        request_router_class="ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
    ),
)
class Replica:
    def __init__(self, archive, threads, api_key):
        from fusewright.server import create_app  # here, so that only replicas import PyTorch

        self.app = create_app(archive, threads=threads, api_key=api_key, max_requests=PLACES)
        self.name = serve.get_replica_context().replica_id.unique_id

    async def answer(self, scope, body):
        """Yields the ASGI messages of the answer. Ray cancels this when the client leaves, which ends the work."""
        received = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        sent = asyncio.Queue()
        running = asyncio.create_task(self.app(scope, received.get, sent.put))
        running.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while (message := await sent.get()) is not None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"x-replica", self.name.encode())]
                yield message
        finally:
            received.put_nowait({"type": "http.disconnect"})
            await running


def conversation_of(body):
    """What every turn of a conversation has in common: its messages up to the user's first. None for other bodies."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        fields = json.loads(body[:MOST_JSON_BYTES])
        roles = [message["role"] for message in fields["messages"]]
        opening = fields.get("prompt_cache_key") or fields["messages"][: roles.index("user") + 1]
        return hashlib.sha256(json.dumps(opening, sort_keys=True).encode()).hexdigest()
    return None


@serve.deployment(max_ongoing_requests=4 * PLACES, logging_config=QUIET, ray_actor_options={"num_cpus": 0})
@serve.ingress()
class Front:
    def __init__(self, replicas):
        self.replicas = replicas.options(stream=True)

    def __serve_build_asgi_app__(self):
        return Starlette(routes=[Mount("", self.forward)])

    async def forward(self, scope, receive, send):
        if scope["type"] != "http":
            return
        body = bytearray()
        async for part in Request(scope, receive).stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                break  # it is enough for the replica to refuse
        session = conversation_of(body)
        replicas = self.replicas.options(session_id=session) if session else self.replicas
        keys = ("type", "method", "path", "query_string", "headers", "client")
        request = {key: scope[key] for key in keys}
        held = None  # the status and headers, which go out with the first part of the body
        has_begun = False
        for _ in range(ATTEMPTS):
            # A request changes nothing, so one whose replica dies can be sent to another.
            with contextlib.suppress(RayActorError):
                async for message in replicas.answer.remote(request, bytes(body)):
                    if message["type"] == "http.response.start":
                        held = message
                        continue
                    if not has_begun:
                        has_begun = True
                        await send(held)
                    await send(message)
                    if not message.get("more_body"):
                        return
            if has_begun:
                # Another replica would not go on from the same words, so the stream ends with an error.
                await send({"type": "http.response.body", "body": f"data: {json.dumps(LOST)}\n\n".encode()})
                return
        await JSONResponse(LOST, 503)(scope, receive, send)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="cores for each replica")
    parser.add_argument("--host", default="127.0.0.1", help="any other needs FUSEWRIGHT_API_KEY")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    api_key = os.environ.get("FUSEWRIGHT_API_KEY") or None
    if arguments.host != "127.0.0.1" and api_key is None:
        parser.error("--host needs a key in FUSEWRIGHT_API_KEY")

    serve.start(http_options={"host": arguments.host, "port": arguments.port}, logging_config=QUIET)
    replicas = Replica.options(num_replicas=arguments.replicas, ray_actor_options={"num_cpus": arguments.threads})
    application = Front.bind(replicas.bind(str(arguments.archive.resolve()), arguments.threads, api_key))
    with contextlib.suppress(KeyboardInterrupt):
        serve.run(application, blocking=True)
    serve.delete("default")  # lets the requests in hand finish


if __name__ == "__main__":
    main()
