"""`/v1/embeddings` and `/v1/rerank`. The task merges the requests that wait at one time into a batch."""

import asyncio
import base64
from concurrent.futures import Future
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from fusewright.hub.text.requests import Json
from fusewright.server import wire
from fusewright.server.bodies import Body, Fields, SomeObjects, Texts, each_text
from fusewright.server.served import Call


class EmbeddingBody(Body):
    input: Texts
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None
    prompt_name: str | None = None  # not OpenAI's: one of the model's own prompts, such as "query"


class Document(Fields):
    text: str


class RerankBody(Body):
    """OpenAI has no such route, so this is the form that Cohere and Jina share."""

    query: str
    documents: SomeObjects[str | Document]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


async def _outcome(call: Call, work: Future[Any]) -> tuple[Any, Json]:
    """The values and the usage. To cancel this, as a client does by leaving, is to cancel the work."""
    values, tokens = await asyncio.wrap_future(work)
    call.exchange.metrics.prompt_tokens.inc(tokens)
    return values, {"prompt_tokens": tokens, "total_tokens": tokens}


async def embed(call: Call) -> Response:
    body = await call.json(EmbeddingBody)
    work = call.task.submit(each_text(body.input), prompt_name=body.prompt_name, dimensions=body.dimensions)
    vectors, usage = await _outcome(call, work)
    if body.encoding_format == "base64":
        embeddings = [base64.b64encode(each.tobytes()).decode() for each in vectors]
    else:
        embeddings = vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(embeddings)]
    return wire.json_response({"object": "list", "data": data, "model": call.model, "usage": usage})


async def rerank(call: Call) -> Response:
    body = await call.json(RerankBody)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    scores, usage = await _outcome(call, call.task.submit(body.query, texts))
    results = []
    for index, score in sorted(enumerate(scores.tolist()), key=lambda each: -each[1])[: body.top_n]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        results.append({"index": index, "relevance_score": score, **document})
    return wire.json_response({"model": call.model, "results": results, "usage": usage})
