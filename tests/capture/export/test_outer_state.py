"""State outside a model's attributes: globals, nonlocals, classes, caches and Python's random numbers."""

import collections
import functools
import random

import numpy as np
import pytest
import torch
from served_models import assert_same
from torch import nn

import fusewright

SOURCE = """
import collections, functools, random, types
import numpy as np, torch

total, calls, settings = torch.zeros(2), 0, {"step": 0, "mean": torch.zeros(2)}
recent, own_random, own_numpy = collections.deque(maxlen=3), random.Random(0), np.random.default_rng(0)
is_ready, phase, registered = False, 'a', set()
seen, array, numbers = set(), np.zeros(1), iter(range(99))
other = types.ModuleType("other")
other.total = torch.zeros(2)

class Shared:
    total, count = torch.zeros(2), 0

class Slotted:
    __slots__ = ("total",)

slotted = Slotted()
slotted.total = torch.zeros(2)

def closure(start):
    def step(x):
        nonlocal start
        start = start + (x if isinstance(start, torch.Tensor) else 1)
        return x * start
    return step

summing, counting = closure(torch.zeros(2)), closure(0)

@functools.cache
def table(count):
    return torch.arange(count) * 2.0

def helper(x):
    global total, calls, made, is_ready, phase
    BODY

class Model(torch.nn.Module):
    def forward(self, x):
        return self.inner(x)

    def inner(self, x):
        return helper(x)
"""


def fresh(body):
    variables = {"__name__": "users_script"}
    exec(compile(SOURCE.replace("BODY", body), "users_script.py", "exec"), variables)
    return variables["Model"]()


CAPTURED = {
    "global": "total = total + x; return total * 1",
    "global in place": "total += 1; return total * x",
    "nonlocal": "return summing(x)",
    "entry": "settings['mean'] = settings['mean'] * 0.5 + x; return settings['mean'] * 1",
    "class": "Shared.total = Shared.total + x; return Shared.total * 1",
    "slot": "slotted.total = slotted.total + x; return slotted.total * 1",
    "other module": "other.total = other.total + x; return other.total * 1",
    "unread counter": "calls += 1; settings['step'] += 1; return x * 2",
    "unread log": "recent.append(x); return x * 2",
    "new variable": "made = x * 2; return made + 1",
    "set-up": "assert is_ready or not registered; registered.add(1); is_ready = True; return x * 2",
    "unread note": "phase = phase + 'a'; return x * 2",
    "import": "import this_lazy_module as lazy; return x * lazy.TABLE['scale']",
    "unread set": "seen.add(x * 2); return x * 2",
    "ignored draw": "draw = random.uniform(0, 1), np.random.random(); return x if x is None and draw[0] else x * 2",
    "seeded draw": "return x * random.Random(3).random() * np.random.default_rng(3).random()",
    "memoised": "return x * table(2)",
    "closure of the call": "step = closure(x); return step(x) + step(x)",
}
REFUSED = {
    "counter": ("calls += 1; return x * calls", "changes calls"),
    "flag": ("was, is_ready = is_ready, True; return x * 2 if was else x", "changes is_ready"),
    "late text": ("phase = phase + 'a'; return x * 2 if len(phase) > 9 else x", "changes phase"),
    "set": ("seen.add(len(seen)); return x * len(seen)", "changes seen"),
    "array": ("array[0] += 1; return x * float(array[0] > 50)", "changes array"),
    "rare draw": ("return x * 2 if random.random() > 1e-9 else x", "Python's `random`"),
    "imported from numpy": ("from numpy.random import rand; return x * rand()", "NumPy"),
    "late effect": ("calls += 1; return x * 2 if calls < 100 else x", "changes calls"),
    "nonlocal": ("return counting(x)", "changes start"),
    "entry": ("settings['step'] += 1; return x * min(settings['step'] // 50, 1)", r"changes settings\['step'\]"),
    "class": ("Shared.count += 1; return x * Shared.count", "changes Shared.count"),
    "log": ("recent.append(x); return sum(recent)", "changes recent"),
    "growing": ("total = torch.cat([total, x]); return total.sum()", "changes total"),
    "random": ("return x * random.random()", "Python's `random`"),
    "imported here": ("from random import gauss; return x * gauss(0, 1)", "Python's `random`"),
    "own random": ("return x * own_random.randrange(9)", "Python's `random`"),
    "numpy": ("return x * np.random.rand()", "NumPy"),
    "own numpy": ("return x * own_numpy.random()", "NumPy"),
}


@pytest.mark.parametrize("name", CAPTURED)
def test_state_is_captured_and_the_users_variables_are_left_alone(name, tmp_path, monkeypatch):
    (tmp_path / "this_lazy_module.py").write_text("TABLE = {}\ndef add():\n    TABLE['scale'] = 2\nadd()")
    monkeypatch.syspath_prepend(tmp_path)
    model, reference = fresh(CAPTURED[name]), fresh(CAPTURED[name])
    example = torch.tensor([0.5, 2.0])
    program = fusewright.compile(model, (example,))
    assert_same(example, torch.tensor([0.5, 2.0]))
    assert "made" not in model.forward.__globals__ and not model.forward.__globals__["seen"]
    for x in torch.randn(4, 2):
        expected = reference(x.clone())
        assert_same(program(x.clone()), expected)
        own = model(x.clone())
        assert type(own) is torch.Tensor
        assert_same(own, expected)


@pytest.mark.parametrize("name", REFUSED)
def test_other_state_is_refused_and_left_as_it_was(name):
    body, message = REFUSED[name]
    model, reference, x = fresh(body), fresh(body), torch.tensor([0.5, 2.0])

    def seeded(call):
        random.seed(0)
        np.random.seed(0)
        return call()

    def after_compile():
        with pytest.raises(fusewright.FusewrightError, match=message):
            fusewright.compile(model, (x,))
        return model(x)

    assert_same(seeded(after_compile), seeded(lambda: reference(x)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((each, "`random`") for each in ("random.Random()", "random.SystemRandom()", "np.random.default_rng()")),
        ("types.SimpleNamespace(random=lambda: next(numbers))", "the iterator numbers"),
    ],
)
def test_a_source_that_cannot_be_put_back_is_refused(source, message):
    with pytest.raises(fusewright.FusewrightError, match=message):
        fusewright.compile(fresh(f"return x * {source}.random()"), (torch.ones(2),))


def test_a_failed_capture_leaves_no_fake_tensor():
    model = fresh("total = total + x; return x if total.sum() > 0 else -x")
    with pytest.raises(fusewright.FusewrightError, match="control flow"):
        fusewright.compile(model, (torch.ones(2),))
    assert type(model.forward.__globals__["total"]) is torch.Tensor


def test_a_counter_of_a_module_that_matters_only_later_is_refused():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.seen = 0, collections.deque()

        def forward(self, x, use):
            self.steps += 1
            self.seen.append(1)
            return x * 2 if use(self) > 100 else x + 1

    for use in (lambda self: self.steps, lambda self: len(self.seen)):
        with pytest.raises(fusewright.FusewrightError, match="later calls depend on that"):
            fusewright.compile(functools.partial(Warming(), use=use), (torch.ones(2),))
