"""How a compiled result differs from eager's, in enough detail to tell whether two backends fail in the same way.

A failure is a dict from a place, such as "output 0" or "strides", to the Difference there. It is empty if all is well.
"""

import contextlib
import re
from dataclasses import dataclass
from unittest import mock

import torch

from fusewright import pipeline
from fusewright.support.errors import CaptureError


@dataclass(frozen=True)
class Difference:
    message: str
    found: object  # what the backend gave
    atol: float | None = None  # for a tensor; None stands for PyTorch's default tolerances

    def is_same_as(self, other):
        if not (isinstance(self.found, torch.Tensor) and isinstance(other.found, torch.Tensor)):
            return type(self.found) is type(other.found) and self.found == other.found
        return why_not_close(self.found, other.found, self.atol) is None


def why_not_close(got, wanted, atol=None):
    if got.dtype == wanted.dtype and not got.is_complex() and torch.equal(got, wanted):
        return None
    try:
        torch.testing.assert_close(got, wanted, rtol=None if atol is None else 0, atol=atol, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def raised(error):
    """Two errors are the same if they have one class and one first line, once the compilers' wrappers are taken off."""
    error = getattr(error, "inner_exception", error)
    if isinstance(error, CaptureError) and error.__cause__:
        error = error.__cause__
    kind, text = type(error).__name__, str(error).strip()
    if assertion := re.match(r"Runtime assertion failed for .* on node '\w+'", text):
        # Tracing wrote it, and it is the same whether Python or generated code tests it.
        kind, text = "RuntimeError", assertion[0]
    first_line = re.sub(r"\b(0x[0-9a-f]+|[su]\d+)\b", "", text.partition("\n")[0])  # addresses and symbols vary
    return Difference(f"{kind}: {' '.join(text.split())[:400]}", (kind, first_line))


def is_same_failure(ours, theirs):
    """Whether they are wrong wherever we are, and give what we give there."""
    return all(place in theirs and each.is_same_as(theirs[place]) for place, each in ours.items())


def describe(failure):
    return "; ".join(f"{place}: {each.message}" for place, each in failure.items())


@contextlib.contextmanager
def compiled_graphs():
    """Yields a list that gains an item for each graph that reaches Fusewright's compiler."""
    seen, compile_graph = [], pipeline.compile_graph

    def counting(*args, **kwargs):
        seen.append(None)
        return compile_graph(*args, **kwargs)

    with mock.patch.object(pipeline, "compile_graph", counting):
        yield seen
