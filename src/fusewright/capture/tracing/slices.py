"""Gives a slice a size in terms of its bounds, where tracing cannot tell whether they lie within the dimension.

PyTorch 2.11 makes up a size there, as if it depended on data, and a model that then compares it cannot be exported for
sizes of 1. Later releases clamp the bound themselves.
"""

import contextlib
from typing import Any

import torch

from fusewright.support import torch_private


def clamping_slice_bounds() -> contextlib.AbstractContextManager[object]:
    place_of = torch_private.place_of_slice_bound

    def clamped(size: Any, bound: Any) -> Any:
        # With a size from data, Dynamo has made one up already, and tracing again must make up the same.
        if (place := place_of(size, bound)) is not None or torch_private.has_sizes_from_data((size, bound)):
            return place
        if torch_private.statically_known_true(bound >= 0):
            return torch.sym_min(bound, size)
        # In this form it can be proved to lie before the end.
        return size - torch.sym_min(-bound, size) if torch_private.statically_known_true(bound < 0) else None

    return torch_private.replacing("place_of_slice_bound", clamped)
