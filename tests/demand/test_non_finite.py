"""Skipping rows makes no NaN of its own, and keeps the one that eager has for a sequence that is all padding."""

import math

import pytest
import torch
import torch.nn.functional as F
from padded import BATCH, HEADS, LENGTH, WIDTH, Rewritten, by_name, filled, masks, odd_masks, with_gradients
from torch import nn


def heads(x):
    return x.unflatten(2, (HEADS, -1)).transpose(1, 2)


class Attends(nn.Module):
    """Its queries come from no product, so all of them keep their values."""

    def __init__(self, attend, pool, before=lambda x, mask: x):
        super().__init__()
        self.attend, self.pool, self.before = attend, pool, before
        self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x, mask):
        x = self.before(x, mask)
        attended = self.attend(heads(x), heads(self.key(x)), heads(self.value(x)), mask)
        return self.pool(self.out(attended.transpose(1, 2).flatten(2)), mask)


def masked(x, mask):
    return x * mask[..., None]


def favours_padded_queries(q, k, v, mask):
    bias = torch.where(mask[:, None, None] == 0, -math.inf, (1 - mask[:, None, :, None]) * 1000.0)
    return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("attend", "in_padding"), [(by_name, 1e4), (favours_padded_queries, 1)])
def test_large_scores_of_a_skipped_query_do_not_overflow_in_backward(attend, in_padding, dtype):
    model, mask = Attends(attend, masked).to(dtype), masks()["left"]
    x = torch.randn(BATCH, LENGTH, WIDTH, dtype=dtype) * torch.where(mask == 0, in_padding, 1)[..., None]
    assert Rewritten(model).share_of_work(x, mask) == 0.5
    got, wanted = (with_gradients(each, model, x, mask) for each in (torch.compile(model, backend="fusewright"), model))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def check_keeps_the_nan(model, dtype):
    x, mask = torch.randn(BATCH, LENGTH, WIDTH, dtype=dtype), odd_masks()["one empty"]
    assert model.to(dtype)(x, mask)[2].isnan().all()
    assert Rewritten(model).share_of_work(x, mask) < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_values_that_are_zero_do_not_hide_the_nan_weights_of_an_empty_sequence(dtype):
    def capped(q, k, v, mask):
        return (q @ k.mT).tanh().masked_fill(mask[:, None, None] == 0, -math.inf).softmax(-1) @ v

    def zeroed(x, mask):
        return torch.where(mask[..., None] != 0, x.tanh() @ torch.eye(WIDTH, dtype=dtype), 0)

    check_keeps_the_nan(Attends(capped, masked, zeroed), dtype)


@torch.no_grad()
def test_a_mask_that_differs_between_features_does_not_hide_the_nan_of_an_empty_sequence():
    def pool(x, mask):
        return masked(x, mask) * ((mask[..., None] != 0) | (torch.arange(WIDTH) == 1))

    check_keeps_the_nan(Attends(filled(-math.inf), pool), torch.float32)
