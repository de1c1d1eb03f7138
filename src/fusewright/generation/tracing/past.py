"""What a cache answers when a model asks how many tokens came before, although each text of a step has its own."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fusewright.support.errors import CaptureError


class Past:
    """It allows only what gives each token its place: `arange(count) + past`, or `arange(past, past + count)`."""

    def __init__(self, places: Tensor, added: Any = None) -> None:
        self._places = places
        self._added = added

    def __add__(self, other: Any) -> Any:
        if self._added is not None:
            self._refuse()
        if not isinstance(other, Tensor):
            return Past(self._places, other)
        rows, count = self._places.shape
        if rows != 1 or other.numel() != count:
            self._refuse()
        # Anything else, such as a count of tokens, might carry something of one text over to the next.
        if not torch.compiler.is_exporting() and not torch.equal(other.flatten().long(), torch.arange(count)):
            self._refuse()
        return other + (self._places[0] - torch.arange(count)).view(other.shape)

    __radd__ = __add__

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        match function.__name__, args:
            case "add" | "__add__", (Tensor() as other, Past() as past) if not kwargs:
                return past + other
            case "arange", (Past() as start, Past() as stop) if stop._added is not None:
                return start + torch.arange(stop._added, **kwargs or {})
        cls._refuse()

    @staticmethod
    def _refuse(*_: object) -> NoReturn:
        raise CaptureError("the model takes all rows to have one length")

    __bool__ = __eq__ = __ne__ = __index__ = _refuse
