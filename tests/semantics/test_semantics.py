"""The programs on which tensor compilers commonly go wrong, each against eager."""

from functools import partial

import pytest
import torch
from semantics.cases import CASES
from semantics.check import compare, observe


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_eager(name):
    expected = observe(name, CASES[name], lambda fn: fn)
    compare(name, observe(name, CASES[name], partial(torch.compile, backend="fusewright")), expected)
