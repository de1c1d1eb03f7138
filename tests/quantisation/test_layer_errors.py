"""`quantize` judges each layer by its results: it balances for what it sees, or keeps the layer wide and says why."""

import pytest
import torch
from quantised_checks import ERRORS, Decoder, Holding, formats_of, frozen, relative_error
from torch import nn

import fusewright
from fusewright.lowering.rules.experts import grouped_mm
from fusewright.quantisation.error import error_by_row, error_of_variation

pytestmark = pytest.mark.usefixtures("without_gradients")


def units_with(columns, width=64):
    units = torch.ones(width)
    units[list(columns)] = torch.tensor(list(columns.values()))
    return units


def in_units(units, outputs=64):
    """A layer to whose results every column adds as much, whatever its unit, and a maker of its inputs."""
    layer = nn.Linear(len(units), outputs, bias=False)
    layer.weight /= units
    return layer, lambda rows=16: torch.randn(rows, len(units)) * units


def only_weight(program):
    (weight,) = program.report.weights
    return weight


UNITS = {
    "one large": units_with({0: 5e4}),
    "one tiny": units_with({9: 1e-6}),
    "several": units_with({0: 1e9, 7: 3e3, 40: 1e-5, 99: 2e6}, 100),
    "all": torch.logspace(-6, 6, 128)[torch.arange(128) * 37 % 128],
}


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("units", UNITS)
def test_columns_in_other_units_are_balanced_and_the_report_is_true(units, name):
    layer, rows = in_units(UNITS[units])
    program, x = fusewright.compile(layer, (rows(),), quantize=name), rows()
    error, report = relative_error(program(x), layer(x)), only_weight(program)
    assert (report.format, report.reason) == (name, None)
    assert error < 1.5 * ERRORS[name][1] and error / 1.5 < report.error < 3 * error


