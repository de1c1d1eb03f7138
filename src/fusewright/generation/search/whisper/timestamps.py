"""Whisper's timestamps: the rules that they must follow, and the segments that they cut a window's text into.

    <0.00> text <2.40> <2.40> text <5.00> <5.00>

A text that ends in a pair was cut off by the end of its window, and the next window starts at that time. One that ends
in a single timestamp has all the speech of its window.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fusewright.generation.reads import Logits

SECONDS_PER_TICK = 0.02  # from one timestamp token to the next
FRAMES_PER_TICK = 2


class TimestampRules:
    """A logits processor for texts that have `prompt` tokens before their own. `end` is the first token after words."""

    def __init__(self, no_timestamps: int, end: int, latest_first: int | None, prompt: int) -> None:
        self._zero = no_timestamps + 1
        self._end = end
        self._latest_first = latest_first
        self._prompt = prompt

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        for text, row in zip(tokens.numpy()[:, self._prompt :], scores.numpy(), strict=True):
            self._forbid(text, row)
            # A timestamp must come if all of them together are likelier than any one other token.
            if _log_sum_exp(row[self._zero :]) > row[: self._zero].max():
                row[: self._zero] = -math.inf
        return scores

    def _forbid(self, text: np.ndarray, row: Logits) -> None:
        zero = self._zero
        row[zero - 1] = -math.inf
        if not len(text):
            row[:zero] = -math.inf
            if self._latest_first is not None:
                row[zero + self._latest_first + 1 :] = -math.inf
            return
        stamps = text[text >= zero]
        if not len(stamps):
            return
        if text[-1] < zero:  # within a segment, which must last for some time
            row[zero : stamps[-1] + 1] = -math.inf
        elif len(text) == 1 or text[-2] >= zero:  # a segment has begun
            row[zero:] = -math.inf
        else:  # a segment has ended, and the next starts no earlier
            row[: self._end] = -math.inf
            row[zero : stamps[-1]] = -math.inf


def _log_sum_exp(scores: Logits) -> float:
    most = float(scores.max(initial=-math.inf))
    return most + math.log(np.exp(scores - most).sum()) if math.isfinite(most) else most


class Segment(NamedTuple):
    places: range  # of its tokens in the window's text
    start: int  # in ticks from the start of the window
    end: int


def segments_of(text: Sequence[int], zero: int, frames: int) -> tuple[list[Segment], int]:
    """The segments of a window of so many frames, and how many of those they cover. `zero` is the first timestamp."""
    is_stamp = [each >= zero for each in text]
    cuts = [place for place in range(1, len(text)) if is_stamp[place - 1] and is_stamp[place]]
    if not cuts:
        last = next((each - zero for each in reversed(text) if each >= zero), 0)
        # transformers rounds a window's duration as float32 does.
        duration = int(np.float32(frames) * np.float32(0.01) / np.float32(SECONDS_PER_TICK))
        return [Segment(range(len(text)), 0, last or duration)], frames
    is_whole = is_stamp[-2:] == [False, True]
    bounds = itertools.pairwise([0, *cuts, len(text)] if is_whole else [0, *cuts])
    segments = [Segment(range(first, stop), text[first] - zero, text[stop - 1] - zero) for first, stop in bounds]
    if is_whole:
        return segments, frames
    # The last segment keeps both timestamps of its pair, and what comes after them is heard again.
    places, start, end = segments.pop()
    segments.append(Segment(range(places.start, places.stop + 1), start, end))
    # A text that covers no time would bring the same window for ever.
    return segments, end * FRAMES_PER_TICK or frames
