"""Calls with sizes and integers that eager refuses, under guard pages. Each must raise, and the next must work."""

import collections
import itertools
import os
from unittest import mock

import pytest
import torch
from random_programs.guards import guarded
from safety import refusals
from torch.export import Dim

import fusewright

F = torch.nn.functional
WEIGHT = torch.ones(3, requires_grad=True)
SIZES, INTEGERS = (1, 2, 3, 4, 7), (1, 2, 3, 4, 5, 9, 10**9, 2**62)

# Each function with an example's shapes and integers, all of which are dynamic.
CASES = {
    "select": (lambda x, n: x[n] * 1, (4, 3), 2),
    "select_column_of_view": (lambda x, n: x[1:][:, -n] * 1, (4, 3), 2),
    "select_constant": (lambda x: x.t()[2] * 1, (4, 3)),
    "write_row": (lambda x, n: x[n].fill_(-1) * 1, (4, 3), 2),
    "return_row": (lambda x, n: (x * 2)[n], (4, 3), 2),
    "narrow": (lambda x, n, m: x.narrow(0, n, m) * 1, (7,), 2, 3),
    "as_strided": (lambda x, n, m: (x * 2).as_strided((n,), (m,), 1)[:1] * 1, (7,), 3, 2),
    "as_strided_offset": (lambda x, n: (x * 2)[1:].as_strided((2,), (1,), n).sum(), (7,), 2),
    "select_scatter": (lambda x, y, n: x.select_scatter(y, 1, n), (4, 3), (4,), 2),
    "slice_scatter": (lambda x, y, n: x.slice_scatter(y, 0, n, None, 2), (7,), (3,), 2),
    "diagonal_scatter": (lambda x, y: x.diagonal_scatter(y, 1), (4, 3), (2,)),
    "gather": (lambda x, y: x.gather(1, y.long() * 0), (4, 3), (2, 5)),
    "reflect": (lambda x, n: F.pad(x, (n, 1), mode="reflect"), (2, 4), 2),
    "unfold": (lambda x: x.unfold(1, 3, 2) * 1, (2, 7)),
}


def _arguments(example):
    return [each if type(each) is int else torch.randn(each) for each in example]


def _variations(example):
    """The example with one or two of its numbers changed."""
    places = [
        (at, dim) for at, each in enumerate(example) for dim in ([None] if type(each) is int else range(len(each)))
    ]
    for pair in itertools.combinations(places, 2):
        for numbers in itertools.product(*(INTEGERS if dim is None else SIZES for _, dim in pair)):
            varied = [each if type(each) is int else list(each) for each in example]
            for (at, dim), number in zip(pair, numbers, strict=True):
                varied[at] = number if dim is None else [*varied[at][:dim], number, *varied[at][dim + 1 :]]
            yield varied


def _copies(arguments):
    return [each if type(each) is int else each.clone() for each in arguments]


