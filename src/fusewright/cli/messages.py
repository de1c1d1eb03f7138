"""What the command says when it fails, and how it shows text that others wrote."""

import re

from fusewright.support.errors import FusewrightError

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENOUGH_TO_RECOGNISE = 100  # characters of a message


def inert(text: str) -> str:
    """The text, without the characters that would command a terminal."""
    return _CONTROL_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)


def first_cause(error: BaseException) -> BaseException:
    """The error at the start of a chain of `raise ... from`."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def explained(error: BaseException) -> str:
    """An error's whole message, and that of its first cause if it does not give that itself."""
    # Dynamo wraps a backend's error in advice of its own.
    error = getattr(error, "inner_exception", error)
    text = _message(error)
    cause = first_cause(error)
    opening = str(cause).strip().partition("\n")[0][:_ENOUGH_TO_RECOGNISE]
    if cause is error or opening in text:
        return text
    first_line = _message(cause).partition("\n")[0]
    return f"{text} ({first_line})"


def _message(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = str(error).strip()
    # Anyone else's may make no sense without its class, as a KeyError's does not.
    return text if isinstance(error, FusewrightError) else f"{type(error).__name__}: {text}".removesuffix(": ")
