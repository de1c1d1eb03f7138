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


@pytest.mark.parametrize("place", ["torch._gone:name", "torch._dynamo.utils:gone", "torch:_C._gone.name"])
def test_a_missing_name_is_one_error_that_names_the_version(place, monkeypatch):
    monkeypatch.setitem(torch_private.NAMES, "aot_module_simplified", place)
    monkeypatch.delitem(vars(torch_private), "aot_module_simplified", raising=False)
    message = re.escape(f"needs {place.replace(':', '.')}, which PyTorch {torch.__version__} does not have")
    with pytest.raises(fusewright.FusewrightError, match=message):
        fusewright.compile(torch.sin, (torch.ones(2),))
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x.sin(), backend="fusewright")(torch.ones(2))


def test_private_modules_are_named_in_one_place():
    assert files_matching(r"\btorch(\.\w+)*(?<!aten)(?<!prims)\._[a-zA-Z]") == {
        f"support/torch_{each}.py" for each in ("private", "dispatcher", "frames")
    }


def test_nothing_imports_inductor():
    assert files_matching(r"\b_inductor\b") == set()
