"""Fusewright: a fusion compiler and static runtime for PyTorch.

    fast = torch.compile(model, backend="fusewright")

The names here are the public interface. Every other module is internal.
"""

from fusewright.errors import FusewrightError
from fusewright.frontend.explain import explain
from fusewright.runtime.status import empty_cache, stats

__all__ = ["FusewrightError", "empty_cache", "explain", "stats"]
