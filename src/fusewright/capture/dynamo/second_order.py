"""Makes a second derivative through a compiled backward an error, where it would silently be zero.

AOTAutograd raises only if backward takes a tensor that depends on what is differentiated. A saved intermediate has no
history, so `hessian` finds no path to its input, and takes that for a derivative of zero.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.support.errors import FusewrightError

_NOTHING = torch.empty(0, device="cpu")


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, gradient: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise FusewrightError(
            "torch.compile does not support double backward. Use torch.func's transforms inside the compiled function"
        )


def remember_history(context: Any, inputs: Sequence[Any]) -> None:
    """Keeps, with a forward's context, an empty tensor that depends on the inputs which are no leaves."""
    if computed := [each for each in inputs if getattr(each, "grad_fn", None) is not None]:
        tie: Any = _NotDifferentiable.apply
        with torch.enable_grad():
            context.history = tie(_NOTHING, *computed)


def refusing_second_derivatives(context: Any, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """A backward's results under `create_graph`, with a path to all that its forward depends on."""
    leaves = [source.variable for source, _ in context.next_functions if hasattr(source, "variable")]
    tie: Any = _NotDifferentiable.apply
    history = getattr(context, "history", None)
    return tuple(each if each is None else tie(each, history, *leaves) for each in gradients)