@pytest.mark.parametrize("name", CASES)
def test_a_program_raises_where_eager_does(name):
    function, *example = CASES[name]
    shapes = [Dim.DYNAMIC if type(each) is int else [Dim.AUTO] * len(each) for each in example]
    verdicts = collections.Counter()
    with guarded():
        program = fusewright.compile(function, tuple(_arguments(example)), dynamic_shapes=shapes)
        for varied in _variations(example):
            ours, theirs = _copies(arguments := _arguments(varied)), _copies(arguments)
            try:
                expected = function(*theirs)
            except (RuntimeError, IndexError) as refusal:
                with pytest.raises((type(refusal), fusewright.support.errors.ArgumentError)):
                    program(*ours)
                torch.testing.assert_close(ours, arguments)
                verdicts["refused"] += 1
                continue
            try:
                torch.testing.assert_close((program(*ours), ours), (expected, theirs))
                verdicts["accepted"] += 1
            except fusewright.support.errors.ArgumentError:  # export recorded a condition on these sizes
                pass
    assert verdicts["refused"] and verdicts["accepted"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).as_strided((8,), (1,)).sum(),
        lambda x: (x * 2).as_strided((2,), (1,), 2)[:1] + 1,
        lambda x: torch.ones(8, 2).select_scatter(x, 1, 0),
        lambda x: torch.ones(2, 2).select_scatter(x, 1, 0),
        lambda x: torch.ones(8).slice_scatter(x, 0),
        lambda x: torch.ones(8).slice_scatter(x, 0, 6),
        lambda x: torch.addmm(x.expand(2, 3), x[:1, None], x[None]),
        lambda x: F.soft_margin_loss(x[:1], x),
        lambda x: F.binary_cross_entropy_with_logits(x, x, x[:, None]),
        lambda x: F.nll_loss(x.expand(2, 3, 3, 3), torch.zeros(2, 3, 2, dtype=torch.int64)),
        lambda x: F.nll_loss(x.expand(2, 3, 3, 3) * WEIGHT, torch.zeros(2, 3, 2, dtype=torch.int64)),
        lambda x: F.group_norm(x.expand(2, 3), 1, x[:1]),
        lambda x: F.batch_norm(x.expand(2, 3), x[:2], x),
        lambda x: F.batch_norm(x.expand(2, 3), x.repeat(2), x.repeat(2)),
        lambda x: F.layer_norm(x.expand(2, 3), [3], x[:1]),
        lambda x: F.conv1d(x.expand(1, 3, 3), x.expand(2, 3, 3), x),
        lambda x: F.scaled_dot_product_attention(*[x.expand(1, 1, 3, 3).contiguous()] * 3, attn_mask=x.expand(2, 3)),
    ],
)
def test_the_backend_raises_where_eager_does(function, dynamic):
    with pytest.raises(RuntimeError):
        function(torch.ones(3))
    with guarded(), pytest.raises(RuntimeError) as raised:
        torch.compile(function, backend="fusewright", dynamic=dynamic)(torch.ones(3))
    assert not isinstance(raised.value, fusewright.support.errors.CompileError)


def _cube(x):
    return x[:, None, None] * x[:, None] * x


@pytest.mark.parametrize("target", ["host", "triton-interpreter"])
@pytest.mark.parametrize("function", [lambda x: _cube(x).cumsum(0)[-1, -1] * 1, lambda x: _cube(x).sum(), _cube])
def test_sizes_that_overflow_are_refused(function, target):
    """The cube of 2**21 floats takes 2**65 bytes, and that of 2**22 has 2**66 elements."""
    with mock.patch.dict(os.environ, FUSEWRIGHT_TARGET=target):
        fast, small = torch.compile(function, backend="fusewright", dynamic=True), torch.randn(5)
        for length in (2**21, 2**22, 2**20):
            torch.testing.assert_close(fast(small), function(small))
            with pytest.raises(RuntimeError, match="too large"):
                fast(torch.ones(length))
    assert fusewright.stats()["arena_bytes_in_use"] == 0


def test_an_arena_that_cannot_be_had_leaves_the_program_usable():
    function, small = lambda x: _cube(x).cumsum(0)[-1, -1] * 1, torch.randn(5)
    program = fusewright.compile(function, (small,), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(fusewright.FusewrightError, match="allocate"):
        program(torch.ones(2**17))
    torch.testing.assert_close(program(small), function(small))


@pytest.mark.parametrize("name", ["select_scatter", "slice_scatter", "diagonal_scatter", "nn.functional.nll_loss"])
def test_guards_and_checks_agree_with_eager(name):
    counts = collections.Counter()
    assert not list(refusals.differences_in(name, counts, set()))
    # There, none of the sizes that eager refuses gets past tracing.
    is_left_to_tracing = name == "diagonal_scatter" and torch.__version__.startswith("2.11")
    assert counts["accepted"] and counts["refused before our checks" if is_left_to_tracing else "refused"]
