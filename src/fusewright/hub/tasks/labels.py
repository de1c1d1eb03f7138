"""Turns a classifier's logits into labels with scores, as transformers' pipelines do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fusewright.hub.errors import RequestError
from fusewright.hub.tasks.encoder import Floats
from fusewright.program.archive.consistency import expect

_ACTIVATIONS = {"softmax": torch.nn.Softmax(-1), "sigmoid": torch.nn.Sigmoid(), "none": torch.nn.Identity()}


class Label(NamedTuple):
    label: str
    score: float


def label_settings(config: Any) -> dict[str, Any]:
    """What `Labels` needs of a model's config."""
    activation = "softmax"
    if config.problem_type == "regression":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
        activation = "sigmoid"
    return {"labels": [str(config.id2label[at]) for at in range(config.num_labels)], "activation": activation}


class Labels:
    """The labels of a model that gives `count` logits."""

    def __init__(self, settings: Mapping[str, Any], count: int) -> None:
        self.names: list[str] = [expect(each, str, "a label") for each in expect(settings["labels"], list, "labels")]
        self._activation = _ACTIVATIONS[settings["activation"]]
        if len(self.names) != count:
            raise ValueError(f"there are {len(self.names)} labels for {count} logits")

    def likeliest(self, logits: Floats, top_k: int | None) -> list[list[Label]]:
        """For each row, the `top_k` labels with the highest scores, or all of them, in falling order."""
        scores = self._activation(torch.from_numpy(logits))
        values, order = (each[:, :top_k].tolist() for each in scores.sort(descending=True, stable=True))
        return [
            [Label(self.names[at], score) for at, score in zip(*row, strict=True)]
            for row in zip(order, values, strict=True)
        ]


def check_top_k(top_k: object) -> None:
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise RequestError(f"top_k must be a positive integer or None, not {top_k!r}", "top_k")
