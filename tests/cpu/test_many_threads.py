"""Results are the same bytes on any number of threads, however few cores this machine has."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import compilation_of
from thread_counts import at_thread_counts
from torch import nn

import fusewright
from fusewright import loader
from fusewright.cpu.gemm import candidates
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.host.ir import Launch
from fusewright.ir.algebra.index import hint
from fusewright.ir.formats import FLOAT32
from fusewright.serving.program import instance_of

COUNTS = (1, 3, 16, 61, 128)


class Gated(nn.Module):
    """Its two frozen products share a launch, in which each thread reads what it has just written."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(200, 150), nn.Linear(200, 150)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


def convolutions(x, weight, upstream):
    settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    gradients = torch.ops.aten.convolution_backward(upstream, x, weight, [48], *settings, [True] * 3)
    return F.conv2d(x, weight, padding=1), F.conv_transpose2d(upstream, weight, stride=2), gradients


CASES = {
    "products": (lambda a, b: (a @ b, a.T @ a, a[:1] @ b, F.linear(a[:9], a)), [(997, 300), (300, 130)]),
    "gated": (Gated().requires_grad_(False), [(901, 200)]),
    "convolutions": (convolutions, [(2, 40, 27, 30), (48, 40, 3, 3), (2, 48, 27, 30)]),
    "attention": (lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), [(1, 5, 333, 40)] * 3),
    "loops": (lambda x: (F.pad(x, (1, 1, 2, 0)).tanh(), x.softmax(1), x.var((0, 1)), x.cumsum(0)), [(3, 700, 500)]),
}


@pytest.mark.parametrize("name", CASES)
def test_up_to_128_threads(name):
    fn, shapes = CASES[name]
    args = [torch.randn(shape) / 4 for shape in shapes]
    program = fusewright.compile(fn, args)
    alone, *shared = at_thread_counts(lambda: program(*args), COUNTS)
    torch.testing.assert_close(alone, fn(*args), atol=1e-4, rtol=1e-4)
    for each in shared:
        torch.testing.assert_close(each, alone, atol=0, rtol=0)


def test_a_product_asks_for_no_more_threads_than_it_has_tiles():
    (kernel,) = compilation_of(lambda a, b: (a.bmm(b),), torch.ones(1, 2, 200_000), torch.ones(1, 200_000, 4)).kernels
    assert hint(kernel.handle.shares) == 1


def weight_gradient(x, upstream):
    return (upstream.mT @ x,)


@pytest.fixture
def preparing_rows(monkeypatch):
    """Whatever the cost model thinks of that on this CPU."""
    every = candidates.schedules
    monkeypatch.setattr(
        candidates, "schedules", lambda *args: [each for each in every(*args) if each.packs_a or each.is_winograd]
    )


SHARING = {
    "a transposed operand": (weight_gradient, [(300, 200), (300, 413)]),
    "a batch of them": (weight_gradient, [(3, 300, 130), (3, 300, 205)]),
}
TRANSFORMING = {
    "Winograd": (lambda x, w: (F.conv2d(x, w, padding=1),), [(2, 64, 21, 18), (130, 64, 3, 3)]),
    "Winograd in groups": (lambda x, w: (F.conv2d(x, w, padding=1, groups=2),), [(1, 192, 29, 30), (192, 96, 3, 3)]),
}


@pytest.mark.parametrize("name", SHARING | TRANSFORMING)
def test_threads_share_the_rows_that_they_pack_but_not_those_that_they_transform(name, preparing_rows):
    fn, shapes = (SHARING | TRANSFORMING)[name]
    args = [torch.randn(shape) / 4 for shape in shapes]
    compilation = compilation_of(fn, *args)
    assert any(each.handle.shares_scratch for each in compilation.kernels) == (name in SHARING)
    for run in (loader.load(compilation, trusts_layouts=True), loader.interpreter(compilation)):
        alone, *shared = at_thread_counts(functools.partial(run, args), (1, 2, 3, 7, 16, 61))
        torch.testing.assert_close(alone, list(fn(*args)), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(shared, [alone] * len(shared), atol=0, rtol=0)


def test_a_kernel_that_shares_rows_is_run_once_for_few_of_them(preparing_rows):
    x, upstream = torch.randn(300, 200), torch.randn(300, 413)
    program = fusewright.compile(weight_gradient, (x, upstream), dynamic_shapes=(None, {1: torch.export.Dim("rows")}))
    assert "A packed; up to" in program.report.kernels[0].source
    for rows in (2, 6, 7, 100):
        part = upstream[:, :rows].contiguous()
        for result in at_thread_counts(functools.partial(program, x, part), (1, 5)):
            torch.testing.assert_close(result, weight_gradient(x, part), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("heads", "shared", "keys"), [(9, 3, 100), (32, 8, 70), (8, 1, 700), (14, 2, 300)])
def test_one_query_has_a_task_for_each_of_its_heads(heads, shared, keys):
    def attend(query, key, value, weight):
        """The product is there to wake a team."""
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True), weight @ weight

    args = [torch.randn(1, heads, 1, 80), *torch.randn(2, 1, shared, keys, 80), torch.randn(300, 300) / 10]
    (kernel, *_) = (each for each in compilation_of(attend, *args).kernels if "attention" in each.handle.name)
    assert kernel.handle.shares >= heads
    program = fusewright.compile(attend, args)
    alone, *others = at_thread_counts(lambda: program(*args), (1, 2, 5, 16, 33, 64))
    torch.testing.assert_close(alone, attend(*args), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(others, [alone] * len(others), atol=0, rtol=0)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_two_tiles_of_rows_read_a_large_weight_in_one_task(is_dynamic):
    model = nn.Linear(700, 1024).requires_grad_(False)
    shapes = ({0: torch.export.Dim("rows")},) if is_dynamic else None
    program = fusewright.compile(model, (torch.randn(11, 700),), dynamic_shapes=shapes)
    executable, _ = instance_of(program).prepare([torch.randn(11, 700)])
    (launch,) = (each for each in executable.plan.host.walk() if isinstance(each, Launch))
    nr = tile_for(instance_of(program).executables.target, FLOAT32, 1024).nr
    assert hint(launch.kernel.tasks) == 1024 // nr
    for rows in (2, 6, 7, 11, 12, 13, 18, 100) if is_dynamic else (11,):
        x = torch.randn(rows, 700)
        alone, *shared = at_thread_counts(functools.partial(program, x), (1, 2, 5, 16))
        torch.testing.assert_close(alone, model(x), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(shared, [alone] * len(shared), atol=0, rtol=0)
