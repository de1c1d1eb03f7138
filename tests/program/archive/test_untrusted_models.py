"""Real architectures load from someone else's archive, and give eager's answers."""

import pytest
import torch
from conformance.architectures import ARCHITECTURES, build
from edited_archives import rewritten
from torch.utils import _pytree as pytree

import fusewright


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deberta-v2", "mixtral", "resnet", "swin", "wav2vec2"])
@torch.no_grad()
def test_an_architecture_needs_no_trust(name, tmp_path):
    model, inputs = build(name), ARCHITECTURES[name][1](2, 7)
    model.config.use_cache = False
    fusewright.compile(model, kwargs=inputs).save(path := tmp_path / "model.fw")
    found, expected = fusewright.load(rewritten(path, path, {"seal": None}))(**inputs), model(**inputs)
    assert type(found) is type(expected)
    torch.testing.assert_close(pytree.tree_leaves(found), pytree.tree_leaves(expected))
