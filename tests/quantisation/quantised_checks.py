"""Shared by the tests of `quantize`."""

import torch

from fusewright.ir.routines.quantised import WEIGHT_FORMATS
from fusewright.llvm.target import named_targets
from fusewright.quantisation.balance import Activations, channel_squares, choose_factors
from fusewright.quantisation.weights import quantise

RUNNABLE = [name for name, target in named_targets().items() if target.runs_here and name != "host"]
# The relative error of one product of Gaussian operands lies between these.
ERRORS = {"int8": (0.004, 0.016), "int4": (0.05, 0.11), "bfloat16": (0.0005, 0.003)}


def relative_error(got, wanted):
    assert got.shape == wanted.shape
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


def rounded(matrix, name):
    """With no knowledge of the activations."""
    unseen = Activations.unseen(matrix.shape[-1], with_products=False)
    return quantise(matrix, WEIGHT_FORMATS[name], choose_factors([channel_squares(matrix)], unseen))[0]


def formats_of(program):
    return {each.name: each.format for each in program.report.weights}


def frozen(model, quantize):
    return torch.compile(model, backend="fusewright", options={"freeze": True, "quantize": quantize})


class Holding(torch.nn.Module):
    def __init__(self, function, *sizes):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.randn(sizes))

    def forward(self, x):
        return self.function(x, self.weight)


class Decoder(torch.nn.Module):
    """Has a tied embedding, projections of one input, and a gate."""

    def __init__(self, width=128, words=300):
        super().__init__()
        self.embed, self.norm = torch.nn.Embedding(words, width), torch.nn.LayerNorm(width)
        self.gate, self.up = torch.nn.Linear(width, 2 * width), torch.nn.Linear(width, 2 * width)
        self.down, self.head = torch.nn.Linear(2 * width, width), torch.nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.norm(self.embed(tokens))
        return self.head(self.down(torch.nn.functional.silu(self.gate(hidden)) * self.up(hidden)))
