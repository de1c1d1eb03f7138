"""The tables that the CPU back end is tested with, run through Triton."""

import contextlib
from functools import partial

import pytest
import torch
from gpu_checks import needs_triton, placed, slice_of, through_triton
from random_programs import compare as random_compare
from random_programs.generate import FAMILY, Program
from semantics.cases import CASES
from semantics.check import compare, observe

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore")]
COMPILED_CASES = slice_of(CASES, 4)


@pytest.mark.parametrize(("place", "name"), placed(CASES, len(CASES)))
def test_semantics(place, name):
    expected = observe(name, CASES[name], lambda fn: fn)
    with through_triton(place, compiles=name in COMPILED_CASES):
        compare(name, observe(name, CASES[name], partial(torch.compile, backend="fusewright")), expected)


@pytest.mark.parametrize(("place", "first"), placed(range(0, 12 * FAMILY, FAMILY), 1, on_gpu=3))
def test_random_programs(place, first, monkeypatch):
    """All but the last of a family are one graph. The last has dynamic sizes."""
    monkeypatch.setattr(random_compare, "compiling_for", lambda target: contextlib.nullcontext())
    *static, dynamic = map(Program, range(first, first + FAMILY))
    with through_triton(place):
        random_compare.check_together(static)
    with through_triton(place, compiles=True):
        random_compare.check(dynamic)
