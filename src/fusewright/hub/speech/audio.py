"""Decodes a file of audio with FFmpeg's libraries, which PyAV ships."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.hub.errors import RequestError, TooLargeError
from fusewright.hub.extras import require

Samples = NDArray[np.float32]

MOST_SECONDS = 30 * 60
HIGHEST_RATE = 768_000
# Of all channels. Silence takes almost no room in a file, so its size does not bound the work.
MOST_SAMPLES = MOST_SECONDS * 48_000 * 8
_LOUDEST = 2.0**31
# FFmpeg also knows playlists, which would have it open the paths and URLs that they name. Nor may it decode pictures.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,flac,mp3,aac,ogg,mov,matroska",
    "protocol_whitelist": "none",
    "max_pixels": "1",
}


def decode_audio(content: bytes, rate: int) -> Samples:
    """The mean of its channels, at `rate` samples a second."""
    if not isinstance(content, bytes | bytearray | memoryview):
        raise RequestError(f"the audio must be the bytes of a file, not {type(content).__name__}", "file")
    av = require("av", "serve")
    try:
        _check_packets(av, content)
        frames = itertools.groupby(_frames(av, content), lambda each: (each.rate, each.format.name, each.layout.name))
        parts = [part for _, alike in frames for part in _resampled(av, alike, rate)]
    except (av.FFmpegError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        raise RequestError("file is not audio in WAV, FLAC, MP3, Ogg, M4A, WebM, AAC or AIFF", "file") from error
    if not parts:
        raise RequestError("file holds no sound that can be decoded", "file")
    samples = np.concatenate(parts)
    if not -_LOUDEST <= samples.min() <= samples.max() <= _LOUDEST:
        raise RequestError("file has samples that are not finite, or far out of range", "file")
    return samples


def _packets(av: Any, content: bytes) -> Iterator[Any]:
    with av.open(io.BytesIO(content), "r", options=_OPTIONS) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise RequestError("file holds no sound that can be decoded", "file")
        yield from container.demux(audio=0)


def _check_packets(av: Any, content: bytes) -> None:
    """Refuses long audio without decoding it. A header's duration is often a guess, but a packet's seldom is."""
    seconds = 0.0
    for packet in _packets(av, content):
        if packet.duration:
            seconds += packet.duration * float(packet.time_base)
            _check_seconds(seconds)


def _check_seconds(seconds: float) -> None:
    # Encoders add a little silence.
    if seconds > MOST_SECONDS + 1:
        raise TooLargeError(f"file may have up to {MOST_SECONDS // 60} minutes of audio", "file")


def _frames(av: Any, content: bytes) -> Iterator[Any]:
    seconds = 0.0
    samples = 0
    for packet in _packets(av, content):
        frames = []
        # Players pass over a bad packet too, such as a tag in the middle of an MP3 file.
        with contextlib.suppress(av.InvalidDataError):
            frames = packet.decode()
        for frame in frames:
            if not 0 < frame.rate <= HIGHEST_RATE:
                raise RequestError(f"file may have up to {HIGHEST_RATE:,} samples a second", "file")
            seconds += frame.samples / frame.rate
            _check_seconds(seconds)
            samples += frame.samples * frame.layout.nb_channels
            if samples > MOST_SAMPLES:
                raise TooLargeError(f"file may have up to {MOST_SAMPLES:,} samples in all of its channels", "file")
            yield frame


def _resampled(av: Any, frames: Iterator[Any], rate: int) -> Iterator[Samples]:
    resampler = av.AudioResampler("flt", rate=rate)
    for frame in itertools.chain(frames, [None]):
        for each in resampler.resample(frame):
            channels = each.layout.nb_channels
            with np.errstate(all="ignore"):  # the caller refuses what is not finite
                mean = each.to_ndarray().reshape(-1, channels).mean(1)
            yield mean
