"""Answers as bytes: JSON, and server-sent events."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

LAST_EVENT = b"data: [DONE]\n\n"
# No browser may guess that a text from a client or a model is a page.
NO_SNIFFING = {"x-content-type-options": "nosniff"}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_json(content), status, {**NO_SNIFFING, **(headers or {})}, "application/json")


def text_response(text: str) -> Response:
    return Response(text, headers=NO_SNIFFING, media_type="text/plain")


def event(content: Any) -> bytes:
    """One server-sent event. JSON escapes every line break, so no text can end it early."""
    return b"data: %s\n\n" % _json(content)


def _json(content: Any) -> bytes:
    return to_json(content, inf_nan_mode="null")
