"""`load_state_dict` on a Program, against the module's own."""

import copy
import gc
import pickle
import textwrap
import threading
import types
import weakref
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import run_python
from served_models import Listener, Tagger, assert_same
from torch import nn

import fusewright
from fusewright.program.weights import WeightFacts
from fusewright.serving.program import instance_of
from fusewright.support.errors import WeightError

FOLDER = Path(__file__).parent
TOKENS = torch.arange(12).view(3, 4) * 5
ROWS = ({0: torch.export.Dim("rows", min=0, max=64)},)


class Tied(nn.Module):
    """It has a tied weight, one that is folded, one that is never read, and tensors that no state dict has."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(96, 128)
        self.norm = nn.LayerNorm(128)
        self.gate = nn.Linear(128, 128)
        self.up = nn.Linear(128, 128)
        self.head = nn.Linear(128, 96, bias=False)
        self.head.weight = self.table.weight
        self.unread = nn.Linear(2, 2)
        self.log_gain = nn.Parameter(torch.randn(128) / 4)
        self.register_buffer("shift", torch.randn(128))
        self.register_buffer("ramp", torch.linspace(0, 1, 128), persistent=False)
        self.plain = torch.linspace(1, 2, 128)
        nn.init.normal_(self.norm.weight, 1, 0.3)

    def forward(self, tokens):
        x = self.norm(self.table(tokens)) + self.ramp
        return self.head((self.gate(x).sigmoid() * self.up(x) * self.log_gain.exp() + self.shift) * self.plain)


def relative_error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def compiled():
    torch.manual_seed(1)
    model = Tied().eval()
    return model, fusewright.compile(model, (TOKENS,), dynamic_shapes=ROWS)


@pytest.fixture
def program(compiled):
    return compiled[1].clone()


def test_every_version_gives_the_new_models_results(compiled, program):
    new = Tied().eval()
    taken_before = program.__call__
    assert program.load_state_dict(new.state_dict()) == ([], [])
    assert isinstance(program.__call__, types.BuiltinFunctionType)
    for tokens in (TOKENS, TOKENS[:1], TOKENS[:0], TOKENS.repeat(1, 2)[:, ::2]):
        assert_same(program(tokens), new(tokens))
        assert_same(taken_before(tokens=tokens), new(tokens))
    assert_same(taken_before(TOKENS), new(TOKENS))
    assert_same(program.run_into(torch.empty(3, 4, 96), TOKENS), new(TOKENS))
    assert_same(compiled[1](TOKENS), compiled[0](TOKENS))


def test_the_new_weights_are_a_snapshot_that_is_saved_pickled_and_cloned(program, tmp_path):
    new = Tied().eval()
    wanted = new(TOKENS)
    program.load_state_dict(new.state_dict())
    for each in new.state_dict().values():
        each.zero_()
    program.save(tmp_path / "m.fw")
    loaded = fusewright.load(tmp_path / "m.fw")
    for each in (program, program.clone(), loaded, pickle.loads(pickle.dumps(program))):
        assert_same(each(TOKENS), wanted)
    third = Tied().eval()
    loaded.load_state_dict({name: each for name, each in third.state_dict().items() if name != "table.weight"})
    assert_same(loaded(TOKENS), third(TOKENS))
    with pytest.raises(WeightError, match="does not: odd"):
        loaded.load_state_dict(third.state_dict() | {"odd": TOKENS})


def test_a_mapped_checkpoint_of_another_dtype_is_cast(program, tmp_path):
    new = Tied().eval()
    safetensors.torch.save_model(copy.deepcopy(new).bfloat16(), tmp_path / "m.safetensors")
    state = safetensors.torch.load_file(tmp_path / "m.safetensors")
    state["up.weight"] = state["up.weight"].double().T.contiguous().T
    new.load_state_dict(state, strict=False)
    program.load_state_dict(state)
    assert_same(program(TOKENS), new(TOKENS))
    # Those weights were packed in 16 bits, which these do not fit.
    third = Tied().eval()
    program.load_state_dict(third.state_dict())
    assert_same(program(TOKENS), third(TOKENS))


def test_without_strict_the_rest_is_loaded(compiled, program):
    model = copy.deepcopy(compiled[0])
    state = {"up.weight": torch.randn(128, 128) / 10, "odd": torch.ones(1)}
    wanted = model.load_state_dict(state, strict=False)
    found = program.load_state_dict(state, strict=False)
    assert found.unexpected_keys == wanted.unexpected_keys
    assert set(found.missing_keys) == {key for key in wanted.missing_keys if not key.startswith("unread")}
    assert_same(program(TOKENS), model(TOKENS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("up.bias"), "lacks up.bias"),
        (lambda state: state.pop("shift"), "lacks shift"),
        (lambda state: state.update(odd=torch.ones(1)), "does not: odd"),
        (lambda state: state.update({"up.bias": torch.ones(1)}), r"up.bias must have shape \[128\]"),
        (lambda state: state.update({"up.bias": [0.0] * 128}), "up.bias must be a tensor"),
        (lambda state: state.update({"up.bias": torch.ones(128, device="meta")}), "up.bias must be a strided"),
        (lambda state: state.update({"up.bias": torch.ones(128).to_sparse()}), "up.bias must be a strided"),
        (lambda state: state.update({"up.bias": torch.ones(128) * 1j}), "up.bias must be real"),
        (lambda state: state.update({"head.weight": torch.ones(96, 128)}), "one tied weight"),
    ],
)
def test_a_bad_dict_changes_nothing(compiled, program, change, message):
    state = Tied().state_dict()
    change(state)
    with pytest.raises(WeightError, match=message):
        program.load_state_dict(state)
    assert_same(program(TOKENS), compiled[0](TOKENS))


def test_the_old_weights_are_freed(program):
    program.load_state_dict(Tied().state_dict())
    held = [weakref.ref(each) for each in instance_of(program).executables.first._bound if each is not None]
    gc.disable()
    try:
        program.load_state_dict(Tied().state_dict())
        assert len(held) > 5 and not any(each() is not None for each in held)
    finally:
        gc.enable()


def test_calls_in_flight_see_one_set_of_weights(program):
    models = [Tied().eval(), Tied().eval()]
    tokens = TOKENS.repeat(20, 1)
    program.load_state_dict(models[0].state_dict())
    results, stop = [], threading.Event()

    def call(function):
        while not stop.is_set():
            results.append(function(tokens)[::7].clone())

    functions = [program, program.__call__, lambda tokens: program.run_into(torch.empty(60, 4, 96), tokens=tokens)]
    threads = [threading.Thread(target=call, args=(each,)) for each in functions]
    for each in threads:
        each.start()
    for number in range(30):
        program.load_state_dict(models[number % 2].state_dict())
    stop.set()
    for each in threads:
        each.join()
    wanted = [each(tokens)[::7] for each in models]
    assert results and all(min(relative_error(each, one) for one in wanted) < 1e-5 for each in results)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("total", torch.randn(4))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return self.total.add_(x) * self.weight + self.calls.add_(1)


def test_a_mutable_buffer_is_replaced_only_if_it_is_given():
    model, x, state = Counting(), torch.randn(4), Counting().state_dict()
    program = fusewright.compile(model, (x,))
    assert_same(program(x), model(x))
    model.load_state_dict(state)
    program.load_state_dict(state)
    for _ in range(2):
        assert_same(program(x), model(x))
    fresh = Counting()
    fresh.load_state_dict(state)
    assert_same(program.clone()(x), fresh(x))


def test_a_view_of_a_parameter_must_be_given_too():
    class Viewing(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.first_row = self.weight.detach()[0]

        def forward(self, x):
            return x * self.first_row

    program = fusewright.compile(Viewing(), (torch.randn(4),))
    with pytest.raises(WeightError, match="lacks first_row"):
        program.load_state_dict(Viewing().state_dict())


def test_an_exported_program_keeps_its_names():
    def make():
        return nn.Sequential(OrderedDict(model=nn.Linear(4, 4)))

    x, new = torch.randn(2, 4), make()
    program = fusewright.compile(torch.export.export(make(), (x,)))
    program.load_state_dict(new.state_dict())
    assert_same(program(x), new(x))


def test_a_function_has_no_names_for_its_weights():
    layer = nn.Linear(4, 4)
    program = fusewright.compile(lambda x: layer(x), (torch.randn(2, 4),))
    with pytest.raises(WeightError, match="only if a module"):
        program.load_state_dict(layer.state_dict())


def test_released_archives_take_new_weights():
    listener, sound = Listener().eval(), torch.randn(3, 2, 9)
    program = fusewright.load(FOLDER / "version1_listener.fw")
    program.load_state_dict(listener.state_dict())
    assert_same(program(sound), listener(sound))
    with pytest.raises(WeightError, match="lacks"):
        program.load_state_dict({})
    tagger, tokens = Tagger().eval(), torch.arange(9) * 3
    program = fusewright.load(FOLDER / "version2.fw")
    program.load_state_dict(tagger.state_dict())
    assert relative_error(program(tokens), tagger(tokens)) < 0.15


@pytest.mark.parametrize("quantize", ["int8", "int4", "bfloat16"])
def test_rounding_gives_what_a_compile_does(quantize):
    old, new = Tied().eval(), Tied().eval()
    new.norm.weight[::16] *= 20
    program, wanted = (fusewright.compile(each, (TOKENS,), quantize=quantize) for each in (old, new))
    before = program(TOKENS), program.report.weights
    program.load_state_dict(new.state_dict())
    assert relative_error(program(TOKENS), wanted(TOKENS)) < relative_error(wanted(TOKENS), new(TOKENS)) / 4
    assert [each.format for each in program.report.weights] == [each.format for each in before[1]]
    assert [each.error for each in program.report.weights] != [each.error for each in before[1]]
    program.load_state_dict(old.state_dict())
    assert relative_error(program(TOKENS), before[0]) < relative_error(before[0], old(TOKENS)) / 4


def test_part_of_a_family_keeps_its_factors():
    model = Tied().eval()
    program = fusewright.compile(model, (TOKENS,), quantize="int8")
    state = {"up.weight": torch.randn(128, 128) * torch.logspace(-2, -1, 128)}
    for each in (model, program):
        each.load_state_dict(state, strict=False)
    assert relative_error(program(TOKENS), model(TOKENS)) < 0.03


@pytest.mark.parametrize("calibrates", [False, True])
def test_factors_that_suit_the_units_of_real_inputs_outlive_the_weights(calibrates):
    units = torch.logspace(-3, 3, 128)
    old, new = nn.Linear(128, 64, bias=False), nn.Linear(128, 64, bias=False)
    old.weight /= units
    new.weight /= units
    x = torch.randn(64, 128) * units
    program = fusewright.compile(old, (x,), quantize="int8", calibration=[x] if calibrates else None)
    program = pickle.loads(pickle.dumps(program))
    program.load_state_dict(new.state_dict())
    assert program.report.weights[0].format == "int8"
    assert relative_error(program(x), new(x)) < 0.04


def test_calibration_rounds_new_weights_more_closely():
    x = torch.randn(512, 8) @ torch.randn(8, 128) + torch.randn(512, 128) / 8
    program, new = fusewright.compile(nn.Linear(128, 64), (x,), quantize=lambda _: "int4"), nn.Linear(128, 64)
    program.load_state_dict(new.state_dict())
    plain = relative_error(program(x), new(x))
    program.load_state_dict(new.state_dict(), calibration=[x])
    assert relative_error(program(x), new(x)) < plain / 2


def test_weights_that_the_format_would_ruin_are_refused():
    x, layer = torch.randn(64, 128), nn.Linear(128, 128, bias=False)
    program = fusewright.compile(layer, (x,), quantize="int8")
    before = program(x)
    sinusoids = torch.outer(torch.arange(128.0), torch.arange(128.0) / 50).cos()
    centred = layer.weight - layer.weight.mean(1, keepdim=True)
    for weight, calibration, message in [
        (layer.weight * torch.inf, None, "is not finite"),
        (sinusoids, None, "compiled with int8: it is a fixed table"),
        (centred, [x + 1000], "compiled with int8: int8 would change its results"),
    ]:
        with pytest.raises(WeightError, match=message):
            program.load_state_dict({"weight": weight}, calibration=calibration)
        assert torch.equal(program(x), before)
    program.load_state_dict({"weight": torch.zeros(128, 128)})
    assert not program(x).any()


def test_a_convolution_and_a_recurrent_layer_are_rounded():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv1d(64, 64, 3)
            self.recurrent = nn.LSTM(64, 64, batch_first=True)

        def forward(self, x):
            return self.recurrent(self.convolution(x).mT)[0]

    x, new = torch.randn(2, 64, 9), Mixed().eval()
    program = fusewright.compile(Mixed().eval(), (x,), quantize="int8")
    program.load_state_dict(new.state_dict())
    assert relative_error(program(x), new(x)) < 0.04


def test_nothing_is_traced_or_compiled(tmp_path):
    x, new = torch.randn(2, 128), nn.Linear(128, 128)
    fusewright.compile(nn.Linear(128, 128), (x,), quantize="int8").save(tmp_path / "m.fw")
    torch.save((new.state_dict(), x, new(x)), tmp_path / "new.pt")
    script = f"""
        import sys, torch, fusewright
        program = fusewright.load({str(tmp_path / "m.fw")!r}, trust=True)
        state, x, wanted = torch.load({str(tmp_path / "new.pt")!r})
        code_bytes = fusewright.stats()["code_bytes"]
        program.load_state_dict(state)
        assert (program(x) - wanted).norm() < 0.03 * wanted.norm()
        assert fusewright.stats()["code_bytes"] == code_bytes and "torch._dynamo" not in sys.modules
        """
    run_python(textwrap.dedent(script))


class OtherwiseAtOneRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(128, 128)
        self.for_many = nn.Linear(128, 128)
        self.for_one = nn.Linear(128, 128)

    def forward(self, x):
        return (self.for_many if x.shape[0] > 1 else self.for_one)(self.shared(x))


@pytest.mark.parametrize(("quantize", "most"), [(None, 1e-5), ("int8", 0.04)])
def test_a_weight_that_only_another_size_reads_is_replaced(quantize, most):
    x, new = torch.randn(8, 128), OtherwiseAtOneRow()
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = fusewright.compile(OtherwiseAtOneRow(), (x,), dynamic_shapes=sizes, quantize=quantize)
    program = pickle.loads(pickle.dumps(program))
    program.load_state_dict(new.state_dict(), calibration=[x, x[:1]] if quantize else None)
    for rows in (x, x[:1]):
        assert relative_error(program(rows), new(rows)) < most
    with pytest.raises(WeightError, match=r"lacks for_one\.bias"):
        program.load_state_dict({name: each for name, each in new.state_dict().items() if name != "for_one.bias"})


def test_weights_that_are_read_in_a_region_are_observed():
    class Regions(Tied):
        def forward(self, tokens):
            with torch.autocast("cpu", enabled=False), torch.enable_grad():
                return super().forward(tokens)

    new = Regions().eval()
    program = fusewright.compile(Regions().eval(), (TOKENS,), quantize="int8")
    program.load_state_dict(new.state_dict())
    assert relative_error(program(TOKENS), new(TOKENS)) < 0.04


def test_keys_that_a_hook_renames():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    old, new = (nn.Sequential(checkpoint_wrapper(nn.Linear(8, 8))).eval() for _ in range(2))
    program = fusewright.compile(old, (x := torch.randn(2, 8),))
    assert program.load_state_dict(new.state_dict()) == ([], [])
    torch.testing.assert_close(program(x), new(x))


def transposed_by_hooks():
    def flip(module, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].t()

    model = nn.Linear(8, 8)
    model.register_state_dict_post_hook(flip)
    model.register_load_state_dict_pre_hook(flip)
    return model


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.doubled = self.weight.detach() * 2
        self.register_load_state_dict_post_hook(lambda self, _: setattr(self, "doubled", self.weight.detach() * 2))

    def forward(self, x):
        return x @ self.doubled


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return 2.0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (transposed_by_hooks, "hook of the model's stands between weight"),
        (Caching, "hook of the model's stands between doubled"),
        (lambda: WithExtraState(8, 8), "keys that the model does not: _extra_state"),
    ],
)
def test_what_only_the_models_python_could_load_is_refused(make, message):
    program = fusewright.compile(make(), (torch.ones(2, 8),))
    with pytest.raises(fusewright.FusewrightError, match=message):
        program.load_state_dict(make().state_dict())


def test_a_released_archive_refuses_a_dict_that_has_none_of_its_weights(monkeypatch):
    layer = nn.Linear(8, 8)
    program = fusewright.compile(lambda x: layer(x), (torch.ones(2, 8),))
    # As after a migration.
    monkeypatch.setattr(program._instance.model.weights, "facts", WeightFacts())
    with pytest.raises(fusewright.FusewrightError, match="none of the program's weights"):
        program.load_state_dict(layer.state_dict())
