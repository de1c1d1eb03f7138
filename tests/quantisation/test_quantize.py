"""`quantize=` as a user meets it."""

import gc
import pickle
import weakref

import pytest
import torch
from quantised_checks import ERRORS, Decoder, Holding, formats_of, frozen, relative_error
from random_programs.guards import guarded
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.capture.quantise import trials
from fusewright.program import weights as snapshots
from fusewright.serving.program import instance_of

pytestmark = pytest.mark.usefixtures("without_gradients")


def in_parts(x, weight):
    first, second, third = weight.split([64, 40, 56])
    return torch.cat([x @ first.T, (x + 1) @ second.T, x @ third.T], -1)


# Each with its example, and whether an integer micro-kernel multiplies it.
LAYERS = {
    "linear": lambda: (nn.Linear(100, 75), torch.randn(2, 5, 100), True),
    "vector": lambda: (nn.Linear(257, 64, bias=False), torch.randn(257), True),
    "strided input": lambda: (Holding(lambda x, w: x.mT[:, ::2] @ w.T, 64, 90), torch.randn(3, 90, 14), True),
    "input-major": lambda: (Holding(torch.matmul, 130, 70), torch.randn(9, 130), True),
    "weight first": lambda: (Holding(lambda x, w: w @ x, 70, 130), torch.randn(130, 9), True),
    "broadcast": lambda: (Holding(lambda x, w: x.bmm(w.expand(3, -1, -1)), 128, 64), torch.randn(3, 7, 128), True),
    "parts": lambda: (Holding(in_parts, 160, 64), torch.randn(9, 64), True),
    "one expert": lambda: (Holding(lambda x, w: x @ w[2].T, 3, 64, 128), torch.randn(9, 128), True),
    "all experts": lambda: (Holding(lambda x, w: x @ w.mT, 3, 64, 128), torch.randn(3, 9, 128), False),
    "input-major experts": lambda: (Holding(torch.matmul, 3, 64, 128), torch.randn(3, 9, 64), False),
    "also added": lambda: (Holding(lambda x, w: x @ w.T + w, 64, 64), torch.randn(64, 64), True),
    "double": lambda: (nn.Linear(128, 64).double(), torch.randn(9, 128).double(), False),
    "half": lambda: (nn.Linear(128, 64).half(), torch.randn(20, 128).half(), True),
    "embedding": lambda: (nn.Embedding(70, 100), torch.randint(70, (3, 11)), False),
    "conv": lambda: (nn.Conv2d(70, 60, 3, 2, 1), torch.randn(2, 70, 9, 8), True),
    "conv of lines": lambda: (nn.Conv2d(128, 32, 3, padding=1), torch.randn(2, 128, 5, 7), True),
    "conv 1x1": lambda: (nn.Conv2d(64, 64, 1, 2), torch.randn(1, 64, 6, 7), True),
    "conv 1d": lambda: (nn.Conv1d(64, 32, 5, dilation=2), torch.randn(2, 64, 20), True),
    "conv 3d": lambda: (nn.Conv3d(64, 32, (2, 1, 2), padding=1), torch.randn(1, 64, 3, 4, 3), True),
    "sliced image": lambda: (
        Holding(lambda x, w: torch.conv2d(x[:, 3:67], w), 32, 64, 2, 2),
        torch.randn(2, 70, 5, 5).to(memory_format=torch.channels_last),
        True,
    ),
    "few channels": lambda: (nn.Conv2d(3, 32, 7), torch.randn(1, 3, 12, 12), False),
    "grouped": lambda: (nn.Conv2d(64, 64, 3, groups=4), torch.randn(1, 64, 6, 6), False),
    "transposed": lambda: (nn.ConvTranspose2d(64, 16, 2, 2), torch.randn(1, 64, 4, 4), False),
}


@pytest.mark.parametrize(("layer", "name"), [(each, ("int8", "int4")[at % 2]) for at, each in enumerate(LAYERS)])
def test_each_kind_of_layer_is_close_and_keeps_eagers_layout(layer, name):
    model, x, is_integer = LAYERS[layer]()
    with guarded():
        program = fusewright.compile(model, (x,), quantize=lambda _: name)
        got, wanted = program(x), model(x)
    assert (got.dtype, got.stride()) == (wanted.dtype, wanted.stride()) and not program.report.fallbacks
    assert formats_of(program) == {"weight": name}
    assert ERRORS[name][0] / 2 < relative_error(got, wanted) < ERRORS[name][1]
    assert any(f", {name}(" in each.source for each in program.report.kernels) == is_integer


