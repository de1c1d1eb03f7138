"""A frozen float32 product rounds one row as it does many, where that costs no speed."""

import pytest
import torch

import fusewright
from fusewright.llvm.target import host_target


@pytest.mark.skipif(not host_target().has_avx512 or host_target().family != "zen", reason="others reorder the sums")
@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (576, 192), (1536, 576)])
def test_one_row_has_the_bits_that_it_has_among_others(depth, columns, monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_TARGET", raising=False)
    layer, x = torch.nn.Linear(depth, columns), torch.randn(200, depth)
    program = fusewright.compile(layer, x, dynamic_shapes=({0: torch.export.Dim("rows", min=1)},))
    whole = program(x)
    for rows in (1, 2, 8):
        assert torch.equal(program(x[:rows]), whole[:rows])
    assert torch.equal(fusewright.compile(layer, x[:1])(x[:1]), whole[:1])
