"""Graphs that torchao or PT2E quantised give eager's answers on generated kernels, and can be saved."""

import pytest
import torch
from helpers import compilation_of, run_python, traced
from quantised_checks import RUNNABLE
from random_programs.guards import guarded
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization.granularity import PerAxis, PerGroup
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import fusewright
from fusewright import loader, pipeline
from fusewright.host.ir import Launch
from fusewright.llvm.target import named_targets

CONFIGS = {
    "weight-only": ao.Int8WeightOnlyConfig(),
    "grouped": ao.Int8WeightOnlyConfig(granularity=PerGroup(32)),
    "dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
    "asymmetric": ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC),
    "int4": PrototypeInt4WeightOnlyConfig(group_size=32),
    "intx": ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32), ao.MappingType.ASYMMETRIC),
    "intx by channel": ao.IntxWeightOnlyConfig(torch.int2, PerAxis(0)),
    "dynamic intx": ao.Int8DynamicActivationIntxWeightConfig(),
}

pytestmark = pytest.mark.usefixtures("without_gradients")


def quantised(config):
    model = nn.Sequential(nn.Linear(256, 208)).eval()
    ao.quantize_(model, CONFIGS[config])
    return model


def packed_bytes_of(make):
    before = fusewright.stats()["packed_weight_bytes"]
    made = make()
    return made, fusewright.stats()["packed_weight_bytes"] - before


@pytest.mark.parametrize("config", CONFIGS)
def test_a_program_multiplies_by_the_bytes(config):
    model, x = quantised(config), torch.randn(50, 256)
    with guarded():
        program, nbytes = packed_bytes_of(
            lambda: fusewright.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        )
        for rows in (2, 50):
            torch.testing.assert_close(program(x[:rows]), model(x[:rows]))
    assert not program.report.fallbacks and nbytes < 1.3 * 256 * 208


@pytest.mark.parametrize("config", ["weight-only", "dynamic", "int4", "intx"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_backend_does_too(config, is_frozen):
    model, x = quantised(config), torch.randn(3, 256)
    fast = torch.compile(model, backend="fusewright", options={"freeze": is_frozen})
    with guarded():
        got, nbytes = packed_bytes_of(lambda: fast(x))
    torch.testing.assert_close(got, model(x))
    assert nbytes < 1.3 * 256 * 208 and (nbytes > 0 or not is_frozen)


@pytest.mark.parametrize("config", ["weight-only", "dynamic"])
def test_live_bytes_are_read_in_place(config):
    report = fusewright.explain(quantised(config), torch.randn(3, 256))
    assert not report.fallbacks and report.arena_bytes < 256 * 208 // 4


def by_pt2e(model, x, *, is_dynamic):
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic))
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


@pytest.mark.parametrize("kind", ["static", "dynamic", "convolution"])
def test_pt2e_pairs(kind):
    model, x = nn.Sequential(nn.Linear(256, 100)), torch.randn(5, 256)
    if kind == "convolution":
        model, x = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()), torch.randn(1, 64, 20, 20)
    model = by_pt2e(model.eval(), x, is_dynamic=kind == "dynamic")
    if "dequantize" not in model.code:
        pytest.skip("this torchao's quantizer finds no layer in this PyTorch's exported graph")
    with guarded():
        program, nbytes = packed_bytes_of(lambda: fusewright.compile(model, (x,)))
        torch.testing.assert_close(program(x), model(x))
    assert not program.report.fallbacks and nbytes < 40_000 and "integer_convolution" in str(program.report)
    torch.testing.assert_close(torch.compile(model, backend="fusewright")(x), model(x))


