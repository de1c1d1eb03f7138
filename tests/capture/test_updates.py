"""An update in place keeps its tensor's strides, on which later views and copies depend."""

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
