"""Projections that store their results head by head."""

import re

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS
from random_programs.guards import guarded
from torch.export import Dim

import fusewright


class Layer(torch.nn.Module):
    def __init__(self, width=32, *, is_fused=False, shared=4, also=lambda key: ()):
        super().__init__()
        self.width, self.also = width, also
        self.sizes = [4 * width, shared * width, shared * width]
        sizes = [sum(self.sizes)] if is_fused else self.sizes
        self.projections = torch.nn.ModuleList(torch.nn.Linear(128, each) for each in sizes)

    def forward(self, x):
        parts = [each(x) for each in self.projections]
        parts = parts if len(parts) > 1 else parts[0].split(self.sizes, -1)
        q, k, v = (each.unflatten(-1, (-1, self.width)).transpose(1, 2) for each in parts)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True), *self.also(parts[1])


def head_major_operands(report):
    """The names of attention's operands whose rows lie side by side."""
    views = re.findall(r"(query|key|value) = view\(\w+, \[.*, (\d+)\], \[.*, (\d+), 1\]", "".join(sources(report)))
    return {name for name, width, pitch in views if width == pitch}


def sources(report):
    return [kernel.source for kernel in report.kernels]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("layer", [{"width": 48, "shared": 2}, {"is_fused": True, "shared": 1}], ids=str)
@torch.no_grad()
def test_projections_store_whole_vectors_where_attention_reads_them(layer, target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    model, x = Layer(**layer), torch.randn(2, 37, 128)
    program = fusewright.compile(model, x)
    assert head_major_operands(program.report) == {"query", "key", "value"}
    assert not any("scatter" in each for each in sources(program.report))
    torch.testing.assert_close(program(x), model(x))


@torch.no_grad()
def test_symbolic_sizes_and_live_weights():
    model = Layer(16)
    program = fusewright.compile(model, torch.randn(2, 37, 128), dynamic_shapes=({0: Dim("batch"), 1: Dim("tokens")},))
    assert head_major_operands(program.report) == {"query", "key", "value"}
    with guarded():
        compiled = torch.compile(model, backend="fusewright", dynamic=True)
        for sizes in ((3, 70), (2, 2), (2, 9)):
            x = torch.randn(*sizes, 128)
            torch.testing.assert_close(compiled(x), model(x))
    for sizes in ((3, 70), (1, 1), (5, 1), (1, 3)):
        x = torch.randn(*sizes, 128)
        torch.testing.assert_close(program(x), model(x))


@torch.no_grad()
def test_quantised_projections():
    model, x = Layer(), torch.randn(2, 37, 128)
    program = fusewright.compile(model, x, quantize="int8")
    assert head_major_operands(program.report) == {"query", "key", "value"}
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=0.02)


@pytest.mark.parametrize("also", [lambda key: (key,), lambda key: (key.cumsum(1),)], ids=["returned", "read"])
@torch.no_grad()
def test_keys_that_others_see_stay_in_rows(also):
    model, x = Layer(also=also), torch.randn(2, 37, 128)
    program = fusewright.compile(model, x)
    assert head_major_operands(program.report) == {"query", "value"}
    torch.testing.assert_close(program(x), model(x))
