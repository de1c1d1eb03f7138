"""Compiling and scratch grow no faster than the job. The size of what is generated stands for the time that takes."""

import pytest
import torch
from support import compilation_of
from torch.export import Dim

import fusewright
from fusewright import pipeline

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
    torch.testing.assert_close(pipeline.load(compilation, trusts_layouts=True)([start, ORDER]), [*chain(start, ORDER)])


def _softmaxes(x):
    for _ in range(8):
        x = x.softmax(1) * 1000
    return x[:, 0] * 1


@pytest.mark.parametrize(
    ("function", "example", "shape"),
    [
        (lambda x: x.softmax(0)[0] * 1, (2, 3), (500_000, 3)),
        (lambda x: x.softmax(0)[0] * 1, (2, 300), (500_000, 3)),
        (lambda x: x.softmax(1)[:, 0] * 1, (300, 2), (2, 750_000)),
        (_softmaxes, (300, 64), (2, 750_000)),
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
