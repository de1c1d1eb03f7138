"""A token that is not finite spoils the rows that attend to it, and no row that eager keeps finite."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def with_a_mask(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril())


def written_out(q, k, v):
    later = torch.ones(q.size(2), k.size(2), dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(later, -math.inf).softmax(-1) @ v


def result_and_gradients(attention, operands, grad):
    operands = [each.clone().requires_grad_() for each in operands]
    result = attention(*operands)
    return result.detach(), *torch.autograd.grad(result, operands, grad)


@pytest.mark.parametrize("length", [40, 600])
@pytest.mark.parametrize("attention", [causal, with_a_mask, written_out])
def test_rows_that_eager_keeps_finite_are_right(attention, length):
    fast = torch.compile(attention, backend="fusewright", fullgraph=True)
    # Eager and generated code both work in blocks, so the tokens lie on either side of their edges.
    tokens = [each for each in (5, 31, 32, 39, 95, 96, 511, 512, 515, 599) if each < length]
    for token, spoilt in itertools.product(tokens, range(4)):
        tensors = [torch.randn(1, 1, length, 16) for _ in range(4)]
        tensors[spoilt][0, 0, token, 3] = math.nan
        *operands, grad = tensors
        got, wanted = (result_and_gradients(each, operands, grad) for each in (fast, attention))
        with torch.no_grad():
            inferred = fast(*operands)
        for own, eagers in zip((inferred, *got), (wanted[0], *wanted), strict=True):
            assert_close(own[eagers.isfinite()], eagers[eagers.isfinite()], rtol=1e-4, atol=1e-5)
        if spoilt in (1, 2):
            assert inferred[0, 0, token:, 3].isnan().all() and got[0][0, 0, token:, 3].isnan().all()
