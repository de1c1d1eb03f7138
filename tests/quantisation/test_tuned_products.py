"""Tuning times quantised products too, and no schedule changes a bit of their results."""

import itertools
import re

import pytest
import torch
from built import arrays, assert_close, built
from quantised_checks import RUNNABLE, Decoder, Holding
from random_programs.guards import guarded
from torch import nn

import fusewright
from fusewright.cpu import codegen
from fusewright.cpu.products import candidates, emit_product
from fusewright.lowering.rules.experts import grouped_mm
from fusewright.runtime import tuning

ROWS = ({0: torch.export.Dim("rows", min=1)},)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))


def schedules_of(program):
    return {found for kernel in program.report.kernels for found in re.findall(r"schedule: (.*)", kernel.source)}


def two_layers():
    """The first rounds its own results, and the second ends within a panel."""
    return nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 75)).requires_grad_(False)


@pytest.mark.parametrize("target", ["host", *(name for name in RUNNABLE if name == "avx2")])
@pytest.mark.parametrize(("name", "dynamic_shapes"), [("int8", None), ("int4", ROWS)])
def test_every_candidate_gives_the_same_bits(target, name, dynamic_shapes, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    model = two_layers()
    x = torch.randn(101, 100)
    calls = [x, x[:1], x[:8]] if dynamic_shapes else [x]
    counts = []

    def nth_candidate(_schedules, contraction, target):
        known = candidates(contraction, target)
        counts.append(len(known))
        return known[number % len(known)]

    monkeypatch.setattr(tuning.Schedules, "choose", nth_candidate)
    results = []
    for number in itertools.count():
        with guarded():
            program = fusewright.compile(model, x, dynamic_shapes=dynamic_shapes, quantize=name)
            results.append(torch.cat([program(each) for each in calls]))
        assert torch.equal(results[-1], results[0]), schedules_of(program)
        if number == max(counts) - 1:
            break
    assert len(results) > 8


@pytest.mark.parametrize("name", ["int8", "int4", "bfloat16"])
def test_products_are_really_timed(name, monkeypatch):
    timings = []
    seconds_per_call = tuning.seconds_per_call
    monkeypatch.setattr(
        tuning, "seconds_per_call", lambda *args: timings.append(seconds_per_call(*args)) or timings[-1]
    )
    model = nn.Conv2d(64, 70, 3, padding=1).requires_grad_(False)
    x = torch.randn(1, 64, 9, 9)
    tuned = fusewright.compile(model, x, quantize=name, tune=True)
    assert timings and all(len(times) > 1 and min(times) > 0 for times in timings)
    exactly = {} if name == "bfloat16" else {"rtol": 0, "atol": 0}  # a float product may sum in another order
    torch.testing.assert_close(tuned(x), fusewright.compile(model, x, quantize=name)(x), **exactly)


def test_projections_that_share_a_launch_share_a_schedule(timed):
    model = Decoder().requires_grad_(False)
    tokens = torch.randint(300, (150,))
    tuned = fusewright.compile(model, tokens, quantize="int4", tune=True)
    plain = fusewright.compile(model, tokens, quantize="int4")
    assert schedules_of(tuned) != schedules_of(plain)
    assert torch.equal(tuned(tokens), plain(tokens))


def test_one_format_does_not_take_anothers_timing_from_the_cache(timed):
    model = nn.Linear(128, 64).requires_grad_(False)
    for name in ("int8", "int4", "int8"):
        fusewright.compile(model, torch.randn(50, 128), quantize=name, tune=True)
    assert len(timed) == 2


def test_winners_reach_archives_and_built_libraries(timed, monkeypatch, tmp_path):
    model = two_layers()
    x = torch.randn(101, 100)
    plain = fusewright.compile(model, x, quantize="int8")
    fusewright.compile(model, x, quantize="int8", tune=True).save(tmp_path / "tuned.fw")
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "elsewhere"))
    recompiled = fusewright.load(tmp_path / "tuned.fw", recompile=True)
    assert schedules_of(recompiled) == {*timed} != schedules_of(plain)
    assert torch.equal(recompiled(x), plain(x))

    emitted = set()

    def recording(name, kernel, schedule, target):
        emitted.add(str(schedule))
        return emit_product(name, kernel, schedule, target)

    loaded = fusewright.load(tmp_path / "tuned.fw")
    monkeypatch.setattr(codegen, "emit_product", recording)
    library = built(loaded, tmp_path / "library")
    assert emitted >= {*timed}
    assert_close(library.load()(arrays(x)), plain(x), rtol=1e-5, atol=1e-5)


def test_an_expert_is_timed_though_its_weights_and_rows_come_from_data(monkeypatch):
    def experts(x, weight):
        return grouped_mm(x, weight.mT, offs=torch.tensor([20, 20, 48], dtype=torch.int32))

    model = Holding(experts, 3, 64, 128).requires_grad_(False)
    x = torch.randn(48, 128)
    timed = []
    seconds_per_call = tuning.seconds_per_call
    monkeypatch.setattr(tuning, "seconds_per_call", lambda *args: timed.append(args[0]) or seconds_per_call(*args))
    tuned = fusewright.compile(model, x, quantize="int8", tune=True)
    assert any(each.format.is_rounded for each in timed)
    assert torch.equal(tuned(x), fusewright.compile(model, x, quantize="int8")(x))
