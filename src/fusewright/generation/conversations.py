"""The caches that a Generator keeps between calls, so that a chat's next turn reads only what is new."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fusewright.program.signature import TensorSlot
from fusewright.program.sizes import evaluate
from fusewright.serving.instance import Lock

# `[TOKENS, POSITIONS or MASK, row, place]`
Text = NDArray[np.int64]
TOKENS, POSITIONS, MASK = range(3)
MOST_KEPT = 4


class Conversation:
    """A cache, and the text whose keys and values it holds. Memory is touched only as it fills."""

    def __init__(self, slots: Sequence[TensorSlot], rows: int) -> None:
        with torch.inference_mode(False):
            self.cache = [
                torch.empty(rows, *(evaluate(size, {}) for size in each.sizes[1:]), dtype=each.dtype, device="cpu")
                for each in slots
            ]
        self.text: Text = np.empty((3, rows, 0), np.int64)

    def shared_length(self, text: Text) -> int:
        if text.shape[1] != self.text.shape[1]:
            return 0
        length = min(text.shape[2], self.text.shape[2])
        differs = (text[..., :length] != self.text[..., :length]).any((0, 1))
        return int(differs.argmax()) if differs.any() else length

    def copy_start(self, other: "Conversation", length: int) -> None:
        self.text = self.text[..., :0]
        if length:
            for own, theirs in zip(self.cache, other.cache, strict=True):
                own[:, :, :length] = theirs[:, :, :length]
            self.text = other.text[..., :length]


class Conversations:
    """The idle conversations, in the order of their last use. A call has its conversation to itself."""

    def __init__(self, slots: Sequence[TensorSlot]) -> None:
        self._slots = slots
        self._idle = list[Conversation]()
        self._lock = Lock()

    @contextlib.contextmanager
    def continuing(self, prompt: Text) -> Iterator[Conversation]:
        """Lends a conversation that holds the start of the prompt, but not its last token, which gives logits."""
        with self._lock.held:
            conversation = self._take(prompt[..., :-1])
        try:
            yield conversation
        finally:
            with self._lock.held:
                self._idle = [*self._idle, conversation][-MOST_KEPT:]

    def _take(self, start: Text) -> Conversation:
        closest = max(reversed(self._idle), key=lambda each: each.shared_length(start), default=None)
        length = 0 if closest is None else closest.shared_length(start)
        # One that shares less is another chat, perhaps with the same instructions, and may yet go on.
        if closest is not None and length and 2 * length >= closest.text.shape[2]:
            self._idle.remove(closest)
            closest.text = closest.text[..., :length]
            return closest
        oldest = self._idle[0] if len(self._idle) == MOST_KEPT else None
        if oldest is not None and oldest is not closest and oldest.text.shape[1] == start.shape[1]:
            taken = self._idle.pop(0)
        else:
            taken = Conversation(self._slots, start.shape[1])
        taken.copy_start(closest or taken, length)
        return taken
