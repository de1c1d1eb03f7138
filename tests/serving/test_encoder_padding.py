"""The warning about `nn.TransformerEncoder` comes exactly when its padded positions differ from eager's."""

import warnings

import pytest
import torch
from torch import nn

import fusewright
from fusewright.capture.passes.encoder_padding import has_padded_encoder

PADDING = torch.tensor([[False, False, True, True], [False] * 4])
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)
CASES = {
    "padded": ({}, {"src_key_padding_mask": PADDING}, True),
    "padded by floats": ({}, {"src_key_padding_mask": torch.where(PADDING, -torch.inf, 0.0)}, True),
    "not nested": ({"enable_nested_tensor": False}, {"src_key_padding_mask": PADDING}, False),
    "also masked": ({}, {"src_key_padding_mask": PADDING, "mask": CAUSAL, "is_causal": True}, False),
    "not padded": ({}, {}, False),
}
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def encoding(options, masks):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, **options).eval()
    return lambda x: encoder(x, **masks)


def differs_in_padding(found, expected):
    torch.testing.assert_close(found[~PADDING], expected[~PADDING])
    return not torch.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("options", "masks", "differs"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_a_program(options, masks, differs):
    model, x = encoding(options, masks), torch.randn(2, 4, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = fusewright.compile(model, (x,))
    assert [each.filename for each in caught if "padded" in str(each.message)] == [__file__] * differs
    assert differs_in_padding(program(x), model(x)) == differs


@pytest.mark.parametrize(("options", "masks", "differs"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_a_graph_from_dynamo(options, masks, differs):
    model, x, answers = encoding(options, masks), torch.randn(2, 4, 8), []
    torch.compiler.reset()
    found = torch.compile(model, backend=lambda graph, _: answers.append(has_padded_encoder(graph)) or graph)(x)
    assert any(answers) == differs_in_padding(found, model(x)) == differs


@torch.no_grad()
def test_the_backend_warns():
    with pytest.warns(UserWarning, match="enable_nested_tensor=False"):
        torch.compile(encoding({}, {"src_key_padding_mask": PADDING}), backend="fusewright")(torch.randn(2, 4, 8))