@pytest.mark.parametrize("name", ERRORS)
def test_a_program_serves_all_its_sizes_and_the_backend_agrees(name):
    model, tokens = Decoder(), torch.randint(300, (2, 40))
    program = fusewright.compile(model, (tokens,), dynamic_shapes=({0: Dim("batch"), 1: Dim("length")},), quantize=name)
    whole = program(tokens)
    assert ERRORS[name][0] < relative_error(whole, model(tokens)) < 2.5 * ERRORS[name][1]
    assert relative_error(frozen(model, name)(tokens), whole) < ERRORS["int8"][0]
    for length in (1, 3, 4, 7):
        assert relative_error(program(tokens[:1, :length]), whole[:1, :length]) < ERRORS["int8"][0]
    assert program(tokens[:0]).shape == (0, 40, 300)
    with pytest.raises(IndexError):
        program(tokens + 299)


def test_activations_are_rounded_once_and_by_their_producers():
    report = fusewright.compile(Decoder(), (torch.randint(300, (2, 40)),), quantize="int8").report
    rounding = [set(each.ops) for each in report.kernels if each.launches and " round= " in each.source]
    assert len(rounding) == 3
    for producer in ("aten.native_layer_norm.default", "aten.silu.default", "aten.addmm.default"):
        assert any(producer in ops for ops in rounding)


def test_a_convolution_rounds_for_the_next_one():
    model = nn.Sequential(nn.Conv2d(64, 128, 1), nn.ReLU(), nn.Conv2d(128, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 1))
    x = torch.randn(2, 64, 9, 8)
    with guarded():
        program = fusewright.compile(model, (x,), quantize="int8")
        assert relative_error(program(x), model(x)) < 2 * ERRORS["int8"][1]
    assert sum(", int8(" in each.source and " round= " in each.source for each in program.report.kernels) == 2


def test_a_function_chooses_by_name_and_a_tied_weight_takes_the_widest():
    model, tokens, asked = Decoder(), torch.randint(300, (2, 9)), []
    choices = {"embed.weight": "int4", "head.weight": "int8", "gate.weight": "int4", "up.weight": "bfloat16"}
    program = fusewright.compile(model, (tokens,), quantize=lambda name: asked.append(name) or choices.get(name))
    assert sorted(asked) == sorted([*choices, "down.weight"])
    wanted = {"embed.weight": "int8", "gate.weight": "int4", "up.weight": "bfloat16", "down.weight": "float32"}
    assert formats_of(program) == wanted
    by_name = {each.name: each for each in program.report.weights}
    assert (by_name["down.weight"].error, by_name["down.weight"].bytes) == (0, model.down.weight.nbytes)
    hidden = model.norm(model.embed(tokens))
    narrow = hidden.bfloat16().float() @ model.up.weight.bfloat16().float().T
    assert by_name["up.weight"].error == pytest.approx(relative_error(narrow, hidden @ model.up.weight.T), rel=0.2)
    assert "gate.weight: int4" in str(program.report)
    asked.clear()
    frozen(model, lambda name: asked.append(name))(tokens)
    assert sorted(asked) == ["down.weight", "embed.weight", "gate.weight", "up.weight"]


def test_int4_keeps_the_smallest_weights_and_a_tied_embedding_wider():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 32), nn.Linear(32, 2))
    program = fusewright.compile(model, (torch.randn(2, 512),), quantize="int4")
    assert formats_of(program) == {"0.weight": "int4", "1.weight": "int8", "2.weight": "float32"}
    formats = formats_of(fusewright.compile(Decoder(), (torch.randint(300, (9,)),), quantize="int4"))
    assert formats.pop("embed.weight") == "int8" and {*formats.values()} == {"int4"}


def with_loud_channels():
    """The same function as an ordinary layer's, but a few channels are a hundred times larger."""
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 128))
    model[0].weight[::50] *= 100
    model[1].weight[:, ::50] /= 100
    return model


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_loud_channels_cost_nothing_whatever_the_example(name):
    model, x = with_loud_channels(), torch.randn(30, 256)
    state = torch.get_rng_state()
    programs = [fusewright.compile(model, (example,), quantize=name) for example in (x, torch.zeros_like(x))]
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(programs[0](x), programs[1](x))
    assert relative_error(programs[0](x), model(x)) < ERRORS[name][1]
    assert relative_error(frozen(model, name)(x), model(x)) < ERRORS[name][1]