EXAMPLES = {
    "one row": lambda x: x[:1],
    "zeros": torch.zeros_like,
    "ones": torch.ones_like,
    "noise": torch.randn_like,
    "not finite": lambda x: x.index_fill(1, torch.tensor([3]), torch.nan).index_fill(0, torch.tensor([1]), torch.inf),
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_poor_example_neither_ruins_a_layer_nor_keeps_it_wide(example):
    layer, rows = in_units(UNITS["one large"])
    model = nn.Sequential(layer, nn.ReLU(), nn.Linear(64, 64))
    given = EXAMPLES[example](rows())
    program, x = fusewright.compile(model, (given,), quantize="int8"), rows(len(given))
    assert {*formats_of(program).values()} == {"int8"}
    assert relative_error(program(x), model(x)) < 2 * ERRORS["int8"][1]


def test_an_input_that_only_the_example_shows_to_be_large():
    """The layer ignores the column, and it is not the first layer, so neither noise nor its weights tell."""
    first, second = nn.Linear(64, 63), nn.Linear(64, 64)
    second.weight[:, 0] = 0

    def model(identifier, x):
        return second(torch.cat([identifier, first(x)], 1))

    example, other = ((torch.rand(16, 1) * 1e8, torch.randn(16, 64)) for _ in range(2))
    exported = torch.export.export(Holding(lambda both, _: model(*both), 1), (example,))
    for fast in (fusewright.compile(model, example, quantize="int8"), frozen(model, "int8")):
        fast(*example)
        assert relative_error(fast(*other), model(*other)) < 2 * ERRORS["int8"][1]
    program = fusewright.compile(exported, quantize="int8")
    assert {*formats_of(program).values()} == {"int8"}
    assert relative_error(program(other), model(*other)) < 2 * ERRORS["int8"][1]


def convolution(layer, *sizes, channel=1):
    units = units_with({channel: 5e4}, layer.in_channels).view(-1, *[1] * len(sizes))
    by_group = units.view(layer.groups, 1, -1, *units.shape[1:]).expand(
        -1, layer.out_channels // layer.groups, -1, *units.shape[1:]
    )
    layer.weight /= units[:, None] if layer.transposed else by_group.flatten(0, 1)
    return layer, lambda: torch.randn(2, layer.in_channels, *sizes) * units


def holding(function, sizes, summed, x_sizes):
    model, units = Holding(function, *sizes), UNITS["one large"]
    model.weight.movedim(summed, -1).div_(units)
    return model, lambda: torch.randn(x_sizes) * units


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(64, 64, bidirectional=True)
        for weight in (self.layer.weight_ih_l0, self.layer.weight_ih_l0_reverse):
            weight /= UNITS["one large"]

    def forward(self, x):
        return self.layer(x)[0]


def experts(x, weight):
    return grouped_mm(x, weight, torch.tensor([5, 5, 12], dtype=torch.int32))


KINDS = {
    "convolution": lambda: convolution(nn.Conv2d(64, 32, 3, padding=1), 6, 5),
    "dilated": lambda: convolution(nn.Conv1d(64, 32, 3, 2, 4, dilation=4), 6),
    "few channels": lambda: convolution(nn.Conv2d(5, 32, 5), 9, 9),
    "channels last": lambda: convolution(nn.Conv2d(5, 32, 5).to(memory_format=torch.channels_last), 9, 9),
    "grouped": lambda: convolution(nn.Conv2d(32, 64, 3, groups=2), 6, 6),
    "transposed": lambda: convolution(nn.ConvTranspose2d(64, 16, 2, 2), 4, 4),
    "recurrent": lambda: (Recurrent(), lambda: torch.randn(5, 2, 64) * UNITS["one large"]),
    "experts": lambda: holding(lambda x, w: experts(x, w.mT), (3, 32, 64), 2, (12, 64)),
    "input-major experts": lambda: holding(experts, (3, 64, 96), 1, (12, 64)),
    "batch of matrices": lambda: holding(lambda x, w: x @ w.mT, (3, 32, 64), 2, (3, 9, 64)),
    "input-major": lambda: holding(torch.matmul, (64, 96), 0, (9, 64)),
    "weight first": lambda: holding(lambda x, w: w @ x.T, (96, 64), 1, (9, 64)),
    "vector": lambda: holding(lambda x, w: w @ x, (96, 64), 1, (64,)),
    "some columns": lambda: holding(lambda x, w: x[:, :40] @ w[:, :40].T, (96, 64), 1, (9, 64)),
}


@pytest.mark.parametrize(("kind", "name"), [(each, ("int8", "int4")[at % 2]) for at, each in enumerate(KINDS)])
def test_each_kind_of_layer_survives_a_channel_in_other_units(kind, name):
    model, inputs = KINDS[kind]()
    program, x = fusewright.compile(model, (inputs(),), quantize=lambda _: name), inputs()
    assert relative_error(program(x), model(x)) < 2 * ERRORS[name][1]
    if kind not in ("grouped", "batch of matrices", "input-major experts", "some columns"):
        assert {*formats_of(program).values()} == {name}


def test_each_column_of_an_embedding_counts():
    model, tokens = nn.Embedding(200, 64), torch.randint(200, (50,))
    model.weight *= UNITS["one large"]
    program = fusewright.compile(model, (torch.zeros_like(tokens),), quantize="int8")
    assert only_weight(program).format == "int8"
    assert relative_error(program(tokens)[:, 1:], model(tokens)[:, 1:]) < 2 * ERRORS["int8"][1]


def offset_taken_by_the_bias():
    layer, offset = nn.Linear(64, 64), units_with({3: 1e4}) - 1
    layer.bias -= layer.weight @ offset
    return layer, lambda: torch.randn(16, 64) + offset


def offset_taken_by_a_later_norm():
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.BatchNorm1d(64, momentum=None))
    model(torch.randn(500, 4) + 30)
    return model.eval(), lambda: torch.randn(16, 4) + 30