class Decoding(nn.Module):
    """A convolution and a linear layer as PT2E leaves them, with weights whose zero points are not all 0."""

    def __init__(self, groups, dtype):
        super().__init__()
        self.groups = groups
        self.limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
        self.register_buffer("filters", torch.randint(-128, 128, (32, 32 // groups, 3, 3), dtype=torch.int8))
        self.register_buffer("matrix", torch.randint(-128, 128, (20, 32), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(32).double() / 100)
        self.register_buffer("zero_points", torch.randint(-20, 20, (32,)))

    def forward(self, x, rows):
        ops = torch.ops.quantized_decomposed

        def decoded(x):
            return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.02, 99, *self.limits), 0.02, 99, *self.limits)

        filters = ops.dequantize_per_channel(self.filters, self.scales, self.zero_points, 0, -128, 127, torch.int8)
        matrix = ops.dequantize_per_tensor(self.matrix, 0.01, 3, -128, 127, torch.int8)
        image = decoded(nn.functional.pad(x, (0, 1, 2, 0)))
        return torch.conv2d(image, filters, None, 2, 1, groups=self.groups), decoded(rows) @ matrix.T


@pytest.mark.parametrize(("groups", "dtype"), [(1, torch.uint8), (4, torch.int8), (32, torch.uint8)])
def test_pt2e_products_are_in_integers_with_any_zero_points(groups, dtype):
    model = Decoding(groups, dtype)
    arguments = torch.randn(2, 32, 9, 9), torch.randn(2, 7, 32)
    with guarded():
        program = fusewright.compile(model, arguments)
        torch.testing.assert_close(program(*arguments), model(*arguments), rtol=1e-4, atol=1e-4)
    ops = str(program.report)
    assert "integer_convolution" in ops and not any(each in ops for each in ("aten.convolution", "aten.mm", "pad"))


@pytest.mark.parametrize(
    ("zero_point", "dtype"), [(300, torch.int64), (-5, torch.int32), (-5, torch.int8), (200, torch.uint8)]
)
def test_a_zero_point_that_may_be_no_code_is_taken_off_in_floats(zero_point, dtype):
    weight = torch.randint(-128, 128, (16, 8, 3, 3), dtype=torch.int8)

    def convolve(codes, zero_point):
        return torch.conv2d((codes.float() - zero_point.float()) * 0.1, weight.float() * 0.01, padding=1)

    arguments = torch.randint(256, (2, 8, 5, 5), dtype=torch.uint8), torch.tensor(zero_point, dtype=dtype)
    program = fusewright.compile(convolve, arguments)
    torch.testing.assert_close(program(*arguments), convolve(*arguments), rtol=1e-4, atol=1e-3)
    assert ("integer_convolution" in str(program.report)) == (dtype == torch.uint8)


def test_a_weights_zero_point_that_could_overflow_a_sum_is_an_error():
    model = Decoding(1, torch.uint8)
    arguments = torch.randn(2, 32, 9, 9), torch.randn(2, 7, 32)
    model.zero_points[3] = 1000
    torch.testing.assert_close(
        fusewright.compile(model, arguments)(*arguments), model(*arguments), rtol=1e-4, atol=1e-3
    )
    model.zero_points[3] = 10**6
    with pytest.raises((IndexError, fusewright.FusewrightError), match="out of range"):
        fusewright.compile(model, arguments)(*arguments)


def test_archives_load_without_either_library(tmp_path):
    x = torch.randn(4, 256)
    models = [
        *map(quantised, ["dynamic", "int4", "intx"]),
        by_pt2e(nn.Sequential(nn.Linear(256, 64)), x, is_dynamic=False),
    ]
    for number, model in enumerate(models):
        fusewright.compile(model, (x,)).save(tmp_path / f"{number}.fw")
    torch.save((x, [model(x) for model in models]), tmp_path / "answers.pt")
    run_python(f"""
import sys, torch, fusewright
x, answers = torch.load("{tmp_path}/answers.pt")
for number, answer in enumerate(answers):
    torch.testing.assert_close(fusewright.load(f"{tmp_path}/{{number}}.fw", recompile=True)(x), answer)
assert "torchao" not in sys.modules
""")


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize(("shape", "is_frozen"), [((53, 70, 90), True), ((3, 4100, 33), False), ((50, 64, 70), False)])
def test_an_integer_product_is_exact_at_the_extremes(target, dtype, shape, is_frozen):
    try:
        torch._int_mm(torch.ones(1, 1, dtype=dtype), torch.ones(1, 1, dtype=torch.int8))
    except RuntimeError as error:
        pytest.skip(f"eager has no such product in this PyTorch: {error}")
    (rows, depth, columns), limits = shape, torch.iinfo(dtype)
    a = torch.randint(limits.min, limits.max + 1, (rows, depth), dtype=dtype)
    b = torch.randint(-128, 128, (columns, depth), dtype=torch.int8)
    a[0], a[1], b[0], b[1] = limits.min, limits.max, -128, 127
    graph = traced(lambda a, b: (torch._int_mm(a, b.T),), a, b)
    compilation = pipeline.compile_graph(graph, named_targets()[target], [1] if is_frozen else None)
    with guarded():
        (got,) = loader.load(compilation, trusts_layouts=True)([a, b])
    assert not compilation.fallbacks and torch.equal(got, a.int() @ b.int().T)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float16])
@pytest.mark.parametrize("rows", [2, 50])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_cast_operand_is_widened_by_the_product(dtype, rows, is_transposed):
    x, weight = torch.randn(rows, 70), (torch.rand(70, 70) * 255).to(torch.uint8).to(dtype)

    def product(x, weight):
        return (x @ (weight.T if is_transposed else weight).float(),)

    compilation = compilation_of(product, x, weight)
    with guarded():
        got = loader.load(compilation, trusts_layouts=True)([x, weight])
    assert len(compilation.kernels) == 1
    torch.testing.assert_close(got, list(product(x, weight)), rtol=1e-4, atol=1e-2)


def test_products_in_two_dtypes_do_not_share_the_panels_of_one_weight():
    x, weight = torch.randn(9, 64), torch.randint(-9, 9, (64, 96), dtype=torch.int8)

    def products(x, weight):
        return x @ weight.float(), x.double() @ weight.double()

    with guarded():
        got = loader.load(compilation_of(products, x, weight, frozen=[1]), trusts_layouts=True)([x, weight])
    torch.testing.assert_close(got, list(products(x, weight)), rtol=1e-4, atol=1e-4)


def test_a_product_that_reads_a_decoded_ones_results_waits_for_them():
    """Tuning may share out their tiles differently."""

    def gated(x, codes, scales, plain):
        return ((x @ (codes.float() * scales)).sigmoid() * (x @ plain),)

    operands = torch.randn(200, 64), torch.ones(64, 256, dtype=torch.int8), torch.rand(256), torch.randn(64, 256)
    host = compilation_of(gated, *operands, frozen=[1, 2, 3]).host
    assert sum(isinstance(each, Launch) for each in host.walk()) == 2


def test_a_write_through_unfold_is_still_refused():
    model = quantised("weight-only")
    model.register_forward_hook(lambda _, __, result: (result.unfold(1, 4, 8).mul_(2), result)[1])
    with pytest.raises(fusewright.FusewrightError, match="unfold"):
        fusewright.compile(model, (torch.randn(2, 256),))
