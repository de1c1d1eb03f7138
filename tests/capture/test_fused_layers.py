"""The fused ops of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` are generated, with eager's answers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusewright

PADDING = torch.tensor([[0, 0, 0, 1, 1], [1, 0, 1, 0, 0], [1, 1, 1, 1, 1]]).bool()
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": PADDING},
    "any number but 0": {"src_key_padding_mask": PADDING * 0.5},
    "causal": {"src_mask": CAUSAL, "is_causal": True},
    "both": {"src_mask": CAUSAL, "src_key_padding_mask": PADDING},
    "for each head": {"src_mask": torch.rand(6, 5, 5, generator=torch.Generator().manual_seed(0)) < 0.7},
}
pytestmark = pytest.mark.filterwarnings("ignore:Converting mask")


def randomised(module, dtype=torch.float32):
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.5)
    return module.eval().to(dtype)


def check(fn, *args, tolerance=1e-4):
    with torch.no_grad():
        assert not fusewright.explain(fn, *args).fallbacks
        got, want = torch.compile(fn, backend="fusewright", fullgraph=True)(*args), fn(*args)
    assert_close(got, want, atol=tolerance, rtol=tolerance, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("masks", MASKS)
def test_masks_of_a_layer(masks):
    layer = randomised(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True))
    check(lambda x: layer(x, **MASKS[masks]), torch.randn(3, 5, 8))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12), (torch.float16, 2e-2)])
def test_a_layer_with_its_norms_first(dtype, tolerance):
    layer = randomised(
        nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True, norm_first=True), dtype
    )
    x = torch.randn(5, 3, 8, dtype=dtype).transpose(0, 1)
    check(lambda x: layer(x, src_key_padding_mask=PADDING), x, tolerance=tolerance)


def fused_attention(*settings):
    module = randomised(nn.MultiheadAttention(8, 2))
    weights = module.in_proj_weight, module.in_proj_bias, module.out_proj.weight, module.out_proj.bias
    return lambda *operands: torch.ops.aten._native_multi_head_attention(*operands, 8, 2, *weights, *settings)


@pytest.mark.parametrize(
    "settings", [(), (PADDING, True, False, 1), (CAUSAL, False, True, 0), (~CAUSAL, False, True, 0)]
)
def test_attention_and_its_weights(settings):
    check(fused_attention(*settings), *torch.randn(3, 3, 5, 8))


@torch.no_grad()
def test_a_mask_that_eager_refuses_is_refused():
    attention = torch.compile(fused_attention(PADDING[:1], False, True, 1), backend="fusewright")
    with pytest.raises(RuntimeError, match="mask shape should be"):
        attention(*torch.randn(3, 3, 5, 8))
