"""Keeps the chunked scans of recurrent layers small and static while they are traced. Each would take minutes."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fusewright.support import torch_private

_ASKS_IF_EXPORTING = "is_torchdynamo_exporting"


@contextlib.contextmanager
def quick_scans(model: nn.Module) -> Iterator[None]:
    """Neither change alters an answer, beyond rounding."""
    remainder = torch.SymInt.__mod__
    solve = torch.linalg.solve_triangular

    def known_remainder(size: Any, divisor: Any) -> Any:
        """A scan pads by this to its own chunk, so the padded size becomes a constant."""
        is_below = isinstance(divisor, int) and torch_private.statically_known_true((size >= 0) & (size < divisor))
        return size if is_below else remainder(size, divisor)

    def solve_by_products(matrix: Tensor, right: Tensor, **options: Any) -> Any:
        is_plain = options == {"upper": False, "unitriangular": True} and isinstance(matrix.shape[-1], int)
        if is_plain and isinstance(matrix, torch_private.FakeTensor):
            return unit_lower_inverse(matrix) @ right
        return solve(matrix, right, **options)

    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(torch.SymInt, "__mod__", known_remainder))
        undo.enter_context(mock.patch.object(torch.linalg, "solve_triangular", solve_by_products))
        # For export, the delta rule solves its triangular system row by row, which is a thousand ops to a layer.
        for name in {type(each).__module__ for each in model.modules()}:
            if _unrolls_its_solver(source := sys.modules.get(name)):
                undo.enter_context(mock.patch.object(source, _ASKS_IF_EXPORTING, lambda: False))
        yield


def _unrolls_its_solver(source: Any) -> bool:
    if not hasattr(source, _ASKS_IF_EXPORTING):
        return False
    # Its functions are hidden inside wrappers that may fetch kernels.
    with contextlib.suppress(OSError):
        return "solve_triangular" in inspect.getsource(source)
    return False


def unit_lower_inverse(matrix: Tensor) -> Tensor:
    """The inverse of the lower triangle, with ones for its diagonal. Each round inverts diagonal blocks twice as large.

    [A 0]⁻¹   [ A⁻¹        0  ]
    [C B]   = [-B⁻¹ C A⁻¹  B⁻¹]
    """
    size = matrix.shape[-1]
    places = torch.arange(size)
    inverse = (places[:, None] == places).to(matrix.dtype).expand_as(matrix)
    for power in range((size - 1).bit_length()):
        blocks = places // 2**power
        is_corner = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ torch.where(is_corner, matrix, 0) @ inverse
    return inverse
