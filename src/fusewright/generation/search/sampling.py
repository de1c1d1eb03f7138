"""Chooses each next token as transformers does, so that one seed draws the same tokens in both.

The work is done by `kernels/`. This puts the caller's own processors between theirs, and finds the random numbers.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.search.given import is_of_class
from fusewright.generation.search.kernels import functions, twister
from fusewright.generation.search.kernels.drawing import NO_DISTRIBUTION
from fusewright.generation.search.kernels.values import LARGEST, Packed
from fusewright.generation.search.settings import Settings
from fusewright.support.errors import ArgumentError

Processor = Callable[[Tensor, Tensor], Tensor]
Texts = NDArray[np.int64]
Scores = NDArray[np.float32]

# How `torch.Generator.get_state` starts. Checkpoints hold it, so it does not change. `left` counts from 1.
_GENERATOR_STATE = np.dtype(
    [("seed", "u8"), ("left", "i4"), ("is_seeded", "i4"), ("used", "u8"), ("words", "u8", twister.WORDS)]
)


class Sampler:
    """Chooses the tokens of one call.

    `mask` is that of the prompts, with a row for each; for an encoder-decoder, those are the decoder's. `processors`
    are the caller's. `limit` is the Generator's `max_length`, which bears on where `forced_eos_token_id` comes.
    """

    def __init__(
        self, settings: Settings, mask: Tensor | Texts, processors: Sequence[Processor], limit: int = sys.maxsize
    ) -> None:
        self._settings = settings
        self._prompt = mask.shape[1]
        self._longest = min(settings.asked_length(self._prompt, limit), int(LARGEST))
        self._padding = (np.asarray(mask) != 0).argmax(1).tolist()
        # Beam search needs a token to go on with that is no end token.
        self._fewest = 1 if settings.num_beams == 1 else max(len(settings.eos_token_id), 1) + 1
        self._stages = _stages_for(settings, self._prompt, processors)
        self._room = np.empty(0, np.float32)

    @property
    def changes_scores(self) -> bool:
        """Whether `scores` can give anything but the logits."""
        return bool(self._stages)

    def scores(self, tokens: Texts, logits: Tensor | Scores) -> Tensor:
        """The scores that the next token of each text is chosen by. Leaves the tokens and the logits as they are.

        There are `Settings.rows_per_prompt` rows for each prompt. Beam search passes log-probabilities.
        """
        scores = np.array(np.asarray(logits), np.float32, order="C")
        for stage in self._stages:
            if isinstance(stage, int):
                self._run_built_ins(stage, tokens, scores)
            else:
                scores = _processed_by(stage, tokens, scores)
        return torch.from_numpy(scores)

    def choose(self, scores: Tensor | Scores, generator: torch.Generator | None = None) -> list[int]:
        """A token for each row. Sampling draws from the `generator`, or else from torch's default one."""
        rows = np.ascontiguousarray(np.asarray(scores), np.float32)
        if not self._settings.do_sample:
            return list(rows.argmax(1).tolist())
        words = rows.shape[1]
        noise = self._room_for(words).view(np.int64)
        chosen = []
        for row in rows:
            self._fill(noise, generator)
            chosen.append(self._jitted.draw(row.ctypes.data, words, noise.ctypes.data))
        if min(chosen) < 0:
            raise ArgumentError(NO_DISTRIBUTION)
        return chosen

    @functools.cached_property
    def _jitted(self) -> functions.Jitted:
        return functions.jitted()

    @functools.cached_property
    def _packed(self) -> Packed:
        return Packed(self._settings)

    def _room_for(self, words: int) -> Scores:
        if len(self._room) != functions.ROOM_PER_WORD * words:
            self._room = np.empty(functions.ROOM_PER_WORD * words, np.float32)
        return self._room

    def _run_built_ins(self, stages: int, tokens: Texts, scores: Scores) -> None:
        rows, words = scores.shape
        room = self._room_for(words).ctypes.data
        for number, (text, row) in enumerate(zip(np.ascontiguousarray(tokens, np.int64), scores, strict=True)):
            padding = self._padding[number * len(self._padding) // rows]
            lengths = len(text), padding, self._prompt, self._longest
            complaint = self._jitted.process(
                stages, self._packed.address, row.ctypes.data, words, room, text.ctypes.data, *lengths, self._fewest
            )
            if complaint:
                raise ArgumentError(complaint.decode())

    def _fill(self, noise: NDArray[np.int64], generator: torch.Generator | None) -> None:
        """Draws the bits that `torch.multinomial` would, and leaves the generator as that would."""
        if generator is None or generator is torch.default_generator:
            # Other threads draw from it too, so its state cannot be taken out and put back.
            torch.from_numpy(noise).random_()
            return
        stored = generator.get_state()
        fields = stored.numpy()[: _GENERATOR_STATE.itemsize].view(_GENERATOR_STATE)[0]
        state = np.empty(twister.WORDS + 1, np.uint32)
        state[:-1] = fields["words"]
        state[-1] = twister.WORDS + 1 - fields["left"]
        self._jitted.fill_noise(state.ctypes.data, noise.ctypes.data, len(noise))
        fields["words"] = state[:-1]
        fields["used"] = state[-1]
        fields["left"] = twister.WORDS + 1 - state[-1]
        generator.set_state(stored)


def _stages_for(settings: Settings, prompt: int, given: Sequence[Processor]) -> list[Processor | int]:
    """The processors in the order that they run. Built-in ones that follow each other are one number, of their bits.

    The first given processor of a built-in's class takes its place. The others follow, each of them once.
    """
    stages: list[Processor | int] = []

    def add_built_in(stage: functions.Stage) -> None:
        bit = functions.BITS[stage.setting]
        if stage.emit is None:
            stages.append(functools.partial(_keep_allowed, settings))
        elif stages and isinstance(stages[-1], int):
            stages[-1] |= bit
        else:
            stages.append(bit)

    for stage in functions.CONSTRAINTS:
        if _is_asked(stage.setting, settings, prompt):
            replacement = next((each for each in given if is_of_class(each, stage.kind)), None)
            if replacement is None:
                add_built_in(stage)
            else:
                stages.append(replacement)
    for each in given:
        if each not in stages:
            stages.append(each)
    for stage in functions.WARPERS:
        if _is_asked(stage.setting, settings, prompt):
            add_built_in(stage)
    return stages


def _is_asked(name: str, settings: Settings, prompt: int) -> bool:
    """Whether transformers makes the processor of this setting. For `min_new_tokens` it also makes `min_length`'s."""
    if name == "min_length":
        return bool(settings.eos_token_id and settings.shortest(prompt))
    if name == "min_new_tokens":
        return bool(settings.eos_token_id and settings.min_new_tokens)
    return bool(getattr(settings, name) != getattr(Settings, name))


def _processed_by(processor: Processor, tokens: Texts, scores: Scores) -> Scores:
    """Runs a processor in Python. It may write into its arguments, and keep them or its result."""
    result = processor(torch.from_numpy(tokens.copy()), torch.from_numpy(scores))
    if not isinstance(result, Tensor) or result.shape != scores.shape:
        came = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise ArgumentError(f"a logits processor must return scores of shape {list(scores.shape)}, but gave {came}")
    return np.array(result.float().numpy(force=True), order="C")


def _keep_allowed(settings: Settings, tokens: Tensor, scores: Tensor) -> Tensor:
    """Keeps what `prefix_allowed_tokens_fn` allows. If that leaves a prompt no token, it overrules the earlier bans."""
    assert settings.prefix_allowed_tokens_fn is not None
    group = settings.rows_per_prompt
    words = scores.shape[1]
    bias = np.full(scores.shape, -math.inf, np.float32)
    for row, text in enumerate(tokens):
        allowed = np.asarray(settings.prefix_allowed_tokens_fn(row // group, text))
        if not allowed.size:
            raise ArgumentError(f"prefix_allowed_tokens_fn allows no token for prompt {row // group}")
        if allowed.dtype.kind not in "iu" or allowed.min() < 0 or allowed.max() >= words:
            raise ArgumentError(f"prefix_allowed_tokens_fn must return a list of tokens from 0 to {words - 1}")
        bias[row, allowed] = 0
    kept = scores.numpy() + bias
    for first in range(0, len(kept), group):
        rows = slice(first, first + group)
        if kept[rows].max() == -math.inf:
            kept[rows] = bias[rows]
    return torch.from_numpy(kept)
