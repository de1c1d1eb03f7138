"""State that a model keeps by assignment, or outside its buffers."""

import copy
from types import SimpleNamespace

import pytest
import torch
from served_models import assert_same
from torch import nn
from torch.export import Dim

import fusewright


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("a", torch.randn(3))
        self.register_buffer("b", torch.randn(3))
        self.plain, self.pair = torch.randn(3), (torch.randn(3), torch.randn(3))
        self.cache = SimpleNamespace(keys=[torch.randn(3)])
        self.step, self.count, self.seen, self.last = step, 0, [], None

    def forward(self, x):
        return self.step(self, x)

    def tensors(self):
        return self.a, self.b, self.plain, self.pair, self.cache.keys, self.seen


def assigns(self, x):
    self.a = self.a + x
    return self.a


def swaps(self, x):
    old, self.a, self.b = self.a, self.b, self.a + x
    return old, old[1:]


def outside_buffers(self, x):
    self.plain = self.plain * 0.5 + x
    self.pair = self.pair[1], self.pair[0] + x
    self.cache.keys[0] = self.cache.keys[0] - x
    return self.plain + self.pair[0] * self.cache.keys[0]


def adds_numbers(self, x):
    self.a += 1
    return x * self.a * self.plain.mul_(2)


def keeps_notes(self, x):
    self.count += 1
    self.last = self.plain = x * 2
    return x + self.a


def counts(self, x):
    self.count += 1
    return x * self.count


def grows(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum()


def starts_as_none(self, x):
    self.last = x if self.last is None else torch.maximum(x, self.last)
    return self.last * 2


def appends(self, x):
    self.seen.append(x)
    return torch.stack(self.seen).mean(0)


FORMS = {"child": nn.Sequential, "closure": lambda model: lambda x: model(x)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("step", [assigns, swaps, outside_buffers, adds_numbers, keeps_notes])
def test_state_lasts_and_the_model_is_left_alone(step, form):
    model = Stateful(step)
    reference = copy.deepcopy(model)
    program = fusewright.compile(FORMS[form](model), torch.randn(3))
    assert_same(model.tensors(), reference.tensors())
    assert (model.count, model.last) == (0, None)
    inputs = torch.randn(4, 3)
    assert_same([program(x) for x in inputs], [copy.deepcopy(reference(x)) for x in inputs])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("step", "name"), [(counts, "count"), (grows, "a"), (starts_as_none, "last"), (appends, "seen")]
)
def test_state_that_cannot_be_kept_is_refused(step, name, form):
    model = Stateful(step)
    reference = copy.deepcopy(model)
    with pytest.raises(fusewright.FusewrightError, match=rf"changes \S+\.{name}\b.*register_buffer"):
        fusewright.compile(FORMS[form](model), torch.tensor([0.1, 0.5, 2.0]))
    assert_same(model.tensors(), reference.tensors())
    assert (model.count, model.last) == (0, None)


def test_checking_size_one_leaves_a_closures_state_alone():
    total = torch.zeros(3)

    def add(x):
        return total.add_(x.sum(0) if x.shape[0] > 1 else x[0]).clone()

    program = fusewright.compile(add, torch.ones(4, 3), dynamic_shapes=({0: Dim.AUTO},))
    assert_same(total, torch.zeros(3))
    assert_same([program(torch.ones(size, 3)) for size in (1, 5)], [torch.ones(3), torch.full((3,), 6.0)])


def test_a_returned_view_of_an_updated_argument_is_a_view_of_that_argument():
    def fill_part(x):
        return x.chunk(3, 1)[0].add_(1)

    x = torch.zeros(4, 6)
    part = fusewright.compile(fill_part, (x.clone(),))(x)
    assert part.data_ptr() == x.data_ptr() and part.shape == (4, 2) and x.sum() == 8