def offset_taken_by_an_addition():
    """One row shows no variation."""
    model = Holding(lambda x, w: x @ w + model.shift, 64, 64)
    model.shift = nn.Buffer(-1000 * model.weight.sum(0))
    return model, lambda: torch.randn(1, 1, 64) + 1000


def terms_that_cancel():
    layer = nn.Linear(64, 64, bias=False)
    layer.weight -= layer.weight.mean(1, keepdim=True)
    return layer, lambda: torch.randn(16, 64) + 1000 * torch.randn(16, 1)


def edges_of_a_bright_image():
    layer = nn.Conv2d(64, 32, 3, bias=False)
    layer.weight -= layer.weight.mean((2, 3), keepdim=True)
    return layer, lambda: torch.randn(2, 64, 6, 6) + 1000 * torch.randn(2, 64, 1, 1)


HOPELESS = [
    offset_taken_by_the_bias,
    offset_taken_by_an_addition,
    offset_taken_by_a_later_norm,
    terms_that_cancel,
    edges_of_a_bright_image,
]


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("make", HOPELESS)
def test_a_layer_that_cannot_be_rounded_is_kept_wide(make, name):
    model, inputs = make()
    # The function leaves the smallest layer, as the integer formats would.
    program = fusewright.compile(model, (inputs(),), quantize=lambda each: None if each == "0.weight" else name)
    x, report = inputs(), program.report.weights[-1]
    assert relative_error(program(x), model(x)) < ERRORS["int8"][0]
    assert (report.format, report.error) == ("float32", 0) and "would change its results by" in report.reason


def test_int4_gives_way_to_int8_where_that_is_enough_and_the_rest_of_the_family_stays():
    model = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(3))
    model[0].weight -= model[0].weight.mean(1, keepdim=True)
    model[1].weight -= model[1].weight.mean(1, keepdim=True) - 0.001
    model[2].weight += 0.02

    def all_three(x):
        return [layer(x) for layer in model]

    example, x = torch.randn(2, 32, 128) + 100 * torch.randn(2, 32, 1).sign()
    program = fusewright.compile(all_three, (example,), quantize=lambda _: "int4")
    assert [each.format for each in program.report.weights] == ["float32", "int8", "int4"]
    assert program.report.weights[1].reason.startswith("int4 would change")
    for got, wanted, report in zip(program(x), all_three(x), program.report.weights, strict=True):
        assert relative_error(got, wanted) < 1.5 * report.error + 1e-3


def test_a_large_output_does_not_hide_the_others():
    layer, units = nn.Linear(64, 64, bias=False), UNITS["one large"]
    layer.weight[1:, 0] = 0
    layer.weight[0] *= 1000
    example, x = torch.randn(2, 16, 64) * units
    program = fusewright.compile(layer, (example,), quantize="int8")
    assert relative_error(program(x)[:, 1:], layer(x)[:, 1:]) < 2 * ERRORS["int8"][1]


def test_a_large_row_does_not_hide_the_others_and_a_rare_one_is_found():
    layer, inputs = terms_that_cancel()
    hidden, rare = inputs(), torch.randn(2000, 64)
    hidden[0] = torch.randn(64) * 1e9
    rare[1234] += 1e4
    for x in (hidden, rare):
        assert only_weight(fusewright.compile(layer, (x,), quantize="int8")).format == "float32"


def test_outputs_of_any_scale_are_rounded():
    layer, scales, x = nn.Linear(64, 64, bias=False), torch.logspace(-5, 5, 64), torch.randn(16, 64)
    layer.weight *= scales[:, None]
    program = fusewright.compile(layer, (x,), quantize="int8")
    assert ERRORS["int8"][0] < relative_error(program(x) / scales, layer(x) / scales) < ERRORS["int8"][1]


