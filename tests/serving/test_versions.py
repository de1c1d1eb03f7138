"""A program has code for its whole range of sizes before its first call."""

import itertools
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import run_python
from served_models import Listener, assert_same, with_known_weights
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.capture.export import enumeration, retrace
from fusewright.program import weights
from fusewright.runtime import library
from fusewright.serving.program import instance_of
from fusewright.support.trace import ARTIFACTS

ANY = Dim.AUTO


def compiled(model, *shape, dims):
    return fusewright.compile(model, (torch.randn(shape),), dynamic_shapes=(dict.fromkeys(dims, ANY),))


def versions_with_kernels(program):
    return sum(bool(each.code) for each in instance_of(program).executables.versions)


def gaps(program):
    return [each.reason for each in instance_of(program).executables.gap.fallbacks]


def forbid_compiling(monkeypatch):
    for owner, name in ((retrace, "FakeInputs"), (library, "load"), (library, "cached_object")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("a call compiles"))


def assert_as_eager(program, model, shapes):
    for shape in shapes:
        x = torch.randn(shape)
        try:
            with torch.no_grad():
                expected = model(x.clone())
        except (RuntimeError, IndexError) as error:
            with pytest.raises((type(error), fusewright.FusewrightError)):
                program(x)
        else:
            torch.testing.assert_close(found := program(x), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
            strides = zip(found.shape, found.stride(), expected.stride(), strict=True)
            assert not found.numel() or all(size < 2 or ours == eager for size, ours, eager in strides)


def attention(x):
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    masked = F.scaled_dot_product_attention(heads, heads, heads, x[:, None, None, :, 0] < 9)
    written_out = (heads @ heads.mT).softmax(-1) @ masked
    return written_out.transpose(1, 2).reshape(x.shape) @ torch.eye(8)


@pytest.mark.parametrize(
    ("model", "example", "dims"),
    [
        (nn.Sequential(nn.Conv1d(2, 4, 3, stride=2, padding=1), nn.ReLU()), (4, 2, 9), (0, 2)),
        (attention, (4, 9, 8), (0, 1)),
    ],
    ids=["convolution", "attention"],
)
def test_one_version_serves_all_sizes_that_have_elements(model, example, dims, monkeypatch):
    program = compiled(model, *example, dims=dims)
    assert versions_with_kernels(program) == 1
    forbid_compiling(monkeypatch)
    pairs = (dict(zip(dims, each, strict=True)) for each in itertools.product((0, 1, 2, 16), repeat=2))
    assert_as_eager(program, model, ([each.get(dim, size) for dim, size in enumerate(example)] for each in pairs))
    assert not gaps(program)


def writes_through_reshape(x):
    y = x * 2
    y.transpose(1, 2).reshape(x.shape[0] * 3, x.shape[1]).add_(1)
    return y


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.squeeze() + 1,
        lambda x: x.amax(1) + x.mean(1),
        lambda x: x.sum(0).view(x.shape[1], -1),
        writes_through_reshape,
    ],
    ids=["squeeze", "reductions", "ambiguous view", "write through a reshape"],
)
def test_further_versions_are_made_ahead_and_stored(model, monkeypatch):
    program = compiled(model, 4, 5, 3, dims=(0, 1))
    monkeypatch.setattr(retrace, "FakeInputs", None)
    program = pickle.loads(pickle.dumps(program)).clone()
    forbid_compiling(monkeypatch)
    assert_as_eager(program, model, itertools.product((0, 1, 2, 7), (0, 1, 2, 7), [3]))
    assert not gaps(program)


@pytest.mark.parametrize("has_elements", [False, True], ids=["only empty results", "others too"])
def test_an_empty_batch_does_not_excuse_a_bad_index(has_elements):
    def model(x, at):
        return x.select(1, at), x.sum(0) if has_elements else None

    program = fusewright.compile(model, (torch.ones(4, 5), 3), dynamic_shapes=({0: ANY, 1: ANY}, Dim.DYNAMIC))
    assert_same(program(x := torch.ones(0, 7), 6), model(x, 6))
    for length, at in ((7, 7), (3, 4)):
        with pytest.raises(IndexError):
            program(torch.ones(0, length), at)


def test_a_loaded_program_never_imports_dynamo(tmp_path):
    model, sounds = with_known_weights(Listener()), [torch.randn(n, 2, t) for n, t in [(0, 3), (1, 1), (16, 2)]]
    fusewright.compile(model, (torch.randn(3, 2, 9),), dynamic_shapes=Listener.SHAPES).save(tmp_path / "listener.fw")
    compiled(lambda x: x.amax(0), 4, 3, dims=[0]).save(tmp_path / "amax.fw")
    torch.save([(each, model(each).detach()) for each in sounds], tmp_path / "calls.pt")
    run_python(f"""
import os, sys, torch, fusewright
os.chdir({str(tmp_path)!r})
program, largest = fusewright.load("listener.fw"), fusewright.load("amax.fw")
for sound, expected in torch.load("calls.pt"):
    for found in program(sound), program.run_into(torch.empty_like(expected), sound):
        assert found.shape == expected.shape and torch.allclose(found, expected, atol=1e-4)
    program.profile(sound)
try:
    largest(torch.ones(0, 3))
except IndexError:
    assert largest(torch.ones(2, 3)).tolist() == [1, 1, 1]
else:
    sys.exit("an empty maximum was accepted")
assert "torch._dynamo" not in sys.modules and fusewright.stats()["kernels_compiled"] == 0
""")


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.project = nn.Conv1d(2, 2, 1), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x):
        return self.total.add_(self.project(self.convolution(x)).sum(0) + 1), x.squeeze() * 2


