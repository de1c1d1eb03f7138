"""Errors in OpenAI's form."""

import logging
import traceback
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from fusewright.hub.errors import BusyError, RequestError, TooLargeError
from fusewright.server.wire import json_response

_log = logging.getLogger("fusewright.server")
_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "server_error",
}
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.REQUEST_TIMEOUT: {"connection": "close"},
}


class ApiError(Exception):
    """An answer that is no success. `param` names the field of the request that is to blame."""

    def __init__(self, status: HTTPStatus, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def content(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        # A message may quote a part of a template or a schema that is no valid text.
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.content(), self.status, _HEADERS.get(self.status))


def busy(reason: str) -> ApiError:
    return ApiError(HTTPStatus.TOO_MANY_REQUESTS, f"The server is busy: {reason}.", code="server_busy")


def api_error(error: Exception) -> ApiError:
    """What a client is told of an error. One that is not the request's fault is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BusyError):
        return busy(str(error))
    if isinstance(error, RequestError):
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE if isinstance(error, TooLargeError) else HTTPStatus.BAD_REQUEST
        return ApiError(status, str(error), error.param, error.code)
    if isinstance(error, HTTPException):
        return ApiError(HTTPStatus(error.status_code), error.detail)
    # The message is left out, since it may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s, at:\n%s", type(error).__name__, frames)
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"The server failed with {type(error).__name__}; see its log.")
