import contextlib
import functools

import torch

import fusewright

compiled = functools.partial(torch.compile, backend="fusewright")


@contextlib.contextmanager
def generated_code(*, runs):
    """Checks whether any compiled graph is called inside."""
    before = fusewright.stats()["calls"]
    yield
    assert (fusewright.stats()["calls"] > before) == runs
