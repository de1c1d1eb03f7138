"""Embeddings, with the pooling, prompts, dense layers and normalisation that sentence-transformers gives a model."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusewright.hub.errors import RequestError, checked_text, context_error
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks import samples
from fusewright.hub.tasks.encoder import Answer, Floats, Head, MergingEncoder, compile_encoder
from fusewright.hub.tasks.rows import Row, check_sizes, listed
from fusewright.hub.tasks.sentence_models import load_sentence_model, prompts_of
from fusewright.hub.tasks.task import Options, Parts
from fusewright.serving.program import Program
from fusewright.support.errors import FusewrightError

_CHARACTERS_IN_A_TOKEN = 4
_LEAST_NORM = 1e-12  # as in `torch.nn.functional.normalize`


class _Prompted(NamedTuple):
    text: str  # with the prompt
    prompt_length: int


class _Pooled(Head):
    def results(self, inputs: dict[str, Tensor], prompt_length: Tensor | None) -> Tensor:
        model: Any = self.model
        mask = inputs["attention_mask"]
        features = inputs
        for module in model:
            # The library's own way to leave a prompt out takes one length for the batch, as a Python integer.
            if _leaves_out_prompt(module) and prompt_length is not None:
                is_text = torch.arange(mask.shape[1]) >= prompt_length[:, None]
                features = {**features, "attention_mask": mask * is_text}
            features = module(features)
        return features["sentence_embedding"][:, : model.truncate_dim]


def _leaves_out_prompt(module: Any) -> bool:
    return not getattr(module, "include_prompt", True)


class Embedding(MergingEncoder):
    """Gives each text a vector. `prompts` are the model's own, by name, and `dimensions` is the size of a vector."""

    kind = "embedding"

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        (self.dimensions,) = self._result_shape
        self.prompts = {name: checked_text(text, "a prompt") for name, text in self.setting("prompts", dict).items()}
        self._default_prompt = self.setting("prompt", str)
        self._normalises = self.setting("normalises", bool)
        self._vocabulary = self.setting("vocabulary", int)
        self._special_ids = self.setting("special_ids", list)

    @classmethod
    def load_eager(cls, source: Pretrained) -> Any:
        return load_sentence_model(source, "SentenceTransformer")

    @classmethod
    def compile_parts(cls, eager: Any, options: Options) -> Parts:
        without_prompt = [each for each in eager if _leaves_out_prompt(each)]
        if any("weightedmean" in each.pooling_mode for each in without_prompt):
            raise FusewrightError(
                "no task has a weighted mean that leaves out the prompt; fusewright.hub.optimize does"
            )
        settings = {
            **prompts_of(eager),
            "normalises": type(eager[-1]).__name__ == "Normalize",
            "vocabulary": eager[0].model.get_input_embeddings().weight.shape[0],
            "special_ids": eager.tokenizer.all_special_ids,
        }
        takes_length = bool(without_prompt)
        return compile_encoder(_Pooled(eager), eager.tokenizer, options, settings, takes_prompt_length=takes_length)

    def compare(self, eager: Any) -> Iterator[tuple[Tensor, Tensor]]:
        eager.max_seq_length = self.max_length
        trials = {None: samples.TEXTS} | {name: samples.SENTENCES for name, text in self.prompts.items() if text}
        for name, texts in trials.items():
            expected = eager.encode(list(texts), prompt_name=name, batch_size=1, convert_to_tensor=True)
            yield torch.from_numpy(self.embed(texts, prompt_name=name)), expected

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """A vector for each text, or the vector of a single one. A text is cut to `max_length` tokens.

        `prompt`, or the model's prompt of that name, goes before each text in place of the model's default. With
        `dimensions`, only the first so many are kept, and normalised again if the model normalises.
        """
        self._check_dimensions(dimensions)
        vectors = self._shortened(self._values(self._inputs(texts, prompt_name, prompt)), dimensions)
        return vectors[0] if isinstance(texts, str) else vectors

    def submit(
        self,
        inputs: Sequence[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Future[Answer]:
        """As `embed`, but it returns at once, and shares a batch with other requests. It takes token ids too."""
        self._check_dimensions(dimensions)
        checked = self._inputs(inputs, prompt_name, prompt)
        sizes = [
            len(each.ids) * _CHARACTERS_IN_A_TOKEN if isinstance(each, Row) else len(each.text) for each in checked
        ]
        check_sizes(sizes, "input")
        return self._submit(checked, sizes, "input", functools.partial(self._shortened, dimensions=dimensions))

    def _inputs(self, given: Any, prompt_name: str | None, prompt: str | None) -> list[Row | _Prompted]:
        prompt = self._prompt(prompt_name, prompt)
        length = self._prompt_length(prompt)
        return [
            self._row_of(each)
            if isinstance(each, list | tuple)
            else _Prompted(prompt + checked_text(each, "input"), length)
            for each in listed(given, "input")
        ]

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if name is None:
            return self._default_prompt if prompt is None else checked_text(prompt, "prompt")
        if prompt is not None:
            raise RequestError("give prompt or prompt_name, not both", "prompt_name")
        if name not in self.prompts:
            raise RequestError(f"prompt_name must be one of the model's: {', '.join(self.prompts)}", "prompt_name")
        return self.prompts[name]

    def _prompt_length(self, prompt: str) -> int:
        """How many tokens pooling leaves out, counted as sentence-transformers does."""
        if not prompt or "prompt_length" not in self._names:
            return 0
        ids = self._maker.rows([prompt])[0].ids
        return len(ids) - 1 if ids and ids[-1] in self._special_ids else len(ids)

    def _row_of(self, ids: Sequence[Any]) -> Row:
        if len(ids) > self.max_length:
            message = f"input has {len(ids):,} token ids, and the model reads at most {self.max_length:,}"
            raise context_error(message, "input")
        if not ids or not all(type(each) is int and 0 <= each < self._vocabulary for each in ids):
            raise RequestError(f"input must be text, or token ids from 0 to {self._vocabulary - 1}", "input")
        return Row(tuple(ids), [0] * len(ids))

    def _rows(self, inputs: Sequence[Row | _Prompted]) -> list[Row]:
        made = iter(self._maker.rows([each.text for each in inputs if isinstance(each, _Prompted)]))
        return [
            each if isinstance(each, Row) else next(made)._replace(prompt_length=each.prompt_length) for each in inputs
        ]

    def _check_dimensions(self, dimensions: object) -> None:
        if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= self.dimensions):
            raise RequestError(f"dimensions must be from 1 to {self.dimensions}", "dimensions")

    def _shortened(self, vectors: Floats, dimensions: int | None) -> Floats:
        if dimensions is None:
            return vectors
        kept = vectors[:, :dimensions].copy()
        if self._normalises:
            kept /= np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), _LEAST_NORM)
        return kept
