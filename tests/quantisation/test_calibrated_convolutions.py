"""Convolutional networks under `quantize="int8"`, whose images stay in bytes."""

import pytest
import torch
from built import built
from quantised_checks import RUNNABLE, formats_of, frozen, relative_error
from random_programs.guards import guarded
from torch import nn

import fusewright
from fusewright.program.archive.untrusted import check_codes
from fusewright.program.weights import Weights
from fusewright.support.errors import WeightError

pytestmark = pytest.mark.usefixtures("without_gradients")
# Of a few layers in a row.
LARGEST_ERROR = 0.05


def layer(channels, filters, taps=1, stride=1, groups=1, activation=nn.ReLU):
    norm = nn.BatchNorm2d(filters)
    norm.weight.data.uniform_(0.5, 2).mul_(torch.randn(filters).sign())
    convolution = nn.Conv2d(channels, filters, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, norm, activation())


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


class Excited(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3), keepdim=True))


def resnet():
    block = Residual(layer(32, 16), layer(16, 16, 3, groups=4), layer(16, 32, activation=nn.Identity))
    return nn.Sequential(layer(3, 32, 5, 2), nn.MaxPool2d(3, 2, 1), block, layer(32, 10)).eval()


def mobile():
    return nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)),
        nn.Conv2d(3, 16, 3, 2),
        layer(16, 72, activation=nn.Hardswish),
        layer(72, 72, 5, 2, 72, nn.SiLU),
        Excited(nn.Conv2d(72, 24, 1), nn.ReLU(), nn.Conv2d(24, 72, 1), nn.Hardsigmoid()),
        layer(72, 24, activation=nn.Identity),
    ).eval()


def images(count=2, size=24):
    return torch.randn(count, 3, size, size)


def calibrated(model, example=None, **options):
    example = images() if example is None else example
    calls = [torch.randn_like(example) for _ in range(4)]
    return fusewright.compile(model, (example,), quantize="int8", calibration=calls, **options)


@pytest.fixture(scope="module")
def served():
    torch.manual_seed(0)
    model = resnet()
    sizes = {dim: torch.export.Dim(f"size{dim}", min=least, max=99) for dim, least in ((0, 1), (2, 16), (3, 16))}
    with torch.no_grad():
        return model, calibrated(model, dynamic_shapes=(sizes,))


@pytest.mark.parametrize(
    ("target", "make"), [(RUNNABLE[0], resnet), (RUNNABLE[len(RUNNABLE) > 1], mobile), ("host", mobile)]
)
def test_a_network_is_close_to_eager(target, make, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    model = make()
    x = images()
    with guarded():
        program = calibrated(model)
        for scale in (1, 8):
            assert relative_error(program(x * scale), model(x * scale)) < LARGEST_ERROR
    assert set(formats_of(program).values()) == {"int8"} and not program.report.fallbacks


def test_no_image_between_convolutions_is_stored_in_floats():
    x = images(1, 128)
    program = calibrated(resnet(), x)
    # The stem's result alone would take this much.
    assert program.report.arena_bytes < 32 * 64 * 64 * 4


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 0.3, 1.5, 30, 1e12])
def test_an_image_outside_the_calibrated_range_is_as_accurate(served, scale):
    model, program = served
    for x in (images() * scale, (images() + 3) * scale, -images().abs() * scale):
        assert relative_error(program(x), model(x)) < LARGEST_ERROR


def test_a_negative_value_is_kept_where_calibration_saw_none():
    model = nn.Sequential(nn.Conv2d(3, 16, 1, bias=False), nn.Conv2d(16, 16, 3, padding=1, bias=False))
    model[0].weight.data.abs_()
    program = fusewright.compile(model, (images(),), quantize="int8", calibration=[images().abs()])
    x = images()
    assert relative_error(program(x), model(x)) < LARGEST_ERROR


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf, 9])
def test_an_image_never_affects_another(served, special):
    _, program = served
    x = images(3)
    before = program(x)
    x[1, 2, 5, 7] = special
    after = program(x)
    assert torch.equal(after[::2], before[::2]) and torch.equal(program(x[2:].clone()), before[2:])
    assert after[1].isfinite().all() if special == 9 else after[1].isnan().all()


@pytest.mark.parametrize("outlier", [20, 100, -1e4, 1e30])
def test_an_outlier_does_not_ruin_the_rest_of_its_image(served, outlier):
    model, program = served
    x = images(2, 64)
    x[1, 0, 0, 0] = outlier
    assert relative_error(program(x)[1, :, 8:, 8:], model(x)[1, :, 8:, 8:]) < 2 * LARGEST_ERROR


@pytest.mark.parametrize("interface", ["program", "backend"])
def test_without_calibration_a_bright_spot_changes_no_distant_pixel(interface):
    model = resnet()
    x = images(1, 64) / 100
    fast = fusewright.compile(model, (x,), quantize="int8") if interface == "program" else frozen(model, "int8")
    before = fast(x)
    x[..., :2, :2] = 1
    assert torch.equal(fast(x)[..., 4:], before[..., 4:])
    assert 1e-4 < relative_error(before[..., 4:], model(x)[..., 4:]) < LARGEST_ERROR


