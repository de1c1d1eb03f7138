"""Labels a text, or a pair of texts, as transformers' pipeline for text classification does."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.hub.errors import checked_text
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks import samples
from fusewright.hub.tasks.encoder import Encoder, Head, compile_encoder
from fusewright.hub.tasks.labels import Labels, check_top_k, label_settings
from fusewright.hub.tasks.rows import Text, listed
from fusewright.hub.tasks.task import Options, Parts
from fusewright.serving.program import Program


@torch.no_grad()
def eager_logits(eager: Any, text: Text, max_length: int) -> Tensor:
    """What a model and its tokenizer give for one text alone."""
    model, tokenizer = eager
    parts = (text,) if isinstance(text, str) else text
    logits: Tensor = model(**tokenizer(*parts, truncation=True, max_length=max_length, return_tensors="pt")).logits[0]
    return logits


class TextClassification(Encoder):
    """`labels` are all that it can give."""

    kind = "text-classification"

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        (count,) = self._result_shape
        self._labels = Labels(self.settings, count)
        self.labels = self._labels.names

    @classmethod
    def load_eager(cls, source: Pretrained) -> Any:
        return source.model("AutoModelForSequenceClassification"), source.tokenizer()

    @classmethod
    def compile_parts(cls, eager: Any, options: Options) -> Parts:
        model, tokenizer = eager
        return compile_encoder(Head(model), tokenizer, options, label_settings(model.config))

    def compare(self, eager: Any) -> Iterator[tuple[Tensor, Tensor]]:
        for texts in (samples.TEXTS, samples.PAIRS[:-1]):
            expected = torch.stack([eager_logits(eager, each, self.max_length) for each in texts])
            yield torch.from_numpy(self._values(texts)), expected

    def classify(self, texts: str | Sequence[Text], *, top_k: int | None = None) -> list[Any]:
        """For each text or pair, or for a single text, its labels with their scores, the highest first.

        A text is cut to `max_length` tokens.
        """
        check_top_k(top_k)
        labels = self._labels.likeliest(self._values([_checked(each) for each in listed(texts, "texts")]), top_k)
        return labels[0] if isinstance(texts, str) else labels


def _checked(text: object) -> Text:
    if isinstance(text, tuple | list) and len(text) == 2:
        return checked_text(text[0], "texts"), checked_text(text[1], "texts")
    return checked_text(text, "texts")
