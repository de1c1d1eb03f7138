"""Scores documents against a query, with the activation that sentence-transformers' CrossEncoder gives a model."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.hub.errors import checked_text
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks import samples
from fusewright.hub.tasks.encoder import Answer, Floats, Head, MergingEncoder, compile_encoder
from fusewright.hub.tasks.rows import check_sizes, listed
from fusewright.hub.tasks.sentence_models import load_sentence_model, prompts_of
from fusewright.hub.tasks.task import Options, Parts
from fusewright.serving.program import Program
from fusewright.support.errors import FusewrightError


class Ranked(NamedTuple):
    document: int  # its position among those that were given
    score: float


class _Scored(Head):
    def results(self, inputs: dict[str, Tensor], prompt_length: Tensor | None) -> Tensor:
        model: Any = self.model
        features = inputs
        for module in model:
            features = module(features)
        scores: Tensor = model.activation_fn(features["scores"])
        return scores.flatten()


class Reranking(MergingEncoder):
    """Reads a query with each document. A pair is cut to `max_length` tokens, the longer of the two first."""

    kind = "reranking"

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        self._prompt = self.setting("prompt", str)
        if self._result_shape != ():
            raise ValueError("the program does not give one score for each row")

    @classmethod
    def load_eager(cls, source: Pretrained) -> Any:
        model = load_sentence_model(source, "CrossEncoder")
        if model.num_labels != 1:
            raise FusewrightError(
                f"{source.location} gives {model.num_labels} scores, and reranking takes one; "
                "use --task text-classification"
            )
        return model

    @classmethod
    def compile_parts(cls, eager: Any, options: Options) -> Parts:
        return compile_encoder(_Scored(eager), eager.tokenizer, options, prompts_of(eager), samples.PAIRS[:-1])

    def compare(self, eager: Any) -> Iterator[tuple[Tensor, Tensor]]:
        eager.max_seq_length = self.max_length
        expected = eager.predict(list(samples.PAIRS), batch_size=1, convert_to_tensor=True)
        yield torch.from_numpy(self.score(samples.QUERY, samples.TEXTS)), expected

    def score(self, query: str, documents: Sequence[str]) -> Floats:
        """Each document's score, in the order given. A higher one is more relevant."""
        return self._values(self._pairs(query, documents))

    def rank(self, query: str, documents: Sequence[str]) -> list[Ranked]:
        """The documents' positions and scores, the most relevant first."""
        scores = self.score(query, documents).tolist()
        return sorted((Ranked(*each) for each in enumerate(scores)), key=lambda each: -each.score)

    def submit(self, query: str, documents: Sequence[str]) -> Future[Answer]:
        """As `score`, but it returns at once, and shares a batch with other requests."""
        pairs = self._pairs(query, documents)
        check_sizes([len(query)], "query")
        check_sizes([len(document) for _, document in pairs], "documents")
        return self._submit(pairs, [len(first) + len(second) for first, second in pairs], "documents")

    def _pairs(self, query: str, documents: Sequence[str]) -> list[tuple[str, str]]:
        first = self._prompt + checked_text(query, "query")
        return [(first, checked_text(each, "documents")) for each in listed(documents, "documents")]