def test_calibration_calls_and_the_example_are_both_judged():
    layer, inputs = terms_that_cancel()
    plain = torch.randn(16, 64)
    for example, call, source in ((plain, inputs(), "the calibration calls"), (inputs(), plain, "the example")):
        program = fusewright.compile(layer, (example,), quantize="int8", calibration=[plain, call, plain])
        assert only_weight(program).reason.endswith(f"on {source}")


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_calibration_balances_too(name):
    layer, rows = in_units(UNITS["several"])
    program, x = fusewright.compile(layer, (rows(),), quantize=name, calibration=[rows() for _ in range(9)]), rows()
    assert only_weight(program).format == name and relative_error(program(x), layer(x)) < 1.5 * ERRORS[name][1]


@pytest.mark.parametrize("name", ERRORS)
def test_an_ordinary_model_keeps_its_formats_on_an_example_of_one_token(name):
    program = fusewright.compile(Decoder(), (torch.full((2, 40), 7),), quantize=lambda _: name)
    assert {*formats_of(program).values()} == {name}
    assert all(ERRORS[name][0] < each.error < 1.5 * ERRORS[name][1] for each in program.report.weights)


@pytest.mark.parametrize("make", [torch.zeros, torch.ones])
def test_a_placeholder_is_not_taken_for_data(make):
    layer, _ = terms_that_cancel()
    assert only_weight(fusewright.compile(layer, (make(16, 64),), quantize="int8")).format == "int8"


def test_instances_that_share_a_graph_each_get_the_formats_that_suit_them():
    (sensitive, inputs), (raw, rows) = terms_that_cancel(), in_units(UNITS["one large"])
    plain, fast = nn.Linear(64, 64, bias=False), frozen(lambda layer, x: layer(x), "int8")
    with torch._dynamo.config.patch(error_on_recompile=True), torch.inference_mode():
        for _ in range(2):
            for layer, x in ((plain, torch.randn(16, 64)), (raw, rows())):
                assert ERRORS["int8"][0] < relative_error(fast(layer, x), layer(x)) < 1.5 * ERRORS["int8"][1]
            assert relative_error(fast(sensitive, x := inputs()), sensitive(x)) < 1e-3


def test_another_graph_judges_the_shared_rounding_on_its_own_first_call():
    layer, inputs = terms_that_cancel()
    fast, warm_up, x = frozen(layer, "int8"), torch.randn(3, 64), inputs()
    assert relative_error(fast(warm_up), layer(warm_up)) > ERRORS["int8"][0]
    assert relative_error(fast(x), layer(x)) < 1e-3


def test_a_graph_of_dynamic_sizes_is_compiled_again_for_other_formats():
    sensitive, inputs = terms_that_cancel()
    model = nn.Sequential(sensitive, nn.Linear(64, 64))
    fast = torch.compile(model, backend="fusewright", dynamic=True, options={"freeze": True, "quantize": "int8"})
    for rows in (16, 5, 2):
        x = inputs()[:rows]
        assert ERRORS["int8"][0] < relative_error(fast(x), model(x)) < ERRORS["int8"][1]


def test_a_hidden_weight_is_judged_on_the_states_of_its_own_direction():
    layer, x = nn.RNN(64, 64, nonlinearity="relu", bidirectional=True), torch.randn(12, 2, 64)
    layer.bias_ih_l0_reverse += 1000
    layer.weight_hh_l0_reverse -= layer.weight_hh_l0_reverse.mean(1, keepdim=True)
    program = fusewright.compile(layer, (x,), quantize="int8")
    assert [name for name, each in formats_of(program).items() if each != "int8"] == ["weight_hh_l0_reverse"]
    assert relative_error(program(x)[0].diff(dim=0), layer(x)[0].diff(dim=0)) < 2 * ERRORS["int8"][1]


