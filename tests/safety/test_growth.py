"""Compiling and scratch grow no faster than the job. The size of what is generated stands for the time that takes."""

import pytest
import torch
from helpers import compilation_of
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import loader, pipeline
from fusewright.host.ir import HostProgram
from fusewright.host.printer import host_text
from fusewright.ir.algebra.index import Compound, IndexOp, Symbol, evaluate
from fusewright.llvm.target import host_target

F = torch.nn.functional
ORDER = torch.randperm(64, generator=torch.Generator().manual_seed(0))
CHAINS = {
    "gather": (lambda x, order: order[x], ORDER.flip(0)),
    "take": (lambda x, order: order.view(4, 4, 4).permute(2, 0, 1).take(x), ORDER.flip(0)),
    "shuffle": (lambda x, _: x.view(2, 2, 58, 7).transpose(1, 2).reshape(2, 116, 7), torch.randn(2, 116, 7)),
    "pad": (lambda x, _: F.pad(x, (1, 2), mode="reflect")[:, 2:-1].flip(1), torch.randn(9, 10)),
    "roll": (lambda x, _: x.roll(3).t().contiguous().view(9, 10), torch.randn(9, 10)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_index_only_ops_makes_linear_code(name):
    (step, start), lengths = CHAINS[name], []

    def chain(x, order):
        for _ in range(count):
            x = step(x, order)
        return (x,)

    for count in (12, 36):  # noqa: B007
        compilation = compilation_of(chain, start, ORDER)
        lengths.append(sum(len(kernel.text) for kernel in compilation.kernels))
    assert lengths[1] < 4 * lengths[0]
    torch.testing.assert_close(loader.load(compilation, trusts_layouts=True)([start, ORDER]), [*chain(start, ORDER)])


def test_offsets_of_many_dynamic_buffers_hold_at_other_sizes():
    def function(x):
        kept = [torch.ones(x.size(number % 2) + number, x.size(1)).cumsum(0) for number in range(8)]
        return (sum(each.cumsum(0).sum() for each in kept),)

    graph = make_fx(function, tracing_mode="symbolic")(torch.ones(6, 7))
    run = loader.interpreter(pipeline.compile_graph(graph, host_target()))
    for x in (torch.ones(6, 7), torch.ones(90, 2), torch.ones(2, 30)):
        torch.testing.assert_close(run([x]), [*function(x)])


def test_nested_sizes_are_evaluated_and_printed_once():
    size = nested = Symbol("size", None, 3)
    for step in range(200):
        nested = Compound.of(IndexOp.MAX, nested + 1, nested - size * step)
    assert evaluate(nested, {size: 5}) == 205
    assert "typically 203" in host_text(HostProgram((), (), (), (), {}, arena_bytes=nested))


def _softmaxes(x):
    for _ in range(8):
        x = x.softmax(1) * 1000
    return x[:, 0] * 1


def _softmaxes_of_many_lengths(x):
    for _ in range(8):
        x = F.pad(x, (0, 1)).softmax(1) * 1000
    return x[:, 0] * 1


@pytest.mark.parametrize(
    ("function", "example", "shape"),
    [
        (lambda x: x.softmax(0)[0] * 1, (2, 3), (500_000, 3)),
        (lambda x: x.softmax(0)[0] * 1, (2, 300), (500_000, 3)),
        (lambda x: x.softmax(1)[:, 0] * 1, (300, 2), (2, 750_000)),
        (_softmaxes, (300, 64), (2, 750_000)),
        (_softmaxes_of_many_lengths, (300, 64), (2, 750_000)),
    ],
)
def test_scratch_stays_in_proportion_whatever_the_example_and_threads(function, example, shape):
    program = fusewright.compile(function, (torch.rand(example),), dynamic_shapes=([Dim.AUTO, Dim.AUTO],))
    x, threads = torch.rand(shape), torch.get_num_threads()
    fusewright.empty_cache()
    torch.set_num_threads(16)
    try:
        result = program(x)
    finally:
        torch.set_num_threads(threads)
    assert fusewright.stats()["arena_bytes"] <= 4 * x.nbytes
    torch.testing.assert_close(result, function(x.double()).float())
