"""The application: which routes there are, and which task answers each."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import prometheus_client
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from fusewright.hub import tasks
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks.inferring import infer_kind
from fusewright.hub.tasks.registry import check_kind, is_file
from fusewright.hub.tasks.task import Progress, silently
from fusewright.server import access, chat, completions, encoding, transcriptions, wire
from fusewright.server.errors import ApiError, api_error
from fusewright.server.gate import HEALTH, Gate
from fusewright.server.limits import Limits
from fusewright.server.metrics import Metrics
from fusewright.server.served import Call, Served
from fusewright.serving.program import FilePath, check_threads
from fusewright.support.errors import OptionError
from fusewright.support.options import Quantize, check_quantize

Endpoint = Callable[[Request], Awaitable[Response]]


class _Work(NamedTuple):
    answer: Callable[[Call], Awaitable[Response]]
    kinds: Collection[str]  # of the tasks that can do it
    takes_upload: bool = False


_WORK = {
    "/v1/chat/completions": _Work(chat.chat, ("text-generation", "seq2seq")),
    "/v1/completions": _Work(completions.complete, ("text-generation", "seq2seq")),
    "/v1/embeddings": _Work(encoding.embed, ("embedding",)),
    "/v1/rerank": _Work(encoding.rerank, ("reranking",)),
    "/v1/audio/transcriptions": _Work(transcriptions.transcribe, ("speech-to-text",), takes_upload=True),
}


def create_app(
    source: FilePath,
    task: str | None = None,
    *,
    quantize: Quantize = None,
    threads: int | None = None,
    trust: bool = False,
    api_key: str | None = None,
    max_requests: int = Limits.requests,
    progress: Progress = silently,
) -> FastAPI:
    """The application of `fusewright serve`, for an archive, a folder or a hub name. The rest are its options."""
    access.check_key(api_key)
    check_quantize(quantize)
    check_threads(threads)
    if type(max_requests) is not int or max_requests < 1:
        raise OptionError(f"max_requests must be a positive integer, not {max_requests!r}")
    if task is None and not is_file(source):
        with progress(f"Reading {source}"):
            task = infer_kind(Pretrained(source))
    if task is not None:
        routes_of(task)  # refuses before the compile
    loaded = tasks.load(source, task, quantize=quantize, threads=threads, trust=trust, progress=progress)
    aliases = {str(source), Path(source).name, Path(source).stem, loaded.name.rpartition("/")[2]}
    return app_of(Served(loaded, loaded.name, aliases), api_key, Limits(requests=max_requests))


def routes_of(kind: str) -> list[str]:
    """The paths at which a task works. It is an error if there are none."""
    check_kind(kind)
    if not (paths := [path for path, work in _WORK.items() if kind in work.kinds]):
        served = dict.fromkeys(each for work in _WORK.values() for each in work.kinds)
        raise OptionError(f"OpenAI's protocol has no route for {kind}; the server has them for {', '.join(served)}")
    return paths


def app_of(served: Served, api_key: str | None, limits: Limits) -> FastAPI:
    """Its routes read their own bodies. FastAPI's injection would cost more than all the rest of a request."""
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _refuse},
        telemetry={"tracing": False, "metrics": False, "logs": False},  # it would record paths and errors' messages
    )
    app.state.served = served
    app.state.recordings = asyncio.Semaphore(limits.recordings)
    metrics = Metrics()
    for path in _WORK:
        app.add_route(path, _working(served, path), ["POST"])
    telling = _telling(served, metrics)
    for path, endpoint in telling.items():
        app.add_route(path, endpoint, ["GET"])
    work_bytes = {path: limits.upload_bytes if work.takes_upload else limits.json_bytes for path, work in _WORK.items()}
    app.add_middleware(Gate, api_key, limits, metrics, work_bytes, telling.keys())
    return app


async def _refuse(request: Request, error: HTTPException) -> Response:
    response = api_error(error).response()
    response.headers.update(error.headers or {})
    return response


def _working(served: Served, path: str) -> Endpoint:
    own_paths = routes_of(served.task.kind)

    async def endpoint(request: Request) -> Response:
        if path not in own_paths:
            message = f"'{served.model}' is for {served.task.kind}, and answers only at {' and '.join(own_paths)}."
            raise ApiError(HTTPStatus.BAD_REQUEST, message, "model", "model_not_supported")
        return await _WORK[path].answer(Call(served, request))

    return endpoint


def _telling(served: Served, metrics: Metrics) -> dict[str, Endpoint]:
    """The routes that tell of the server, and make no work."""
    card: dict[str, Any] = {
        "id": served.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fusewright",
    }

    async def models(request: Request) -> Response:
        return wire.json_response({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        served.check_name(request.path_params["name"])
        return wire.json_response(card)

    async def health(request: Request) -> Response:
        return wire.json_response({"status": "ok"})

    async def figures(request: Request) -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    return {"/v1/models": models, "/v1/models/{name:path}": model, HEALTH: health, "/metrics": figures}