def test_calibration_in_other_units_than_the_example_and_than_noise():
    model = resnet()
    x, *calls = (torch.rand(2, 3, 24, 24) * 255 for _ in range(4))
    program = fusewright.compile(model, (images(),), quantize="int8", calibration=calls)
    assert set(formats_of(program).values()) == {"int8"}
    program.load_state_dict(model.state_dict())
    assert relative_error(program(x), model(x)) < LARGEST_ERROR


def test_new_weights_that_take_one_channel_far_out_of_its_range_need_calibration():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1))
    program = calibrated(model)
    model[0].weight[3] *= 200
    model[2].weight[:, 3] /= 200
    with pytest.raises(WeightError, match=r"cannot load 2\.weight"):
        program.load_state_dict(model.state_dict())
    program.load_state_dict(model.state_dict(), calibration=[images(), images()])
    x = images()
    assert relative_error(program(x), model(x)) < LARGEST_ERROR


@pytest.mark.parametrize("calibrates", [False, True])
def test_a_layer_that_winograd_does_sooner_multiplies_floats(calibrates, monkeypatch):
    if calibrates and "avx2" not in RUNNABLE:
        pytest.skip("it needs x86")
    monkeypatch.setenv("FUSEWRIGHT_TARGET", "avx2" if calibrates else "host")
    model = nn.Conv2d(64, 64, 3, padding=1)
    x = torch.randn(1, 64, 28, 28)
    program = fusewright.compile(model, (x,), quantize="int8", calibration=[x] if calibrates else None)
    # Only the weights are rounded, so the result is linear in the image.
    other = torch.randn_like(x)
    torch.testing.assert_close(program(x) + program(other), 2 * program((x + other) / 2), rtol=1e-3, atol=1e-4)
    assert formats_of(program) == {"weight": "int8"}


def test_any_size_and_number_of_threads_gives_the_same_bits(served):
    model, program = served
    x = torch.randn(3, 3, 97, 83) * torch.tensor([1, 9, 0.01]).view(3, 1, 1, 1)
    x[0, :, -4:, -4:] *= 5
    threads = torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(count), program(x))[1] for count in (1, 2, 5)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(each, results[0]) for each in results)
    assert relative_error(results[0], model(x)) < LARGEST_ERROR


def test_an_archive_and_new_weights(served, tmp_path):
    _, program = served
    x = images()
    program.save(tmp_path / "model.fw")
    loaded = fusewright.load(tmp_path / "model.fw", recompile=True)
    assert torch.equal(loaded(x), program(x))
    for calibration in (None, [images(4)]):
        other = resnet()
        loaded.load_state_dict(other.state_dict(), calibration=calibration)
        assert relative_error(loaded(x), other(x)) < LARGEST_ERROR


def test_a_built_library_gives_the_same_answers_and_refuses_outliers(tmp_path):
    x = images()
    program = calibrated(resnet(), x)
    library = built(program, tmp_path).Model()
    for each in (x, x * 30):
        assert relative_error(torch.from_numpy(library(each.numpy())), program(each)) < 0.005
    x[0, 0, 0, 0] = 1e6
    with pytest.raises(Exception, match="outside the calibrated range"):
        library(x.numpy())


def test_filters_that_would_saturate_are_refused_in_an_archive(served):
    weights = served[1]._instance.model.weights
    check_codes(weights)
    name = next(name for name, slot in weights.slots.items() if slot.dtype == torch.int8)
    larger = {name: torch.full_like(weights[name], 65)}
    with pytest.raises(ValueError, match="neighbouring codes"):
        check_codes(Weights(weights.slots, larger, weights.facts, weights.lent(but=larger)))


def test_a_transposed_result_is_rounded_by_its_own_images():
    class Swapping(nn.Module):
        def forward(self, x):
            return x.transpose(0, 2).contiguous(memory_format=torch.channels_last)

    model = nn.Sequential(layer(3, 16), Swapping(), layer(16, 16)).eval().to(memory_format=torch.channels_last)
    x = images(4, 4).contiguous(memory_format=torch.channels_last)
    program = calibrated(model, x)
    x[1] *= 5
    assert relative_error(program(x), model(x)) < LARGEST_ERROR


def test_channels_in_other_units_keep_their_digits():
    units = torch.logspace(-4, 4, 32).view(-1, 1, 1)
    model = nn.Sequential(*(nn.Conv2d(32, 32, 3, groups=32, bias=False) for _ in range(2)))
    x, *calls = (torch.randn(2, 32, 12, 12) * units for _ in range(4))
    program = fusewright.compile(model, (x,), quantize="int8", calibration=calls)
    assert formats_of(program) == {"0.weight": "int8", "1.weight": "int8"}
    assert relative_error(program(x) / units, model(x) / units) < LARGEST_ERROR


def test_a_layer_whose_signal_an_offset_would_drown_stays_wide():
    model = nn.Conv2d(3, 16, 3, bias=False)
    model.weight.data -= model.weight.mean((2, 3), keepdim=True)
    x = images() + 1000
    program = fusewright.compile(model, (x,), quantize="int8", calibration=[images() + 1000])
    assert formats_of(program) == {"weight": "float32"}
