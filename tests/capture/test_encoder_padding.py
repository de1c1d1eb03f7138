"""The padded positions of `nn.TransformerEncoder` are eager's, wherever eager drops them and wherever it does not."""

import pytest
import torch
from frontend_checks import compiled, generated_code
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fusewright

RIGHT = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 1], [0, 1, 1, 1]]).bool()
MASKS = [RIGHT, RIGHT.flip(1), torch.zeros_like(RIGHT), RIGHT | torch.tensor([[True], [False], [False]])]
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)
pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors", "error:nn.TransformerEncoder", "ignore:Support for mismatched"
)


class Scaled(nn.TransformerEncoder):
    def forward(self, x, src_key_padding_mask):
        return super().forward(x * 2, src_key_padding_mask=src_key_padding_mask) + 1


def encoder(kind=nn.TransformerEncoder, **options):
    made = kind(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, **options).eval()
    for weight in made.parameters():
        nn.init.normal_(weight, std=0.5)
    return made


def padded(model, **masks):
    return lambda x, padding: model(x, src_key_padding_mask=padding, **masks)


def by_floats():
    model = padded(encoder())
    return lambda x, padding: model(x, torch.where(padding, -torch.inf, 0.0))


def layer_by_layer():
    layers = encoder().layers
    return lambda x, padding: padded(layers[1])(padded(layers[0])(x, padding), padding)


def whole_and_by_layer():
    model = encoder()
    return lambda x, padding: padded(model)(x, padding) + padded(model.layers[0])(x, padding)


def with_a_hook():
    model = encoder()
    model.layers[1].register_forward_hook(lambda *_: None)
    return padded(model)


GENERATED = {
    "plain": lambda: padded(encoder()),
    "with a last norm": lambda: padded(encoder(norm=nn.LayerNorm(8))),
    "by floats": by_floats,
    "a subclass": lambda: padded(encoder(Scaled)),
    "through forward": lambda: padded(encoder().forward),
    "not nested": lambda: padded(encoder(enable_nested_tensor=False)),
    "layer by layer": layer_by_layer,
}
OTHERS = {
    "whole and by layer": whole_and_by_layer,
    "with a hook": with_a_hook,
    "unchecked": lambda: padded(encoder(mask_check=False)),
}
DROPPING = ("plain", "with a last norm", "by floats", "a subclass", "through forward", "with a hook")


@pytest.mark.parametrize("route", ["backend", "program"])
@pytest.mark.parametrize("name", [*GENERATED, *OTHERS])
@torch.no_grad()
def test_padding_on_either_side_or_none(name, route):
    model, x = (GENERATED | OTHERS)[name](), torch.randn(3, 4, 8)
    fast = fusewright.compile(model, (x, RIGHT)) if route == "program" else compiled(model, fullgraph=name in GENERATED)
    # Where eager computes a row that is all padding, its own paths differ.
    for padding in MASKS if name in DROPPING else [RIGHT] if name == "unchecked" else MASKS[:3]:
        assert_close(fast(x, padding), model(x, padding), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("route", ["backend", "program"])
@torch.no_grad()
def test_what_is_dropped_may_be_nan_at_any_size(route):
    model, x, sizes = padded(encoder()), torch.randn(3, 4, 8), {0: Dim("batch"), 1: Dim("length")}
    if route == "program":
        fast = fusewright.compile(model, (x, RIGHT), dynamic_shapes=(sizes, sizes))
    else:
        fast = compiled(model, dynamic=True)
    for lengths, longest in [([3, 1, 4], 4), ([2, 5], 7), ([1], 1)]:
        padding = torch.arange(longest) >= torch.tensor(lengths)[:, None]
        x = torch.randn(*padding.shape, 8).masked_fill(padding[..., None], torch.nan)
        # The Dynamo of PyTorch 2.11 leaves the fused layer to eager if its sizes are dynamic.
        with generated_code(runs=route == "program" or torch.__version__ >= (2, 12)):
            assert_close(fast(x, padding), model(x, padding), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("masks", [{}, {"mask": CAUSAL, "is_causal": True}])
def test_with_gradients_or_a_second_mask_eager_computes_the_padding(masks):
    model, x = padded(encoder(), **masks), torch.randn(3, 4, 8)
    with torch.set_grad_enabled(not masks):
        assert_close(compiled(model, fullgraph=True)(x, RIGHT), model(x, RIGHT), atol=1e-4, rtol=1e-4)
        assert model(x, RIGHT)[RIGHT].all()


@torch.no_grad()
def test_a_graph_that_does_not_show_what_eager_does_is_refused_under_fullgraph():
    with pytest.raises(Exception, match="enable_nested_tensor"):
        compiled(with_a_hook(), fullgraph=True)(torch.randn(3, 4, 8), RIGHT)
