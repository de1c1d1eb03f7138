"""What a route is given: a request, and the one model that the server has."""

import asyncio
from collections.abc import Collection
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request

from fusewright.server.bodies import Body
from fusewright.server.errors import ApiError
from fusewright.server.gate import Exchange

_Body = TypeVar("_Body", bound=Body)
# Checking a longer body could take milliseconds, during which no other client would be served.
_MOST_BYTES_ON_THE_LOOP = 32 * 1024


class Served(NamedTuple):
    task: Any
    model: str  # its name in answers
    aliases: Collection[str]  # other names that a request may give it

    def check_name(self, name: str | None) -> None:
        """An answer from another model than was asked for would be wrong, as its embeddings plainly are."""
        if name and name != self.model and name not in self.aliases:
            message = f"That model does not exist here. This server has only '{self.model}'."
            raise ApiError(HTTPStatus.NOT_FOUND, message, "model", "model_not_found")


class Call:
    def __init__(self, served: Served, request: Request) -> None:
        self.task = served.task
        self.model = served.model
        self.request = request
        self.exchange = Exchange.of(request)
        self._served = served

    async def json(self, kind: type[_Body]) -> _Body:
        body = self.exchange.body
        if len(body) <= _MOST_BYTES_ON_THE_LOOP:
            return self.checked(kind.from_json(body))
        return self.checked(await asyncio.to_thread(kind.from_json, body))

    def checked(self, body: _Body) -> _Body:
        """The body, unless it asks for another model."""
        self._served.check_name(body.model)
        return body
