"""Why a task refuses a request. It does so before any work, so that a server can still choose its status."""

from fusewright.support.errors import ArgumentError, FusewrightError


class RequestError(ArgumentError):
    """A request cannot be honoured. `param` names the field as OpenAI's protocol does, and `code` is that of it too."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class TooLargeError(RequestError):
    """A field is past a stated limit."""


class BusyError(FusewrightError):
    """The queue is full, and the same request may succeed later."""
