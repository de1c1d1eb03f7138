"""Translation, summaries and other answers of an encoder-decoder, such as T5 or BART."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.generation.search.inputs import Prompts, sources_of, start_token, started_prompts
from fusewright.generation.search.settings import Settings, settings_from
from fusewright.hub.errors import RequestError
from fusewright.hub.tasks.generating import paired_logits
from fusewright.hub.tasks.text_generation import TRIAL_TEXTS, Eager, TextGeneration
from fusewright.hub.text.requests import CompletionRequest, Sampling
from fusewright.hub.text.stream import Stream


class Seq2Seq(TextGeneration):
    """A prompt goes to the encoder. So does a chat, as its messages on lines of their own if there is no template."""

    kind = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"

    def compare(self, eager: Eager) -> Iterator[tuple[Tensor, Tensor]]:
        start = start_token(self.facts, settings_from(self.facts["config"], None, {}))
        for text in TRIAL_TEXTS:
            tokens = self._trial_tokens(eager, text)
            copied = [each % self.facts["vocabulary"] for each in tokens[: self.compiled.max_length - 1]]
            yield paired_logits(self.compiled, eager.model, [start, *copied], torch.tensor(tokens))

    @property
    def most_prompt_tokens(self) -> int:
        return int(self.facts["source"]["max_length"])

    def complete(self, request: CompletionRequest) -> Stream:
        if request.echo:
            raise RequestError("echo needs a model that goes on from its prompt, and this one has an encoder", "echo")
        return super().complete(request)

    def _template_source(self) -> str:
        if (own := super()._template_source()) is not None:
            return own
        # The tokenizer puts the same special tokens round any text.
        example = self.vocabulary.tokenizer.encode("a")
        text = [at for at, is_special in enumerate(example.special_tokens_mask) if not is_special]
        before = json.dumps("".join(example.tokens[: text[0]]))
        after = json.dumps("".join(example.tokens[text[-1] + 1 :]))
        return f"{{{{ {before} ~ messages | map(attribute='content') | join('\\n') ~ {after} }}}}"

    def _search_arguments(self, sampling: Sampling, *, has_grammar: bool) -> dict[str, Any]:
        """A translator's config says how it is best searched, and that holds unless the request asks to sample."""
        arguments = super()._search_arguments(sampling, has_grammar=has_grammar)
        config = self.facts["config"]
        asked = (sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p)
        if any(each is not None for each in asked) or sampling.n > 1 or config.get("do_sample"):
            return arguments
        adjusts = sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
        is_plain = not (has_grammar or adjusts or sampling.logprobs is not None)
        return arguments | {"do_sample": False, "num_beams": config.get("num_beams", 1) if is_plain else 1}

    def _prompts(self, settings: Settings, tokens: Tensor) -> Prompts:
        return started_prompts(self.facts, settings, sources_of(self.facts, settings, tokens, None), None, None)

    def _default_length(self, settings: Settings, room: int) -> int:
        """A summariser's config says how long a summary is."""
        stated = settings.max_new_tokens or (settings.max_length and settings.max_length - 1)
        return min(stated or room, room)
