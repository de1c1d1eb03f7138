"""Products under `set_float32_matmul_precision("high")`. The yardstick is a simulation of TF32."""

import copy
import pickle
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
import transformers
from thread_counts import at_thread_counts

import fusewright
from benchmarks.tf32 import SimulatedTf32, as_tf32, relative_error
from fusewright.generation import Generator
from fusewright.llvm.target import named_targets

TARGETS = [name for name in ("avx2", "avx-vnni", "avx512-vnni") if named_targets()[name].runs_here]
pytestmark = pytest.mark.skipif(not TARGETS, reason="this CPU has no int16 products")


@pytest.fixture(autouse=True)
def high(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", TARGETS[-1])
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.backends.mkldnn.conv.fp32_precision = "none"


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", request.param)


@pytest.fixture
def always_rounds(monkeypatch):
    """Has the cost model prefer int16 wherever it is admitted, so that small shapes test it."""
    monkeypatch.setattr(
        "fusewright.cpu.gemm.costs._Counter.count_int16", lambda counter: setattr(counter.events, "multiply_adds", 1)
    )


def rounds(report):
    return any("in int16" in kernel.source for kernel in report.kernels)


def errors(got, fn, *args):
    """Of `got` and of TF32, and the exact result."""
    exact = fn(*(each.detach().double() for each in args))
    return got - exact, fn(*(as_tf32(each).double() for each in args)) - exact, exact


def assert_rounded_within_tf32(got, fn, *args):
    ours, tf32, _ = errors(got, fn, *args)
    assert 0.02 * tf32.norm() < ours.norm() <= tf32.norm()


@pytest.fixture(params=["live", "frozen"])
def product_for(request):
    """Makes `F.linear` for some sizes, with a weight that is rounded in each call, or once."""

    def live(rows, depth, columns):
        program = fusewright.compile(F.linear, (torch.ones(rows, depth), torch.ones(columns, depth)))
        assert rounds(program.report)
        return program

    def frozen(rows, depth, columns):
        program = fusewright.compile(torch.nn.Linear(depth, columns, bias=False), torch.ones(rows, depth))
        assert rounds(program.report) and any("rounded once" in kernel.source for kernel in program.report.kernels)

        def product(a, b):
            program.load_state_dict({"weight": b})
            return program(a)

        return product

    return live if request.param == "live" else frozen


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_layouts(target, always_rounds, seed):
    choose = random.Random(seed)
    batch, rows, depth, columns = choose.choice([1, 3]), *(choose.randint(41, top) for top in (230, 600, 150))
    a = torch.randn(batch, depth, rows).mT if seed % 2 else torch.randn(batch, rows, depth + 3)[..., 3:]
    b = torch.randn(batch, columns, depth).mT if seed % 3 else torch.randn(batch, depth, columns)
    run = torch.compile(torch.bmm, backend="fusewright", dynamic=seed > 3)
    alone, *shared = at_thread_counts(lambda: run(a, b), (1, 2, 7))
    assert_rounded_within_tf32(alone, torch.bmm, a, b)
    assert all(torch.equal(alone, each) for each in shared)


def _outliers(a, b):
    a[:, [5, 300]] *= 3000
    return a, b


def _outliers_with_small_weights(a, b):
    b[:, [5, 300]] /= 3000
    return _outliers(a, b)


def _outliers_that_some_columns_ignore(a, b):
    b[::7, [5, 300]] = 0
    return _outliers(a, b)


def _outliers_in_one_row(a, b):
    a[17, [5, 300]] *= 3000
    b[:, [5, 300]] = 0
    return a, b


def _units(a, b, decades=3):
    units = 10 ** torch.empty(a.shape[1]).uniform_(-decades, decades)
    return a * units, b / units


def _selection(a, b):
    return a * (3 * torch.randn_like(a)).exp(), torch.eye(b.shape[1])[torch.randperm(b.shape[1])[: len(b)]]


def _zeros(a, b):
    a[10:31] = 0
    b[::5] = 0
    return a.relu(), b


HARD_CASES = {
    "outliers": _outliers,
    "outliers with small weights": _outliers_with_small_weights,
    "outliers that some columns ignore": _outliers_that_some_columns_ignore,
    "outliers in one row": _outliers_in_one_row,
    "columns in different units": _units,
    "columns in slightly different units": lambda a, b: _units(a, b, 0.7),
    "selection": _selection,
    "heavy tails": lambda a, b: (a**5, b**3),
    "rows of any size": lambda a, b: (a * 10 ** torch.linspace(-30, 30, len(a))[:, None], b),
    "tiny gradients": lambda a, b: (a * 1e-25, b * 1e-9),
    "small but usable": lambda a, b: (a * 1e-14, b * 1e-14),
    "mild outliers": lambda a, b: (a.index_copy(1, torch.tensor([5, 300]), a[:, :2] * 30), b),
    "zeros": _zeros,
}


def test_every_row_and_column_is_as_precise_as_in_tf32(target, product_for):
    product = product_for(120, 512, 256)
    for name, make in HARD_CASES.items():
        a, b = make(torch.randn(120, 512), torch.randn(256, 512))
        ours, tf32, exact = errors(product(a, b), F.linear, a, b)
        # Rows are brought to one size, so that a column's error is not only that of its largest row.
        size = exact.norm(dim=1, keepdim=True).clamp(min=1e-300)
        ours, tf32 = ours / size, tf32 / size
        assert ours.norm() <= tf32.norm(), name
        for dim in (0, 1):
            assert (ours.norm(dim=dim) <= 2 * tf32.norm(dim=dim)).all(), name


def test_the_largest_sums_do_not_overflow(target, product_for):
    a = torch.randn(120, 512)
    a[60:] = 0.7
    b = torch.cat([a, -a, a[:16]])
    ours, _, exact = errors(product_for(120, 512, 256)(a, b), F.linear, a, b)
    assert ours.abs().max() <= 2**-10 * exact.abs().max()


def test_a_filter_bank_keeps_the_digits_of_its_quiet_bands(target, product_for):
    bins = torch.arange(512.0)
    edges = 511 * torch.linspace(0.1, 1, 130) ** 1.5
    low, middle, top = (edges[at : at + 128, None] for at in range(3))
    filters = torch.minimum((bins - low) / (middle - low), (top - bins) / (top - middle)).relu()
    # Some frames are flat noise, and the others fall by up to 90 dB.
    tilt = torch.rand(120, 1) * (torch.rand(120, 1) < 0.7)
    power = torch.randn(120, 512).square() * 10 ** (-9 * tilt * bins / 512)
    ours, _, exact = errors(product_for(120, 512, 128)(power, filters), F.linear, power, filters)
    assert (ours.abs() <= 2**-10 * exact).all()


def test_special_values_are_eagers(target, product_for):
    a, b = torch.randn(120, 512), torch.randn(256, 512)
    a[3, 7], a[50, 400], a[70, 1], a[80] = torch.inf, torch.nan, 3e36, 0
    b[9, 9], b[200, 300], b[100], b[130] = -torch.inf, torch.nan, 0, 1e-30
    got, wanted = product_for(120, 512, 256)(a, b), F.linear(a.double(), b.double()).float()
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=0.05, equal_nan=True)
    torch.testing.assert_close(got[:3, 130], wanted[:3, 130], rtol=1e-3, atol=0)


