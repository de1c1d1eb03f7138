"""Whisper's log-mel spectrogram. transformers has one too, but importing that takes longer than loading a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusewright.hub.speech.audio import HIGHEST_RATE, Samples

_FRAMES_AT_ONCE = 1000
_LEAST_POWER = 1e-10
_DECADES_KEPT = 8.0
_FRAMES_PER_SECOND = 100  # which Whisper's timestamps assume


def spectrogram_settings(extractor: Any) -> dict[str, Any]:
    """What `Spectrogram` needs of a `WhisperFeatureExtractor`."""
    return {"rate": extractor.sampling_rate, "size": extractor.n_fft, "filters": extractor.mel_filters.tolist()}


class Spectrogram:
    """Makes the features for an encoder that takes `bands` by `frames` of them."""

    def __init__(self, settings: Mapping[str, Any], bands: int, frames: int) -> None:
        self.rate = int(settings["rate"])
        size = int(settings["size"])
        self._filters = np.array(settings["filters"], np.float32)
        if self._filters.shape != (size // 2 + 1, bands) or not _FRAMES_PER_SECOND <= self.rate <= HIGHEST_RATE:
            raise ValueError("its spectrogram does not suit its encoder")
        self._hop = self.rate // _FRAMES_PER_SECOND
        self._window = np.hanning(size + 1)[:-1].astype(np.float32)
        self._least_samples = frames * self._hop

    def __call__(self, samples: Samples) -> Samples:
        """Bands by frames. Audio that is shorter than the encoder's window is padded with silence."""
        samples = np.pad(samples, (0, max(self._least_samples - len(samples), 0)))
        size = len(self._window)
        frames = sliding_window_view(np.pad(samples, size // 2, "reflect"), size)[:: self._hop][:-1]
        features = np.empty((self._filters.shape[1], len(frames)), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            part = slice(start, start + _FRAMES_AT_ONCE)
            power = np.abs(np.fft.rfft(frames[part] * self._window)) ** 2
            # A matmul would wake the threads of NumPy's BLAS, which then spin beside those of the kernels.
            features[:, part] = np.log10(np.maximum(np.einsum("tf,fb->bt", power, self._filters), _LEAST_POWER))
        np.maximum(features, features.max() - _DECADES_KEPT, out=features)
        features += 4
        features /= 4
        return features
