"""Imports what only an extra installs."""

import importlib
from typing import Any

from fusewright.support.errors import FusewrightError


class MissingExtraError(FusewrightError):
    """A package that an extra installs is not there."""


def require(module: str, extra: str = "hub") -> Any:
    """The module, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name}, which is not installed; run `pip install '.[{extra}]'` in a clone of Fusewright"
        ) from None
