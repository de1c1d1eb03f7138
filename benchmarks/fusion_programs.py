"""Ten chains of pointwise ops and reductions, written as they appear in models."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import randn


def bias_gelu(x, bias):
    return F.gelu(x + bias)


def residual_rms_norm(x, residual, weight):
    hidden = x + residual
    return weight * (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6))


def residual_layer_norm(x, residual, weight, bias):
    return F.layer_norm(x + residual, weight.shape, weight, bias)


def masked_softmax(scores, mask):
    return torch.softmax((scores * 0.125).masked_fill(~mask, float("-inf")), dim=-1)


def swiglu(gate, up):
    return F.silu(gate) * up


def rotary_embedding(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def lstm_cell(input_gates, hidden_gates, cell):
    keep, forget, candidate, emit = (input_gates + hidden_gates).chunk(4, dim=1)
    cell = torch.sigmoid(forget) * cell + torch.sigmoid(keep) * torch.tanh(candidate)
    return torch.sigmoid(emit) * torch.tanh(cell), cell


def standardise_columns(x):
    return (x - x.mean(dim=0)) / (x.std(dim=0) + 1e-5)


def transpose_add(x, y):
    return x + y.t()


class Program(NamedTuple):
    function: Callable
    make_inputs: Callable
    # Arguments of `make_inputs`, in the order of SIZES.
    shapes: tuple


# The main operand has about 2 MiB at the cache-resident sizes and at least 64 MiB at the others.
SIZES = ("cache", "cache-odd", "memory", "memory-odd")
MATRICES = ((512, 1024), (509, 1021), (8192, 2048), (8191, 2053))


def _operands(matrices, vectors=0):
    def make_inputs(rows, columns):
        return *(randn(rows, columns) for _ in range(matrices)), *(randn(columns) for _ in range(vectors))

    return make_inputs


def _scores_and_causal_mask(heads, length):
    return randn(heads, length, length), torch.ones(length, length, dtype=torch.bool).tril()


def _heads_and_angles(heads, length, width):
    angles = randn(length, width // 2).repeat(1, 2)
    return randn(1, heads, length, width), angles.cos(), angles.sin()


def _logits_and_labels(rows, classes):
    return randn(rows, classes), torch.randint(classes, (rows,))


def _gates_and_cell(batch, width):
    return randn(batch, 4 * width), randn(batch, 4 * width), randn(batch, width)


def _opposite_matrices(rows, columns):
    return randn(rows, columns), randn(columns, rows)


PROGRAMS = (
    Program(bias_gelu, _operands(1, vectors=1), MATRICES),
    Program(residual_rms_norm, _operands(2, vectors=1), MATRICES),
    Program(residual_layer_norm, _operands(2, vectors=2), MATRICES),
    Program(masked_softmax, _scores_and_causal_mask, ((8, 256), (7, 273), (16, 1024), (17, 1021))),
    Program(swiglu, _operands(2), MATRICES),
    Program(rotary_embedding, _heads_and_angles, ((16, 512, 64), (15, 509, 70), (32, 4096, 128), (33, 4093, 126))),
    Program(cross_entropy, _logits_and_labels, ((128, 4096), (127, 4099), (1024, 32768), (671, 50257))),
    Program(lstm_cell, _gates_and_cell, ((256, 512), (255, 509), (4096, 1024), (4099, 1027))),
    Program(standardise_columns, _operands(1), MATRICES),
    Program(transpose_add, _opposite_matrices, MATRICES),
)
