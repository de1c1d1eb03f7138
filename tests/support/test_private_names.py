"""What an upgrade of PyTorch removed shows here, by name."""

import re
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright.support import torch_private

PACKAGE = Path(fusewright.__file__).parent


def files_matching(pattern):
    return {str(file.relative_to(PACKAGE)) for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text())}


@pytest.mark.parametrize("name", torch_private.NAMES, ids=torch_private.NAMES.get)
def test_pytorch_still_has(name):
    assert getattr(torch_private, name) is not None


def test_pytorch_still_has_the_private_attributes():
    tensor, parts = torch.zeros(5), []
    assert torch_private.schema(torch.ops.aten.add.Tensor).name == "aten::add"
    assert torch_private.storage_use_count(torch_private.storage_id(tensor.untyped_storage())) == 2
    assert not torch_private.is_zero_tensor(tensor)
    make_fx(lambda x: parts.extend(torch_private.symbolic_parts(x.shape[0])), tracing_mode="symbolic")(tensor)
    assert parts[0].is_Symbol and parts[2] == 5


def test_private_modules_are_named_in_one_file():
    assert files_matching(r"\btorch(\.\w+)*(?<!aten)(?<!prims)\._[a-zA-Z]") == {"support/torch_private.py"}


def test_nothing_imports_inductor():
    assert files_matching(r"\b_inductor\b") == set()
