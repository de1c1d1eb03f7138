import warnings

import pytest
import torch


def add_in_place(x):
    x.unfold(0, 3, 3).add_(1)
    return x * 2


def assign(x):
    y = x + 1
    y.unfold(0, 2, 3).t()[0] = 7
    return y


def augment(x):
    window = x.unfold(0, 2, 3)[1]
    window += 1
    return x.clone()


@pytest.mark.parametrize("fn", [add_in_place, assign, augment])
def test_a_write_through_unfold_keeps_the_other_elements(fn):
    with pytest.warns(UserWarning, match="unfold"):
        got = torch.compile(fn, backend="fusewright")(torch.arange(1.0, 8.0))
    torch.testing.assert_close(got, fn(torch.arange(1.0, 8.0)))


def test_reading_through_unfold_is_compiled():
    def fn(x):
        return x.relu_().unfold(0, 3, 2).sum(1).add_(1)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unfold")
        torch.testing.assert_close(torch.compile(fn, backend="fusewright")(torch.ones(7)), fn(torch.ones(7)))
