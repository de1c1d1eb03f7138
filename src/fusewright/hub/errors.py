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


def context_error(message: str, param: str) -> RequestError:
    return RequestError(message, param, "context_length_exceeded")


def checked_text(text: object, param: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    if not isinstance(text, str):
        raise RequestError(f"{param} must be text, not {type(text).__name__}", param)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{param} is not valid Unicode: it has half of a surrogate pair", param) from None
    return text
