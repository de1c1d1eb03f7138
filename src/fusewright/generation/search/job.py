"""One run of decoding, checked and ready to begin. A call of `generate` is one, but Whisper has one for each window."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.generation.search.given import is_of_class
from fusewright.generation.search.inputs import Mask, Prompts
from fusewright.generation.search.sampling import Processor, Sampler
from fusewright.generation.search.settings import Settings
from fusewright.generation.search.stop_strings import StopStrings
from fusewright.support.errors import ArgumentError

Criterion = Callable[[Tensor, Any], Any]
_MOST_ROWS_PER_PROMPT = 4096


@dataclass(frozen=True)
class Callbacks:
    """The caller's code that a search runs at each step."""

    processors: Sequence[Processor] = ()
    criteria: Sequence[Criterion] = ()
    stop_strings: StopStrings | None = None

    def run_with(self, settings: Settings) -> bool:
        """Whether a search runs any of the caller's code, which the settings may hold too."""
        has_any = bool(self.processors or self.criteria or self.stop_strings)
        return has_any or settings.prefix_allowed_tokens_fn is not None

    def has_criterion(self, name: str) -> bool:
        """Whether one is of that class of transformers, and so replaces what the settings would stop at."""
        return any(is_of_class(each, name) for each in self.criteria)


class Job:
    """Raises unless the texts fit the Generator that has these `facts`."""

    def __init__(self, facts: Mapping[str, Any], settings: Settings, prompts: Prompts, callbacks: Callbacks) -> None:
        if settings.rows_per_prompt > _MOST_ROWS_PER_PROMPT:
            raise ArgumentError(f"num_beams and num_return_sequences must be at most {_MOST_ROWS_PER_PROMPT}")
        self.facts = facts
        self.settings = settings
        self.prompts = prompts
        self.callbacks = callbacks
        self.vocabulary: int = facts["vocabulary"]
        self.prompt_length: int = prompts.tokens.shape[1]
        lengths: list[Any] = [each for each in callbacks.criteria if is_of_class(each, "MaxLengthCriteria")]
        stop_at = min((each.max_length for each in lengths), default=None)
        self.longest = settings.longest(self.prompt_length, facts["max_length"], stop_at)
        self.sampler = self.sampler_for(prompts.mask)

    def sampler_for(self, mask: Mask) -> Sampler:
        """A sampler for the prompts that have these rows of the mask."""
        return Sampler(self.settings, mask.astype("int64"), self.callbacks.processors, self.facts["max_length"])


def random_generator(settings: Settings) -> torch.Generator | None:
    """What a call draws from. None stands for torch's default generator."""
    return None if settings.seed is None else torch.Generator("cpu").manual_seed(settings.seed)