def test_versions_share_state_and_empty_ones_unpack_no_weights(monkeypatch):
    monkeypatch.setattr(weights.Weights, "keep", lambda self, name, tensor: kept.add(name) or tensor)
    model, kept = Tally(), set()
    program = compiled(model, 4, 2, 3, dims=[0])
    monkeypatch.setattr("fusewright.serving.packed.unpack_view", None)
    for x in (torch.randn(rows, 2, 3) for rows in (3, 0, 1, 2)):
        assert_same(program(x), model(x))
    assert not gaps(program)
    assert kept.isdisjoint({"convolution.weight", "project.weight"})


def test_a_buffer_that_only_one_version_updates_is_state_in_all():
    total = torch.zeros(4, 3)

    def model(x):
        # This is a view, and so an update, only for a single row.
        total[: x.shape[0]].t().reshape(-1).add_(1)
        return x + total.sum()

    program = fusewright.compile(model, (torch.ones(3, 3),), dynamic_shapes=({0: Dim("rows", min=1, max=3)},))
    for x in (torch.ones(rows, 3) for rows in (2, 1, 3)):
        assert_same(program(x), model(x))


def test_beyond_the_limit_the_graph_runs_in_aten_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(enumeration, "MOST_FURTHER_TRACES", 0)
    monkeypatch.setattr(
        "fusewright.support.trace.loggers",
        lambda: dict.fromkeys(ARTIFACTS, logging.getLogger("quiet")) | {"perf_hints": logging.getLogger("hints")},
    )
    model = Tally()
    with caplog.at_level(logging.DEBUG, "hints"):
        program = fusewright.compile(model, (torch.ones(4, 2, 3),), dynamic_shapes=({0: Dim("rows")},))
    assert "the whole graph runs in ATen" in caplog.text
    program = pickle.loads(pickle.dumps(program))
    (fallback,) = program.report.fallbacks
    assert "such as rows = 1, because the limit of 0 further versions" in fallback.reason
    forbid_compiling(monkeypatch)
    inputs = [torch.randn(rows, 2, 3) for rows in (1, 3, 0, 1)]
    assert_same([program(x) for x in inputs], [[each.clone() for each in model(x)] for x in inputs])
    assert [row.name for row in program.profile(inputs[0])] == ["the whole graph"]
    assert_same(program.run_into([torch.empty(2, 3), torch.empty(2, 3)], inputs[0]), model(inputs[0]))


def test_many_symbols_take_few_traces(monkeypatch):
    traces, trace = [], retrace._trace
    monkeypatch.setattr(retrace, "_trace", lambda *args: traces.append(None) or trace(*args))

    def model(parts):
        return torch.stack([each.sum() for each in parts])

    program = fusewright.compile(model, ([torch.ones(2 + n) for n in range(5)],), dynamic_shapes=([{0: ANY}] * 5,))
    assert len(traces) == 1 + enumeration.MOST_FURTHER_TRACES and gaps(program)
    parts = [torch.randn(n % 3) for n in range(5)]
    assert_same(program(parts), model(parts))


def test_compile_ends_although_a_loop_would_not_on_made_up_data():
    def doubled(x):
        return torch.while_loop(lambda x: x.abs().sum() < 100, lambda x: (x * 2,), (x,))[0]

    def model(x):
        return torch.cond(x.sum() < 1000, doubled, lambda x: F.linear(x, x.new_ones(3, 3)), (x,))

    program = compiled(model, 4, 3, dims=[0])
    assert_same(program(torch.ones(1, 3)), torch.full((1, 3), 64.0))
    assert_same(program(torch.full((2, 3), 500.0)), torch.full((2, 3), 1500.0))


def test_compile_stores_no_huge_tensor_that_fusion_removes(monkeypatch):
    def model(x, y):
        return x.sum() + (y[:, None] - y).abs().sum()

    tried, trial = [], enumeration._trial_results

    def small_trial(model, symbols, state):
        assert max(symbols.values()) < 100
        return tried.append(symbols) or trial(model, symbols, state)

    monkeypatch.setattr(enumeration, "_trial_results", small_trial)
    program = fusewright.compile(model, (torch.ones(3), torch.ones(200_000)), dynamic_shapes=({0: ANY}, {0: ANY}))
    assert tried and "too much memory" in gaps(program)[0]
    assert_same(program(x := torch.ones(0), y := torch.randn(5)), model(x, y))
