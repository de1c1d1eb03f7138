"""Results have eager's strides, on which later views and copies depend, even where tracing gives others."""

import random

import pytest
import torch

import fusewright

UPDATES = [
    lambda y, at: y.masked_fill_(y > 0, 1),
    lambda y, at: y.masked_scatter_(y > 0, torch.ones(12)),
    lambda y, at: y.scatter_(0, at[:, None], 1.0),
    lambda y, at: y.scatter_add_(0, at[:, None], torch.ones(2, 1)),
    lambda y, at: y.scatter_reduce_(0, at[:, None], torch.ones(2, 1), "amax"),
    lambda y, at: y.index_copy_(0, at, torch.ones(2, 3)),
    lambda y, at: y.index_add_(0, at, torch.ones(2, 3)),
    lambda y, at: y.tril_(),
    lambda y, at: y.cumsum_(0),
    lambda y, at: y.addmm_(torch.ones(4, 2), torch.ones(2, 3)),
]


def test_intermediates_keep_their_strides():
    def fn(x, at):
        return [update(x * (number + 1), at) for number, update in enumerate(UPDATES)]

    args = torch.randn(3, 4).T, torch.tensor([1, 0])
    for compiled in (torch.compile(fn, backend="fusewright"), fusewright.compile(fn, args)):
        torch.testing.assert_close(compiled(*args), fn(*args), check_stride=True)


@pytest.mark.parametrize(
    "make", [lambda: torch.arange(12.0).view(3, 4).T, lambda: torch.arange(20.0).view(4, 5)[:, :3]]
)
def test_a_reshape_of_an_updated_input_copies_as_in_eager(make):
    def fn(x):
        x.index_copy_(0, torch.tensor([1, 0]), torch.ones(2, 3))
        return x.reshape(-1)

    ours, eagers = make(), make()
    got = torch.compile(fn, backend="fusewright")(ours)
    torch.testing.assert_close((got, ours), (fn(eagers), eagers))
    assert got.untyped_storage().data_ptr() != ours.untyped_storage().data_ptr()


def _permuted(values, shape, chance):
    order = chance.sample(range(len(shape)), len(shape))
    return values([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])


def test_indexing_follows_the_layout_of_its_indices():
    chance, args, places = random.Random(0), [], []
    for _ in range(40):
        rank, shape = chance.randint(1, 4), [chance.randint(2, 4) for _ in range(chance.randint(2, 3))]
        places.append(sorted(chance.sample(range(rank), chance.randint(1, min(rank, 2)))))
        shapes = [[chance.choice([size, size, 1]) for size in shape][chance.randint(0, 1) :] for _ in places[-1]]
        indices = [_permuted(lambda sizes: torch.randint(2, sizes), each, chance) for each in shapes]
        args.append((_permuted(torch.randn, [chance.randint(2, 4) for _ in range(rank)], chance), indices))

    def fn(cases):
        results = []
        for (x, indices), dims in zip(cases, places, strict=True):
            picked = x[tuple(indices[dims.index(dim)] if dim in dims else slice(None) for dim in range(x.dim()))]
            picked.contiguous().add_(1)  # which reaches `picked` only if that is contiguous
            results.append(picked)
        return results

    expected = fn(args)
    assert 10 < sum(each.is_contiguous() for each in expected) < 30
    for compiled in (torch.compile(fn, backend="fusewright"), fusewright.compile(fn, (args,))):
        torch.testing.assert_close(compiled(args), expected)


def test_a_dynamic_program_orders_strides_that_it_cannot_compare_for_all_sizes():
    def fn(x):
        return x.diagonal(1, 1, 0) + 1

    x, other = torch.randn(17, 2, 24).permute(2, 0, 1), torch.randn(9, 5, 7).permute(2, 0, 1)
    program = fusewright.compile(fn, (x,), dynamic_shapes=(dict.fromkeys(range(3), torch.export.Dim.AUTO),))
    for each in (x, other):
        torch.testing.assert_close(program(each), fn(each), check_stride=True)
