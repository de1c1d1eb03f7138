"""Makes a second derivative through a compiled backward an error, where it would silently be zero.

AOTAutograd raises only if backward takes a tensor that depends on what is differentiated. A saved intermediate has no
history, so `hessian` finds no path to its input, and takes that for a derivative of zero.
"""

from typing import Any

import torch

from fusewright.support.errors import FusewrightError


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, gradient: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise FusewrightError(
            "torch.compile does not support double backward. Use torch.func's transforms inside the compiled function"
        )


def _leaves_under(node: Any) -> list[torch.Tensor]:
    seen: set[Any] = set()
    pending = [node]
    while pending:
        sources = {source for source, _ in pending.pop().next_functions if source is not None} - seen
        seen |= sources
        pending += sources
    return [each.variable for each in seen if each.name() == "torch::autograd::AccumulateGrad"]


def refusing_second_derivatives(context: Any, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """A backward's results under `create_graph`, with a path to every leaf that its forward depends on."""
    leaves = _leaves_under(context)
    tie: Any = _NotDifferentiable.apply
    return tuple(each if each is None else tie(each, *leaves) for each in gradients)
