"""What the kinds of speech recogniser share."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from fusewright.hub.speech.audio import Samples

_TRIAL_SECONDS = 3


class Eager(NamedTuple):
    model: Any
    tokenizer: Any
    extractor: Any


def trial_sound(rate: int) -> Samples:
    """Something like a voice, for comparing with eager: a gliding pitch with harmonics, in syllables, and noise."""
    times = np.arange(_TRIAL_SECONDS * rate) / rate
    phase = 2 * np.pi * (120 * times + 15 * times**2)
    voice = sum(np.sin(each * phase) / each for each in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.01, len(times))
    sound: Samples = (0.2 * voice * np.sin(2 * np.pi * times) ** 2 + noise).astype(np.float32)
    return sound


def compression_ratio(text: str) -> float:
    """How much smaller zlib makes a text. It is high for one that is stuck in a loop."""
    encoded = text.encode()
    return len(encoded) / len(zlib.compress(encoded))
