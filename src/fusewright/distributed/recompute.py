"""Carries a context into activation checkpointing's second run.

PyTorch switches function modes off during backward, and the `with` block may be over by then. The second run would
attend to this rank's keys alone, and give wrong gradients. There is no hook for this, so two methods are wrapped.
They change nothing for a checkpoint that is made outside a context.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from fusewright.distributed.groups import ShardingError
from fusewright.support import torch_private

_will_recompute = contextvars.ContextVar("will_recompute", default=False)


def check_visible_to_autograd() -> None:
    """Refuses attention inside a custom `autograd.Function`.

    The backward of a custom function would recompute, or differentiate by hand, an attention that is not ours.
    """
    is_hidden = not (
        torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch_private.is_fwd_grad_enabled()
    )
    if is_hidden and not _will_recompute.get():
        raise ShardingError(
            "context_parallel cannot follow attention into the backward of a custom autograd.Function: "
            "use torch.utils.checkpoint, or call ring_attention there"
        )


def carry_into_checkpoints(kind: type) -> None:
    """Has each checkpoint recompute within the function modes of this kind that it was made in."""

    def active() -> list[Any]:
        return [mode for mode in torch_private.function_modes() if isinstance(mode, kind)]

    def in_current_contexts(function: Callable[..., Any]) -> Callable[..., Any]:
        if not (contexts := active()):
            return function

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for context in [] if active() == contexts else contexts:
                    stack.enter_context(context)
                return function(*args, **kwargs)

        return recompute

    frame = torch_private.CheckpointFrame
    forward: Callable[..., Any] = CheckpointFunction.forward
    initialise = frame.__init__

    @functools.wraps(initialise)
    def initialise_frame(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        initialise(self, in_current_contexts(recompute_fn), *args, **kwargs)

    @functools.wraps(forward)
    def reentrant_forward(context: Any, function: Callable[..., Any], *args: Any) -> Any:
        token = _will_recompute.set(True)
        try:
            return forward(context, in_current_contexts(function), *args)
        finally:
            _will_recompute.reset(token)

    frame.__init__ = initialise_frame
    CheckpointFunction.forward = staticmethod(reentrant_forward)  # type: ignore[method-assign]
