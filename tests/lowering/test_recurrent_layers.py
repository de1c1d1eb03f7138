import pytest
import torch
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.lowering.rules.recurrent import recurrence

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 19),
    "stacked, both ways": lambda: nn.LSTM(5, 8, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "projected": lambda: nn.LSTM(5, 12, 2, proj_size=7, bidirectional=True, bias=False),
    "gru": lambda: nn.GRU(5, 33, 2, bidirectional=True),
    "too wide to share a loop": lambda: nn.GRU(5, 420, bidirectional=True),
    "double": lambda: nn.GRU(5, 6, batch_first=True, bias=False).double(),
    "tanh": lambda: nn.RNN(5, 9, 3),
    "relu": lambda: nn.RNN(5, 9, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_any_length_and_batch_in_one_version(name, tmp_path):
    layer = LAYERS[name]().eval()
    dtype = layer.weight_hh_l0.dtype
    program = fusewright.compile(layer, torch.randn(4, 3, 5, dtype=dtype), dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
    program.save(tmp_path / "layer.fw")
    loaded = fusewright.load(tmp_path / "layer.fw", recompile=True)
    for sizes in [(4, 3), (1, 1), (1, 9), (50, 1), (17, 20)]:
        x = torch.randn(*sizes, 5, dtype=dtype)
        torch.testing.assert_close([program(x), loaded(x)], [layer(x)] * 2, atol=1e-5, rtol=1e-5)
    assert not program.report.fallbacks


@torch.no_grad()
def test_the_state_passes_from_call_to_call_without_a_batch():
    layer, x, state = nn.LSTM(5, 6, 2), torch.randn(10, 5), (torch.randn(2, 6), torch.randn(2, 6))
    program = fusewright.compile(layer, (x[:5], state))
    first, middle = program(x[:5], state)
    second, last = program(x[5:], middle)
    torch.testing.assert_close((torch.cat([first, second]), last), layer(x, state))


def test_the_code_does_not_grow_with_the_length(tmp_path):
    layer = nn.GRU(3, 4)
    short, long = (fusewright.compile(layer, torch.randn(length, 1, 3)) for length in (20, 20_000))
    assert len(short.report.kernels) == len(long.report.kernels) < 8
    long.save(tmp_path / "long.fw")


def test_an_empty_sequence_is_refused_as_in_eager():
    program = fusewright.compile(nn.LSTM(3, 4), torch.randn(5, 2, 3), dynamic_shapes=({0: Dim("time")},))
    with pytest.raises((RuntimeError, ValueError), match=r"sequence length|at least 1"):
        program(torch.randn(0, 2, 3))


@pytest.mark.parametrize("records", [False, True])
def test_the_backend_where_dynamo_admits_the_layer(records):
    layer, x = nn.GRU(5, 6, 2), torch.randn(7, 2, 5)
    with torch._dynamo.config.patch(allow_rnn=True), torch.set_grad_enabled(records):
        got = torch.compile(layer, backend="fusewright", fullgraph=True)(x)
        torch.testing.assert_close(got, layer(x))
        assert got[0].requires_grad == records


@pytest.mark.parametrize(("name", "most"), [("int8", 0.02), ("bfloat16", 0.01)])
@torch.no_grad()
def test_both_weights_are_quantised(name, most):
    layer, x = nn.LSTM(64, 128, bidirectional=True), torch.randn(12, 2, 64)
    program, wanted = fusewright.compile(layer, x, quantize=name), layer(x)[0]
    assert {each.name: each.format for each in program.report.weights} == {
        f"weight_{kind}_l0{way}": name for kind in ("ih", "hh") for way in ("", "_reverse")
    }
    assert 0 < (program(x)[0] - wanted).norm() / wanted.norm() < most


@torch.no_grad()
def test_the_operator_in_eager_walks_backwards_too():
    layer, x = nn.LSTM(3, 4, bidirectional=True), torch.randn(5, 2, 3)
    outputs, *state = recurrence("lstm", x, [torch.zeros(2, 2, 4)] * 2, *zip(*layer.all_weights, strict=True), [])
    torch.testing.assert_close((outputs, tuple(state)), layer(x))
