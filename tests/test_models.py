"""Pretrained models match eager, and their arenas are tight."""

import pytest
import torch

import fusewright
from benchmarks.harness import check_outputs
from benchmarks.zoo import MODELS


@pytest.mark.parametrize(
    "name",
    [
        "minilm-sentence",
        pytest.param("distilgpt2-prefill", marks=pytest.mark.slow),
        pytest.param("smollm2-decode", marks=pytest.mark.slow),
        "resnet50",
        pytest.param("vit-base", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_matches_eager_in_a_tight_arena(name):
    model, args, _ = MODELS[name]()
    compiled = torch.compile(model, backend="fusewright", fullgraph=True)
    check_outputs("fusewright", compiled(*args), model(*args))
    report = fusewright.explain(model, *args)
    assert 0 < report.peak_live_bytes <= report.arena_bytes <= 1.1 * report.peak_live_bytes
