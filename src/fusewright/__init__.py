"""Fusewright: a fusion compiler and static runtime for PyTorch.

    fast = torch.compile(model, backend="fusewright")
    program = fusewright.compile(model, args)

The names here are the public interface. Every other module is internal.
"""

from fusewright.report.explain import explain
from fusewright.runtime.status import empty_cache, stats
from fusewright.serving.program import Program, compile, load
from fusewright.support.errors import FusewrightError

__all__ = ["FusewrightError", "Program", "compile", "empty_cache", "explain", "load", "stats"]
