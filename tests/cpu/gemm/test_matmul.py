import re

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS, check, kernel_count
from thread_counts import at_thread_counts

import fusewright
from fusewright.lowering.rules import contractions


def gated(x, gate, up, down, bias):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down, bias) + x


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_edge_tiles_in_every_transposition(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    shapes = [(1, 67, 131), (7, 33, 5), (43, 1100, 70), (130, 19, 1), (3, 300, 2500)]

    def products(*operands):
        return [a @ b for a, b in zip(operands[::2], operands[1::2], strict=True)]

    operands = [
        each
        for m, k, n in shapes
        for each in (torch.randn(m, k), torch.randn(n, k).t(), torch.randn(k, m).t(), torch.randn(k, n))
    ]
    check(products, *operands)


def test_operands_with_gaps_and_broadcast_batches():
    a, b = torch.randn(3, 50, 80)[:, ::2, 1::2], torch.randn(40, 3, 150)[:, 1, ::2]
    check(lambda a, b: (torch.bmm(a, b.expand(3, 40, 75)), torch.mv(a[0], b[:, 0])), a, b)


def test_sizes_zero_and_one():
    def fn(a, b, bias):
        return a[:0] @ b, a @ b[:, :0], torch.addmm(bias, a[:, :0], b[:0]), a[:1, :1] @ b[:1, :1], a[:, :1] @ b[:1]

    check(fn, torch.randn(5, 7), torch.randn(7, 9), torch.randn(9))


def test_alpha_and_beta():
    def fn(bias, nans, a, b):
        return (
            torch.addmm(bias, a[0], b[0], alpha=-0.5, beta=3),
            torch.addmm(nans, a[0], b[0], beta=0),
            torch.baddbmm(bias, a, b, alpha=2, beta=0.25),
        )

    check(fn, torch.randn(9, 1), torch.full((20,), torch.nan), torch.randn(2, 9, 33), torch.randn(2, 33, 20))


@pytest.mark.parametrize("rows", [3, 50])
def test_nan_and_infinity_stay_in_their_rows_and_columns(rows):
    x, weight = torch.rand(rows, 35) + 1, torch.rand(70, 35) + 1
    x[1, 34], x[2, 0], weight[69, 17], weight[3, 33] = torch.nan, torch.inf, -torch.inf, torch.nan
    check(F.linear, x, weight)


@pytest.mark.parametrize(
    ("instructions", "target", "is_faster"),
    [
        ([], "avx512", False),
        (["avx512_bf16"], "avx512-bf16", False),
        (["avx512_bf16"], "avx2", True),
        (["avx512_bf16", "amx_bf16"], "amx", True),
    ],
)
def test_bfloat16_goes_to_aten_only_where_that_is_faster(instructions, target, is_faster, monkeypatch):
    monkeypatch.setattr(contractions, "_bfloat16_instructions", lambda: instructions)
    weight = torch.randn(20, 30, dtype=torch.bfloat16)
    few, many = (
        fusewright.explain(lambda x: F.linear(x, weight), weight[:rows].clone(), target=target).fallbacks
        for rows in (8, 9)
    )
    assert not few
    assert ["faster" in each.reason for each in many] == [True] * is_faster


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [2, 45])
def test_other_dtypes(dtype, rows):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in [(rows, 100), (70, 100), (70,)])
    check(lambda x, weight, bias: (F.linear(x, weight, bias), x @ weight.t().contiguous()), x, weight, bias)


def test_long_sums_are_as_accurate_as_eager():
    check(F.linear, torch.rand(50, 20_000), torch.rand(64, 20_000))


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_dot_products_of_equal_terms_do_not_drift(dynamic):
    x, weight = torch.full((3, 500_003), 1.3), torch.full((5, 500_003), 0.7)
    got = torch.compile(lambda x, weight: x @ weight.t(), backend="fusewright", dynamic=dynamic)(x, weight)
    torch.testing.assert_close(got.double(), x.double() @ weight.double().t(), rtol=2e-5, atol=0)


def test_any_pointwise_epilogue_shares_the_kernel():
    weights = [torch.randn(shape) / 8 for shape in [(100, 64), (100, 64), (64, 100), (64,)]]
    x = torch.randn(2, 30, 64)
    check(gated, x, *weights)
    assert kernel_count(gated, x, *weights) == 3


def test_one_compile_serves_every_number_of_rows():
    weights = [torch.randn(shape) / 8 for shape in [(100, 64), (100, 64), (64, 100), (64,)]]
    compiled = torch.compile(gated, backend="fusewright")
    for number, rows in enumerate([20, 2, 7, 40, 41, 64, 1000]):
        x = torch.randn(rows, 64)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(compiled(x, *weights), gated(x, *weights), rtol=1e-5, atol=1e-5)


def test_every_dimension_symbolic():
    compiled = torch.compile(lambda a, b, c: (a @ b.mT, a @ c), backend="fusewright", dynamic=True)
    for batch, m, k, n in [(2, 9, 30, 11), (3, 70, 1300, 130), (5, 4, 3, 2)]:
        a, b, c = torch.randn(batch, m, k), torch.randn(batch, n, k), torch.randn(batch, k, n)
        torch.testing.assert_close(compiled(a, b, c), (a @ b.mT, a @ c), rtol=1e-4, atol=2e-4)


def test_a_weight_written_through_data_is_seen():
    layer, x = torch.nn.Linear(40, 70), torch.randn(50, 40)
    compiled = torch.compile(layer, backend="fusewright")
    with torch.no_grad():
        compiled(x)
        layer.weight.data.mul_(-2)
        torch.testing.assert_close(compiled(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_long_sums_with_few_results(dtype):
    x, y = (torch.randint(-4, 5, shape).to(dtype) for shape in [(8200, 5), (8192, 3)])  # any order of sums is exact
    y[8000, 1] = torch.inf
    check(lambda x, y: (x.T @ x, x[8:].T @ y, y.T[:1].contiguous() @ x[:8192]), x, y)


def test_a_long_sum_gives_many_threads_work_and_one_answer(tmp_path):
    model, x = torch.nn.Linear(9001, 7).requires_grad_(False), torch.randn(4, 9001)
    fusewright.compile(model, x).save(tmp_path / "long.fw")
    program = fusewright.load(tmp_path / "long.fw", recompile=True)
    assert any("[17, 4, 512]" in kernel.source for kernel in program.report.kernels)
    alone, shared = at_thread_counts(lambda: program(x), (1, 5))
    torch.testing.assert_close(alone, model(x))
    assert torch.equal(alone, shared)


def test_points_by_a_tiny_matrix():
    def moved(matrix, points):
        return matrix @ points.T + 1

    matrix, points = torch.randn(4, 3), torch.randn(301, 3)
    points[5, 1] = -torch.inf
    check(moved, matrix, points)
    assert "contract(" not in fusewright.explain(moved, matrix, points).kernels[0].source


def test_a_long_sum_keeps_grouped_weights_as_codes():
    class Grouped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = torch.nn.Buffer(torch.randint(-8, 8, (64, 86, 128), dtype=torch.int8))
            self.scales = torch.nn.Buffer(torch.rand(64, 86, 1) / 256)

        def forward(self, x):
            return F.linear(x, (self.codes * self.scales).flatten(1))

    model, x = Grouped(), torch.randn(2, 86 * 128)
    program = fusewright.compile(model, x)
    torch.testing.assert_close(program(x), model(x))
    products = [kernel.source for kernel in program.report.kernels if "contract(" in kernel.source]
    assert len(products) == 2
    assert all(re.search(r"packed\(\w+, int8", each) for each in products)