def test_an_input_of_8_bit_floats_and_an_empty_example():
    layer, x = nn.Linear(64, 64), torch.randn(8, 64).to(torch.float8_e4m3fn)
    program = fusewright.compile(lambda x: layer(x.float()), (x,), quantize="int8")
    assert ERRORS["int8"][0] < relative_error(program(x), layer(x.float())) < ERRORS["int8"][1]
    assert fusewright.compile(layer, (torch.ones(0, 64),), quantize="int8")(torch.ones(0, 64)).shape == (0, 64)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(64, 64), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layer(x.mul_(2) + torch.rand_like(x))


def test_judging_changes_no_argument_state_or_generator_and_is_repeatable():
    model, x = Noisy(), torch.randn(50, 64)
    given, state = x.clone(), torch.get_rng_state()
    first = fusewright.compile(model, (given,), quantize="int8")
    assert torch.equal(given, x) and model.calls == 0 and torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    assert fusewright.compile(model, (given,), quantize="int8").report.weights == first.report.weights
    frozen(model, "int8")(given)
    assert torch.equal(given, 2 * x) and model.calls == 1


def test_an_example_that_fails_or_never_ends_is_still_compiled():
    embed, layer = nn.Embedding(64, 64), nn.Linear(64, 64)

    def model(tokens, size):
        (size,) = torch.while_loop(lambda size: size < 100, lambda size: (size * 2,), (size,))
        return layer(embed(tokens)) * size

    program = fusewright.compile(model, (torch.full((5,), 99), torch.zeros(())), quantize="int8")
    arguments = torch.arange(5), torch.ones(())
    assert ERRORS["int8"][0] < relative_error(program(*arguments), model(*arguments)) < 2 * ERRORS["int8"][1]


@pytest.mark.parametrize("seed", range(20))
def test_the_measure_ignores_the_scale_of_rows_and_outputs(seed):
    torch.manual_seed(seed)
    rows, outputs = int(torch.randint(1, 33, ())), int(torch.randint(32, 200, ()))
    wanted, change = torch.randn(2, rows, outputs, dtype=torch.float64)
    by_row = 10 ** (3 * torch.randn(rows, 1, dtype=torch.float64))
    assert 0.007 < error_by_row(0.01 * change * by_row, wanted * by_row) < 0.016
    assert error_of_variation(0.01 * change, wanted, is_centred_later=True) == 0
    assert rows == 1 or 0.7 < error_of_variation(change, wanted + 1000, is_centred_later=False) < 1.6
    wanted[:, 0] *= 1e4
    assert error_by_row(change, wanted) > 0.3


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.layer, self.norm = nn.Embedding(100, 64), nn.Linear(128, 64), nn.BatchNorm1d(64, momentum=1)

    def forward(self, kinds, x):
        return self.norm(self.layer(torch.cat([self.kinds(kinds), x], 1)))


@pytest.mark.parametrize("route", ["program", "backend"])
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_column_with_an_offset_beside_an_embedding(name, route):
    model, kinds, x = Tabular(), torch.randint(100, (256,)), torch.randn(256, 64)
    x[:, 6] += 2000  # a year
    model(kinds, x)
    model.eval()
    if route == "program":
        fast = fusewright.compile(model, (kinds, x), quantize=name)
    else:
        fast = torch.compile(model, backend="fusewright", options={"freeze": True, "quantize": name})
    assert relative_error(fast(kinds, x), model(kinds, x)) < {"int8": 0.06, "int4": 0.3}[name]


@pytest.mark.parametrize("example", [torch.randn, torch.zeros])
def test_a_channel_in_other_units_in_one_group_of_a_convolution(example):
    layer, x = nn.Conv1d(128, 128, 3, groups=2), torch.randn(4, 128, 80)
    assert only_weight(fusewright.compile(layer, (example(4, 128, 80),), quantize="int8")).format == "int8"
    layer.weight[:64, 3] /= 1e4
    x[:, 3] *= 1e4
    program = fusewright.compile(layer, (example(4, 128, 80),), quantize="int8")
    assert relative_error(program(x), layer(x)) < 0.06
