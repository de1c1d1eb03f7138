"""Products in words of two bfloat16. A CPU without such instructions runs them on the portable row."""

import pytest
import torch
from quantised_checks import ERRORS, relative_error
from random_programs.guards import guarded
from torch import nn

import fusewright
from fusewright import pipeline
from fusewright.lowering.rules import contractions


@pytest.fixture(autouse=True)
def as_if_native(monkeypatch):
    monkeypatch.setattr(pipeline, "multiplies_bfloat16", lambda _: True)
    monkeypatch.setattr(contractions, "_bfloat16_instructions", lambda: ["avx512_bf16"])


LAYERS = {
    "linear": lambda: (nn.Linear(128, 75), torch.randn(50, 128)),
    "odd depth": lambda: (nn.Linear(101, 64), torch.randn(9, 101)),
    "conv": lambda: (nn.Conv2d(33, 40, 3, 2, 1), torch.randn(2, 33, 9, 8)),
    "grouped conv": lambda: (nn.Conv2d(64, 64, 3, groups=2), torch.randn(1, 64, 7, 7)),
}


def is_in_words(report):
    return not report.fallbacks and any("-bfloat16, MR" in each.source for each in report.kernels)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_bfloat16_model_and_its_gradients_are_as_close_as_eagers(layer):
    model, x = (each.to(torch.bfloat16) for each in LAYERS[layer]())

    def results(model, x):
        output = model(x := x.detach().requires_grad_())
        return output, *torch.autograd.grad(output, [x, *model.parameters()], torch.ones_like(output).cumsum(-1) % 3)

    assert is_in_words(fusewright.explain(model, x))
    with guarded():
        got = results(torch.compile(model, backend="fusewright"), x)
        program = fusewright.compile(model, (x,))
        served = program(x)
    for ours, exact in zip((*got, served), (*(truth := results(model.double(), x.double())), truth[0]), strict=True):
        assert relative_error(ours.detach(), exact.detach()) < ERRORS["bfloat16"][1]


@pytest.mark.parametrize("layer", LAYERS)
@torch.no_grad()
def test_quantize_rounds_the_activations_too_but_a_users_own_cast_does_not(layer, tmp_path):
    model, x = LAYERS[layer]()
    program = fusewright.compile(model, (x,), quantize="bfloat16")
    program.save(tmp_path / "model.fw")
    model.weight.copy_(model.weight.bfloat16())
    assert is_in_words(program.report)
    for each in (program, fusewright.load(tmp_path / "model.fw")):
        torch.testing.assert_close(each(x), model(x.bfloat16().float()))
    narrow = model.weight.bfloat16()

    def with_cast(x):
        return torch.func.functional_call(model, {"weight": narrow.float()}, (x,))

    torch.testing.assert_close(torch.compile(with_cast, backend="fusewright")(x), model(x))


@pytest.mark.parametrize(("target", "instruction"), [("avx512-bf16", "dpbf16ps"), ("neon-i8mm", "bfdot")])
def test_each_row_compiles(target, instruction):
    a = torch.randn(64, 64, dtype=torch.bfloat16)
    assert any(
        instruction in each.source and each.binary for each in fusewright.explain(torch.mm, a, a, target=target).kernels
    )
