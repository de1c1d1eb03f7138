"""Fixed tables stay exact, however a model holds them, and learnt weights are rounded, however it holds those."""

import io
import math

import pytest
import torch
from quantised_checks import ERRORS, formats_of, frozen, relative_error
from torch import nn

import fusewright
from fusewright.quantisation.reference import hadamard
from fusewright.quantisation.tables import kind_of_table

pytestmark = pytest.mark.usefixtures("without_gradients")


def mel_bank(bins=201, bands=80):
    edges = 700 * (torch.logspace(0, math.log10(1 + 8000 / 700), bands + 2) - 1)
    distance, widths = edges - torch.linspace(0, 8000, bins)[:, None], edges.diff()
    return torch.minimum(-distance[:, :-2] / widths[:-1], distance[:, 2:] / widths[1:]).clamp_min(0)


def fourier(size):
    angles = torch.arange(size // 2 + 1)[:, None] * torch.arange(size) * (2 * math.pi / size)
    return torch.cat([angles.cos(), angles.sin()])


def positions(length=100, width=64):
    angles = torch.arange(length)[:, None] * torch.logspace(0, -4, width // 2)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def haar(size):
    if size == 1:
        return torch.ones(1, 1)
    coarse, fine = haar(size // 2).kron(torch.ones(1, 2)), torch.eye(size // 2).kron(torch.tensor([[1.0, -1]]))
    return torch.cat([coarse, fine]) / math.sqrt(2)


TABLES = {
    "mel": mel_bank,
    "bands": lambda: torch.eye(64).repeat_interleave(4, 0),
    "gaussian bands": lambda: (-((torch.arange(256)[:, None] - torch.rand(64) * 256) ** 2) / 50).exp(),
    "DFT": lambda: fourier(400),
    "windowed DFT": lambda: fourier(64) * torch.hann_window(64),
    "DCT": lambda: ((torch.arange(80) + 0.5) * torch.arange(40)[:, None] * math.pi / 80).cos(),
    "positions": positions,
    "positions in half": lambda: positions().half(),
    "running sum": lambda: torch.ones(64, 64).tril(),
    "differences": lambda: torch.eye(65).diff(),
    "Hadamard": hadamard,
    "Haar": lambda: haar(64),
    "circulant": lambda: torch.randn(64)[torch.arange(64)[:, None] - torch.arange(64)],
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_is_known_either_way_round(table):
    matrix = TABLES[table]()
    assert kind_of_table(matrix) and kind_of_table(matrix.T)


@pytest.mark.parametrize("seed", range(10))
def test_learnt_values_are_no_table(seed):
    torch.manual_seed(seed)
    rows, depth = (int(each) for each in 2 ** (torch.rand(2) * 5 + 4))
    weight = torch.randn(rows, depth)
    for matrix in (
        weight,
        weight[:1],
        weight.bfloat16(),
        weight**3,
        weight.abs(),
        torch.rand(rows, depth),
        weight * (torch.rand(rows, depth) < 0.3),
        weight * 10 ** (2 * torch.randn(depth)),
        weight[:, :2] @ torch.randn(2, depth),
        (weight * 3).round() * torch.rand(rows, 1),
    ):
        assert kind_of_table(matrix) is None


class Bands(nn.Module):
    """Takes logarithms of sums that are never negative, and then applies a learnt layer."""

    def __init__(self, held_as):
        super().__init__()
        self.bank, self.layer = held_as(mel_bank()), nn.Linear(80, 64)

    def forward(self, power):
        bank = self.bank() if callable(self.bank) else self.bank
        bands = (power @ bank + 1e-6).log()
        return bands, self.layer(bands)


HOLDERS = {
    "buffer": nn.Buffer,
    "attribute": lambda bank: bank,
    "closure": lambda bank: lambda: bank,
    "frozen parameter": lambda bank: nn.Parameter(bank, requires_grad=False),
    "parameter": nn.Parameter,
}


@pytest.mark.parametrize(("holder", "name"), [(each, [*ERRORS][at % 3]) for at, each in enumerate(HOLDERS)])
def test_a_filter_bank_stays_exact_for_a_tone_that_no_example_had(holder, name):
    model, (example, power) = Bands(HOLDERS[holder]), torch.rand(2, 3, 201) * 0.1
    power[:, 10] = 1e4
    program, fast = fusewright.compile(model, (example,), quantize=lambda _: name), frozen(model, name)
    fast(example)
    for bands, result in (program(power), fast(power)):
        torch.testing.assert_close(bands, model(power)[0])
        assert relative_error(result, model(power)[1]) > ERRORS[name][0]
    (bank,) = (each for each in program.report.weights if each.name != "layer.weight")
    assert bank.format == "float32" and "fixed table" in bank.reason


def test_a_random_buffer_a_convolutions_dft_and_a_position_table_stay_exact():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = nn.Buffer(torch.randn(64, 64))
            self.dft = nn.Parameter(fourier(64)[:, None], requires_grad=False)
            self.places = nn.Embedding.from_pretrained(positions())

        def forward(self, x):
            return (x @ self.projection).sin(), torch.conv1d(x[:, None], self.dft), self.places(torch.arange(70))

    model, x = Tables(), torch.randn(8, 64)
    program = fusewright.compile(model, (x,), quantize="int4")
    assert [*formats_of(program).values()] == ["float32"] * 3
    torch.testing.assert_close(program(x), model(x), rtol=1e-4, atol=1e-4)


def loaded(model, x):
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def sliced(model, _):
    model.weight = nn.Parameter(torch.randn(64, 128)[:, :64])
    return model


SOURCES = {
    "frozen": lambda model, _: model.requires_grad_(False),
    "closed over": lambda model, _: lambda x: model(x),
    "parameters closed over": lambda model, _: lambda x: x @ model.requires_grad_(False).weight.T + model.bias,
    "method": lambda model, _: model.forward,
    "loaded": lambda model, x: loaded(model.requires_grad_(False), x),
    "sliced": sliced,
}


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("source", SOURCES)
def test_a_learnt_weight_is_rounded(source):
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    program = fusewright.compile(SOURCES[source](model, x), (x,), quantize="int8")
    assert [*formats_of(program).values()] == ["int8"]
    assert ERRORS["int8"][0] < relative_error(program(x), model(x)) < ERRORS["int8"][1]