def test_calibration_takes_any_form_of_call_and_helps():
    model, mixing = nn.Linear(128, 96), torch.randn(16, 128)

    def typical(rows):
        return torch.randn(rows, 16) @ mixing + torch.randn(rows, 128) * 0.1

    x, shapes = typical(50), ({0: Dim("rows")},)
    calls = iter([typical(200), (typical(1),), {"input": typical(99)}, ((), {"input": typical(300)})])
    plain, calibrated = (
        fusewright.compile(model, (x,), dynamic_shapes=shapes, quantize="int4", calibration=each)
        for each in (None, calls)
    )
    assert relative_error(calibrated(x), model(x)) < 0.5 * relative_error(plain(x), model(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(64, 64), nn.Buffer(torch.zeros(64, 64))

    def forward(self, x):
        self.total += self.layer(x.add_(1))
        return x @ self.total


def test_state_is_not_rounded_and_neither_it_nor_the_calls_are_changed_by_calibration():
    model, x = Counting(), torch.randn(64, 64)
    before = x.clone()
    program = fusewright.compile(model, (x,), quantize="int8", calibration=[x, x])
    assert formats_of(program) == {"layer.weight": "int8"} and torch.equal(x, before) and not model.total.any()
    for _ in range(2):
        assert relative_error(program(x.clone()), model(x.clone())) < ERRORS["int8"][1]


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)

    def forward(self, x):
        self.last = len(x)  # has `compile` run the graph beside the model
        return self.layer(self.norm(x)), self.norm.running_mean + 0


@pytest.mark.parametrize("name", [None, "int8"])
def test_trial_runs_leave_batch_norms_statistics_alone(name):
    model, x = Normalising(), torch.randn(8, 64) + 3
    torch.testing.assert_close(fusewright.compile(model, (x,), quantize=name)(x)[1], model(x)[1])


def test_the_backend_leaves_a_buffer_that_another_graph_writes():
    model, x = Counting(), torch.randn(64, 64)

    def cached(x):
        model.total.copy_(x)
        torch._dynamo.graph_break()
        return x @ model.total

    torch.testing.assert_close(frozen(cached, "int4")(x), x @ x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("calibrates", [False, True])
def test_the_default_dtype_does_not_matter(calibrates):
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    wanted = fusewright.compile(model, (x,), quantize="int4", calibration=[x] if calibrates else None)(x)
    torch.set_default_dtype(torch.float64)
    try:
        got = fusewright.compile(model, (x,), quantize="int4", calibration=[x] if calibrates else None)(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(got, wanted)


def test_a_program_copies_no_weight_that_it_rounds_and_keeps_none_of_the_models(monkeypatch):
    model, tokens, copied = Decoder(), torch.randint(300, (2, 9)), []
    empty_strided = torch.empty_strided
    with monkeypatch.context() as patch:
        patch.setattr(
            snapshots.torch, "empty_strided", lambda *a, **k: copied.append(empty_strided(*a, **k)) or copied[-1]
        )
        program = fusewright.compile(model, (tokens,), quantize="int8")
    assert not [
        each for each in copied if type(each) is torch.Tensor and each.is_cpu and each.shape == model.gate.weight.shape
    ]
    wanted = program(tokens)
    for each in model.parameters():
        each.fill_(torch.nan)
    assert torch.equal(program(tokens), wanted)
    held = instance_of(program).model.weights
    assert sum(held[name].nbytes for name in held.slots) < 0.29 * sum(each.nbytes for each in model.parameters())


def test_the_backend_rounds_each_instance_sees_counted_changes_and_lets_go():
    first, second, x = nn.Linear(128, 64), nn.Linear(128, 64), torch.randn(5, 128)
    fast = frozen(lambda model, x: model(x), "int8")
    for model in (first, second, first):
        assert relative_error(fast(model, x), model(x)) < ERRORS["int8"][1]
    first.load_state_dict(second.state_dict())
    assert torch.equal(fast(first, x), fast(second, x))
    memory = weakref.ref(second.weight.untyped_storage())
    del second
    gc.collect()
    assert memory() is None


def test_the_backend_rounds_again_after_a_fused_optimizers_step():
    model, x = nn.Linear(128, 64), torch.randn(5, 128)
    fast, other = frozen(model, "int8"), frozen(lambda x: 2 * model(x), "int8")
    fast(x), other(x)
    model.weight.grad = torch.randn_like(model.weight)
    torch.optim.SGD([model.weight], lr=1, fused=True).step()
    assert relative_error(fast(x), model(x)) < ERRORS["int8"][1]
    assert relative_error(other(x), 2 * model(x)) < ERRORS["int8"][1]


def test_the_backend_warns_that_a_graph_with_gradients_is_not_rounded():
    model, x = nn.Linear(128, 64), torch.randn(5, 128)
    with torch.enable_grad(), pytest.warns(UserWarning, match="records gradients"):
        torch.testing.assert_close(frozen(model, "int8")(x), model(x))


@pytest.mark.parametrize(("name", "share"), [("int8", 0.3), ("int4", 0.21), ("bfloat16", 0.53)])
def test_an_archive_holds_the_rounded_weights_alone_for_any_cpu(name, share, tmp_path, monkeypatch):
    model, tokens, path = Decoder(512, 1000), torch.randint(1000, (2, 9)), tmp_path / "model.fw"
    program = fusewright.compile(model, (tokens,), quantize=name)
    program.save(path)
    assert path.stat().st_size < share * sum(each.nbytes for each in model.parameters())
    assert torch.equal(pickle.loads(pickle.dumps(program))(tokens), program(tokens))
    monkeypatch.setenv(
        "FUSEWRIGHT_TARGET", "neon" if fusewright.llvm.target.named_targets()["neon"].runs_here else "sse2"
    )
    loaded = fusewright.load(path)
    assert relative_error(loaded(tokens), program(tokens)) < ERRORS["int8"][0]
    assert loaded.report.weights == program.report.weights


X = torch.ones(3, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "unknown format 'int3'.*'int8', 'int4', 'bfloat16'"),
        ({"quantize": torch.int8}, "unknown format torch.int8"),
        ({"quantize": True}, "unknown format True"),
        ({"quantize": lambda _: "fp4"}, "unknown format 'fp4' for weight"),
        ({"calibration": [X]}, "calibration serves only quantize"),
        ({"quantize": "int8", "calibration": X}, "iterable of example calls"),
        ({"quantize": "int8", "calibration": []}, "calibration holds no call"),
        ({"quantize": "int8", "calibration": [X, X[:2]]}, "calibration call 1 does not fit.*size 0 of input"),
        ({"quantize": "int8", "calibration": [(X, X)]}, "calibration call 0 does not fit.*takes 1 argument"),
        ({"quantize": "int8", "calibration": [X / 0]}, "calibration call 0.*weight multiplies are not finite"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(fusewright.FusewrightError, match=message):
        fusewright.compile(nn.Linear(64, 64), (X,), **options)


@pytest.mark.parametrize(("name", "value"), [("int8", torch.nan), ("int4", -torch.inf), ("bfloat16", torch.inf)])
def test_a_weight_that_is_not_finite_is_named(name, value):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight[5, 7] = value
    for attempt in (lambda: fusewright.compile(model, (X,), quantize=name), lambda: frozen(model, name)(X)):
        with pytest.raises(fusewright.FusewrightError, match=r"cannot quantize 1\.weight.*not finite"):
            attempt()


def test_the_backend_needs_freeze_and_a_gpu_is_refused(monkeypatch):
    with pytest.raises(Exception, match="needs 'freeze': True"):
        torch.compile(nn.Linear(64, 64), backend="fusewright", options={"quantize": "int8"})(X)
    monkeypatch.setenv("FUSEWRIGHT_TARGET", "cuda:sm_90")
    with pytest.raises(fusewright.FusewrightError, match="quantize is not supported on a GPU"):
        fusewright.compile(nn.Linear(64, 64), (X,), quantize="int8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trial_multiplies_half_types_in_float32_where_the_cpu_cannot(monkeypatch, dtype):
    monkeypatch.setattr(trials, "multiplies_bfloat16", lambda target: False)
    monkeypatch.setattr(trials, "_ELEMENTS_WIDENED_AT_ONCE", 640)
    bias, x, weight = (torch.randn(sizes).to(dtype) for sizes in ((33,), (5, 64), (33, 64)))
    assert trials.is_slow_product(torch.ops.aten.addmm.default, (bias, x, weight.T), {})
    assert not trials.is_slow_product(torch.ops.aten.addmm.default, (bias, x, weight.T), {"alpha": 2})
    wanted = torch.addmm(bias.float(), x.float(), weight.T.float()).to(dtype)
    torch.testing.assert_close(trials.widened_product(bias, x, weight.T), wanted)


def test_codes_that_are_moved_a_part_at_a_time_arrive_whole(monkeypatch):
    model, x = nn.Linear(512, 200), torch.randn(3, 512)
    expected = fusewright.compile(model, (x,), quantize="int8")(x)
    monkeypatch.setattr("fusewright.capture.quantise.driver._MOVED_AT_ONCE", 20_000)
    assert torch.equal(fusewright.compile(model, (x,), quantize="int8")(x), expected)
