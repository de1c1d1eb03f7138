import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import traced
from torch import nn

import fusewright
from fusewright import loader, pipeline
from fusewright.cpu.products import candidates
from fusewright.llvm.target import host_target
from fusewright.runtime import tuning


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))


def schedules_of(program):
    return [found for kernel in program.report.kernels for found in re.findall(r"schedule: (.*)", kernel.source)]


class NthCandidate(tuning.Schedules):
    def __init__(self, number):
        super().__init__()
        self.number, self.count = number, None

    def choose(self, contraction, target):
        known = candidates(contraction, target)
        self.count = len(known)
        return known[self.number]


def weight_gradient(upstream, x, weight):
    settings = [2, 2], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False]
    return torch.ops.aten.convolution_backward(upstream, x, weight, None, *settings)[1]


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda a, b: a.T @ b, [(150, 70), (150, 75)]),
        (F.linear, [(9, 100), (40, 100)]),
        (F.conv2d, [(1, 40, 17, 16), (36, 40, 3, 3)]),
        (weight_gradient, [(5, 20, 9, 9), (5, 6, 17, 17), (20, 6, 3, 3)]),
    ],
    ids=["transposed", "thin", "convolution", "weight gradient"],
)
def test_every_candidate_gives_eagers_answer(fn, shapes):
    args = [torch.randint(-4, 5, shape).float() for shape in shapes]  # any order of sums is exact
    graph = traced(lambda *args: (fn(*args),), *args)
    for number in itertools.count():
        compilation = pipeline.compile_graph(graph, host_target(), schedules=(chooser := NthCandidate(number)))
        assert torch.equal(loader.interpreter(compilation)(args)[0], fn(*args)), number
        if number == chooser.count - 1:
            break
    assert number > 0


def test_real_timing_leaves_the_answers_and_the_generator_alone():
    model, x = nn.Linear(40, 48).requires_grad_(False), torch.randn(50, 40)
    state, rows = torch.get_rng_state(), ({0: torch.export.Dim("rows", min=1)},)
    program = fusewright.compile(model, x, dynamic_shapes=rows, tune=True)
    assert torch.equal(torch.get_rng_state(), state)
    for each in (x, x[:1], torch.randn(700, 40)):
        torch.testing.assert_close(program(each), model(each))


def test_winners_are_kept_in_the_cache_and_in_archives(timed, monkeypatch, tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).requires_grad_(False), torch.randn(99, 64)
    plain = schedules_of(fusewright.compile(model, x))
    assert not timed
    program = fusewright.compile(model, x, tune=True)
    assert len(timed) == 1  # the layers have one shape
    assert {*schedules_of(program)} == {*timed} != {*plain}
    assert schedules_of(fusewright.compile(model, x, tune=True)) == schedules_of(program)
    assert schedules_of(fusewright.compile(model, x)) == plain

    program.save(tmp_path / "tuned.fw")
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "elsewhere"))
    fusewright.load(tmp_path / "tuned.fw").save(tmp_path / "again.fw")
    recompiled = fusewright.load(tmp_path / "again.fw", recompile=True)
    assert schedules_of(recompiled) == schedules_of(program)
    assert len(timed) == 1
    torch.testing.assert_close(recompiled(x), model(x))


def test_max_autotune_tunes_forward_and_backward(timed):
    layer, x = nn.Linear(64, 80), torch.randn(99, 64, requires_grad=True)
    compiled = torch.compile(layer, backend="fusewright", mode="max-autotune")
    got, want = (torch.autograd.grad(each(x).sin().sum(), [x, layer.weight]) for each in (compiled, layer))
    torch.testing.assert_close(got, want)
    assert len(timed) == 3


def test_a_stored_schedule_that_is_no_candidate_is_ignored(timed):
    args = torch.randn(99, 64), torch.randn(64, 64)
    graph, schedules = traced(lambda a, b: (a @ b,), *args), tuning.Schedules(tunes=True)

    def source(schedules):
        return pipeline.compile_graph(graph, host_target(), schedules=schedules).kernels[0].text

    assert source(schedules) != source(None)
    for absurd in (timed[0].replace("KC ", "KC 9999"), 7):
        assert source(tuning.Schedules(dict.fromkeys(schedules.winners, absurd))) == source(None)


def test_tune_must_be_a_bool():
    with pytest.raises(fusewright.FusewrightError, match="tune takes True or False"):
        fusewright.compile(torch.relu, torch.ones(2), tune="yes")
