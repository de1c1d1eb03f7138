"""Labels each token, and groups the tokens into entities, as transformers' pipeline for token classification does."""

import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusewright.hub.errors import checked_text
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks import samples
from fusewright.hub.tasks.classification import eager_logits
from fusewright.hub.tasks.encoder import TEXTS_AT_ONCE, Encoder, Floats, Head, compile_encoder
from fusewright.hub.tasks.labels import Labels, label_settings
from fusewright.hub.tasks.rows import Row, listed
from fusewright.hub.tasks.task import Options, Parts
from fusewright.serving.program import Program

if TYPE_CHECKING:
    from tokenizers import Encoding

_OUTSIDE = "O"
_BEGINS = "B-"
_INSIDE = "I-"


class Entity(NamedTuple):
    label: str
    score: float
    text: str  # from `start` to `end` of what was given
    start: int
    end: int


class _Masked(Head):
    def results(self, inputs: dict[str, Tensor], prompt_length: Tensor | None) -> Tensor:
        return super().results(inputs, prompt_length) * inputs["attention_mask"][..., None]


class TokenClassification(Encoder):
    """`labels` are all that it can give a token."""

    kind = "token-classification"

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        _, count = self._result_shape
        self._labels = Labels(self.settings, count)
        self.labels = self._labels.names

    @classmethod
    def load_eager(cls, source: Pretrained) -> Any:
        return source.model("AutoModelForTokenClassification"), source.tokenizer()

    @classmethod
    def compile_parts(cls, eager: Any, options: Options) -> Parts:
        model, tokenizer = eager
        settings = label_settings(model.config) | {"activation": "softmax"}
        return compile_encoder(_Masked(model), tokenizer, options, settings)

    def compare(self, eager: Any) -> Iterator[tuple[Tensor, Tensor]]:
        rows = self._rows(samples.TEXTS)
        got = [torch.from_numpy(logits[: len(row.ids)]) for row, logits in zip(rows, self._run(rows), strict=True)]
        yield torch.cat(got), torch.cat([eager_logits(eager, each, self.max_length) for each in samples.TEXTS])

    def classify(self, texts: str | Sequence[str], *, grouped: bool = True) -> list[Any]:
        """The entities in each text, or in a single one. Unless `grouped`, every token is one, with its own label.

        A text of more than `max_length` tokens is read in pieces.
        """
        checked = [checked_text(each, "texts") for each in listed(texts, "texts")]
        found = []
        for start in range(0, len(checked), TEXTS_AT_ONCE):
            some = checked[start : start + TEXTS_AT_ONCE]
            for text, tokens in zip(some, self._tokens(some), strict=True):
                found.append(_grouped(text, tokens) if grouped else tokens)
        return found[0] if isinstance(texts, str) else found

    def _tokens(self, texts: Sequence[str]) -> Iterator[list[Entity]]:
        windows = [[each for each in self._maker.windows(text) if each.ids] for text in texts]
        logits = iter(self._run([Row(each.ids, each.type_ids) for own in windows for each in own]))
        for text, own in zip(texts, windows, strict=True):
            yield [token for each in own for token in self._labelled(text, each, next(logits))]

    def _labelled(self, text: str, window: "Encoding", logits: Floats) -> Iterator[Entity]:
        labels = self._labels.likeliest(logits[: len(window)], 1)
        for (best,), (start, end), is_special in zip(labels, window.offsets, window.special_tokens_mask, strict=True):
            if not is_special:
                yield Entity(best.label, best.score, text[start:end], start, end)


def _grouped(text: str, tokens: Sequence[Entity]) -> list[Entity]:
    """Joins each token to the one before, if it is of the same kind and its label does not begin another."""
    groups: list[tuple[str, list[Entity]]] = []
    for token in tokens:
        kind = token.label[2:] if token.label.startswith((_BEGINS, _INSIDE)) else token.label
        if not groups or groups[-1][0] != kind or token.label.startswith(_BEGINS):
            groups.append((kind, []))
        groups[-1][1].append(token)
    return [_entity(text, kind, group) for kind, group in groups if kind != _OUTSIDE]


def _entity(text: str, kind: str, tokens: Sequence[Entity]) -> Entity:
    start = tokens[0].start
    end = tokens[-1].end
    return Entity(kind, statistics.fmean(each.score for each in tokens), text[start:end], start, end)
