"""Blocking differs between families of CPU. Each family's runs on any host, under guard pages."""

import pytest
import torch
import torch.nn.functional as F
from random_programs.guards import guarded

import fusewright
from fusewright.cpu.families import FAMILIES
from fusewright.llvm.target import Target


class Products(torch.nn.Module):
    """Depths that leave steps over from an unrolled iteration and from a block, with few rows and with many."""

    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.Linear(203, 70)

    def forward(self, few, many, other):
        return self.frozen(few), self.frozen(many), many.T @ other, many @ other[:203]


@pytest.mark.parametrize("family", FAMILIES)
def test_products(family, monkeypatch):
    monkeypatch.setattr(Target, "family", family)
    model, args = Products(), (torch.randn(13, 203), torch.randn(389, 203), torch.randn(389, 261))
    with guarded(), torch.no_grad():
        torch.testing.assert_close(fusewright.compile(model, args)(*args), model(*args), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_few_rows_whose_weights_are_read_as_several_streams(family, monkeypatch):
    monkeypatch.setattr(Target, "family", family)

    class FewRows(torch.nn.Linear):
        def forward(self, x, live):
            return super().forward(x), F.linear(x, live), F.linear(x[:1], live[:5])

    model, live, rows = FewRows(1100, 70), torch.randn(77, 1100) / 32, {0: torch.export.Dim("rows", max=9)}
    with guarded(), torch.no_grad():
        dynamic = fusewright.compile(model, (torch.randn(3, 1100), live), dynamic_shapes=(rows, None))
        for count in (1, 2, 6):
            x = torch.randn(count, 1100)
            for program in (dynamic, fusewright.compile(model, (x, live))) if count == 2 else (dynamic,):
                torch.testing.assert_close(program(x, live), model(x, live))


def test_attention_with_any_number_of_last_queries():
    def fn(projected):
        return F.scaled_dot_product_attention(*projected.transpose(1, 3).unbind(2), is_causal=True)

    tokens = {1: torch.export.Dim("tokens", min=2, max=512)}
    with guarded():
        dynamic = fusewright.compile(fn, (torch.randn(1, 70, 3, 2, 22),), dynamic_shapes=(tokens,))
        for count in (3, 8, 16, 17, 64, 69, 97, 197):
            x = torch.randn(1, count, 3, 2, 22)
            for program in (dynamic, fusewright.compile(fn, (x,))) if count > 64 else (dynamic,):
                torch.testing.assert_close(program(x), fn(x))