@pytest.mark.parametrize(("kernel", "stride", "channels"), [(1, 1, 64), (3, 2, 32), (3, 1, 21), (5, 1, 16)])
def test_a_convolution_and_its_gradients(target, always_rounds, kernel, stride, channels):
    def layer(x, weight):
        return F.conv2d(x, weight, stride=stride, padding=kernel // 2)

    def gradient(at, x, weight, seed):
        return torch.func.vjp(layer, x, weight)[1](seed)[at]

    x = torch.randn(2, channels, 13, 18, requires_grad=True)
    weight = torch.randn(48, channels, kernel, kernel, requires_grad=True)
    result = torch.compile(layer, backend="fusewright")(x, weight)
    assert_rounded_within_tf32(result, layer, x, weight)
    seed = torch.randn_like(result)
    for at, got in enumerate(torch.autograd.grad(result, (x, weight), seed)):
        ours, tf32, _ = errors(got, lambda *args, at=at: gradient(at, *args), x, weight, seed)
        assert ours.norm() <= tf32.norm()


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_frozen_convolutions_of_any_shape(target, always_rounds, seed):
    choose = random.Random(seed)
    groups, kernel = choose.choice([1, 2]), (2, 1, 5, 3)[seed]
    channels, filters = (groups * choose.randint(17, top) for top in (330, 90))
    layer = torch.nn.Conv2d(channels, filters, kernel, 2, kernel // 2, groups=groups, bias=False)
    x = torch.randn(2, channels, 9, 12)
    program = fusewright.compile(layer, x)
    assert_rounded_within_tf32(program(x), lambda *both: layer._conv_forward(*both, None), x, layer.weight)
    assert torch.equal(pickle.loads(pickle.dumps(program))(x), program(x))


@torch.no_grad()
def test_freeze_rounds_a_weight_again_when_it_changes():
    model, x = Gated(), torch.randn(64, 256)
    frozen = torch.compile(model, backend="fusewright", options={"freeze": True})
    for _ in range(2):
        model.assert_rounded(frozen(x), x)
        model.gate.weight.normal_()


@torch.no_grad()
def test_tuning_times_weights_that_are_rounded_once():
    model, x = Gated(), torch.randn(128, 256)
    ours, tf32, _ = errors(fusewright.compile(model.up, x, tune=True)(x), F.linear, x, model.up.weight)
    assert ours.norm() <= tf32.norm()


def test_backward_keeps_the_precision_of_its_forward():
    x, weight = (torch.randn(sizes, requires_grad=True) for sizes in ((256, 256), (256, 256)))
    result = torch.compile(F.linear, backend="fusewright")(x, weight)
    torch.set_float32_matmul_precision("highest")
    of_x, of_weight = torch.autograd.grad(result, (x, weight), seed := torch.randn_like(result))
    assert_rounded_within_tf32(of_x, torch.mm, seed, weight)
    assert_rounded_within_tf32(of_weight, torch.mm, seed.T, x)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(256, 320, bias=False) for _ in range(2))

    def forward(self, x):
        return self.gate(x) + self.up(x)

    def assert_rounded(self, got, x):
        assert_rounded_within_tf32(got, lambda x, *both: F.linear(x, sum(both)), x, self.gate.weight, self.up.weight)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_frozen_projections_at_any_size_and_thread_count(target, stored):
    model = Gated().to(stored).float()
    program = fusewright.compile(model, torch.randn(128, 256), dynamic_shapes=({0: torch.export.Dim("rows")},))
    for rows in (0, 1, 8, 9, 32, 131, 1000):
        x = torch.randn(rows, 256)
        alone, *shared = at_thread_counts(lambda x=x: program(x), (1, 2, 7))
        assert all(torch.equal(alone, each) for each in shared)
        if rows < 9:
            torch.testing.assert_close(alone, model(x))
        else:
            model.assert_rounded(alone, x)


@torch.no_grad()
def test_a_program_keeps_the_precision_that_it_was_compiled_at(tmp_path):
    model, x = Gated(), torch.randn(128, 256)
    rounded = fusewright.compile(model, x)
    torch.set_float32_matmul_precision("highest")
    exact = fusewright.compile(model, x)
    model.assert_rounded(rounded(x), x)
    torch.testing.assert_close(exact(x), model(x))
    for setting, program in (("highest", rounded), ("high", exact)):
        torch.set_float32_matmul_precision(setting)
        program.save(tmp_path / "model.fw")
        loaded = fusewright.load(tmp_path / "model.fw", recompile=True)
        for each in (loaded, pickle.loads(pickle.dumps(program)), copy.deepcopy(program), fusewright.compile(program)):
            assert torch.equal(each(x), program(x))


def test_each_setting_gets_its_own_code():
    def is_exact():
        return torch.allclose(run(a, b), F.linear(a.double(), b.double()).float(), rtol=1e-5, atol=1e-4)

    a, b = torch.randn(128, 256), torch.randn(256, 256)
    run = torch.compile(lambda a, b: F.linear(a, b), backend="fusewright")
    for _ in range(2):  # the second time from the disk cache
        torch.compiler.reset()
        for setting in ("high", "highest", "medium"):
            torch.set_float32_matmul_precision(setting)
            assert is_exact() == (setting == "highest")
        torch.backends.mkldnn.matmul.fp32_precision = "ieee"
        assert is_exact()


def test_what_is_not_rounded(monkeypatch):
    a, b, image, filters = (
        torch.randn(128, 256),
        torch.randn(256, 256),
        torch.randn(1, 256, 16, 16),
        torch.randn(256, 256, 1, 1),
    )
    assert rounds(fusewright.explain(F.linear, a, b)) and rounds(fusewright.explain(F.conv2d, image, filters))
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        assert not rounds(fusewright.explain(F.linear, a.to(dtype), b.to(dtype)))
    for name in ("avx512", "sse2", "neon"):
        assert not rounds(fusewright.explain(F.linear, a, b, target=name))
    torch.backends.mkldnn.conv.fp32_precision = "ieee"
    assert not rounds(fusewright.explain(F.conv2d, image, filters))


@pytest.mark.slow
@torch.no_grad()
def test_a_built_library_rounds_as_its_program_does(tmp_path, monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_TARGET")
    model, x = Gated(), torch.randn(128, 256)
    program = fusewright.compile(model, x)
    torch.set_float32_matmul_precision("highest")
    program.build(tmp_path)
    got = torch.from_numpy(runpy.run_path(str(tmp_path / "model.py"))["load"]()(x.numpy()))
    if rounds(program.report):
        model.assert_rounded(got, x)
    else:
        torch.testing.assert_close(got, model(x))


def test_rows_that_are_nearly_equal_are_rounded(target, product_for):
    a, b = torch.randn(512) + 0.01 * torch.randn(120, 512), torch.randn(256, 512)
    ours, tf32, _ = errors(product_for(120, 512, 256)(a, b), F.linear, a, b)
    assert (ours.abs() > 1e-4).float().mean() > 0.9
    assert ours.norm() <= tf32.norm()


def test_sparse_groups_and_weak_ones_are_rounded_if_they_are_a_small_part_of_the_result(target, product_for):
    a, b = torch.randn(120, 512), torch.randn(256, 512)
    a[:60, 256:] *= torch.rand(60, 256) < 0.02
    a[60:, 256:] *= 0.01
    a[60:, 300] = 0.4
    b[:, 300] = 0
    product = product_for(120, 512, 256)
    ours, tf32, _ = errors(product(a, b), F.linear, a, b)
    assert ours.norm() <= tf32.norm()
    # What the second group adds to the error shows that it was rounded.
    of_first, _, _ = errors(product(first := a * (torch.arange(512) < 256), b), F.linear, first, b)
    for rows in (slice(60), slice(60, None)):
        assert ((ours - of_first)[rows].abs() > 1e-5).float().mean() > 0.6


@pytest.mark.parametrize("decades", [0.3, 0.45, 0.6])
def test_many_weak_groups_do_not_add_up_to_more_than_tf32(target, product_for, decades):
    a, b = _units(torch.randn(60, 4096), torch.randn(128, 4096), decades)
    ours, tf32, _ = errors(product_for(60, 4096, 128)(a, b), F.linear, a, b)
    assert ours.norm() <= 1.02 * tf32.norm()


@pytest.mark.slow
@torch.no_grad()
def test_a_generator_rounds_its_prompts():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes)).eval()
    generator = Generator.compile(model, max_length=128)
    torch.set_float32_matmul_precision("highest")
    prompt = torch.randint(3, 128, (1, 70))
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    exact = model.generate(prompt, **settings).logits
    with SimulatedTf32():
        of_tf32 = relative_error(model.generate(prompt, **settings).logits, exact)
    for each in (generator, pickle.loads(pickle.dumps(generator))):
        assert 0.02 * of_tf32 < relative_error(each.generate(prompt, **settings).logits, exact) <= of_tf32


def test_whole_numbers_give_exact_sums_as_in_tf32(target, product_for):
    product = product_for(120, 512, 256)
    for low, high in ((0, 2), (-3, 4), (0, 100)):
        a, b = (torch.randint(low, high, (rows, 512)).float() for rows in (120, 256))
        assert torch.equal(product(a, b), F.linear(a, b))


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convolution_of_whole_numbers_is_exact(kernel):
    x, weight = torch.randint(0, 2, (1, 64, 32, 32)).float(), torch.randint(-2, 3, (64, 64, kernel, kernel)).float()
    assert torch.equal(fusewright.compile(F.conv2d, (x, weight))(x, weight), F.conv2d(x, weight))
