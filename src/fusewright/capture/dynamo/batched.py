"""Batched gradients through a compiled backward, which then runs once for each.

AOTAutograd refuses them before they reach the graph, so the batch is taken apart above it, in its `autograd.Function`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.capture.dynamo.second_order import refusing_second_derivatives, remember_history
from fusewright.capture.passes.unfused import Reporter
from fusewright.ir.origin import Origin
from fusewright.ir.program import leaves, map_leaves
from fusewright.support import torch_private


@contextlib.contextmanager
def admitting_batched_gradients(report: Reporter) -> Iterator[None]:
    """Lets the graph that AOTAutograd compiles inside this context take batched gradients in its backward."""
    known = {*torch.autograd.Function.__subclasses__()}
    yield
    for function in {*torch.autograd.Function.__subclasses__()} - known:
        if function.__name__ == "CompiledFunction":
            function.backward = staticmethod(_admitting_batches(function.backward, report))  # type: ignore[method-assign]
            function.forward = staticmethod(_with_history(function.forward))  # type: ignore[method-assign]


def _with_history(forward: Callable[..., Any]) -> Callable[..., Any]:
    def remembering(context: Any, *inputs: Any) -> Any:
        remember_history(context, inputs)
        return forward(context, *inputs)

    return remembering


def _admitting_batches(backward: Callable[..., Any], report: Reporter) -> Callable[..., Any]:
    note = functools.cache(lambda: report(Origin("backward"), "its gradients are batched, so it runs once for each"))

    refusing = torch.compiler.disable(refusing_second_derivatives)

    def once(context: Any, *gradients: Any) -> Any:
        results = backward(context, *gradients)
        return refusing(context, results) if torch.is_grad_enabled() else results

    def by_sample(context: Any, gradients: Any) -> Any:
        note()
        return _by_sample(functools.partial(once, _Reusable(context)), gradients)

    is_in_transform = torch_private.is_in_transform
    is_in_legacy_vmap = torch_private.legacy_vmap_test()
    untraced = torch.compiler.disable(by_sample)

    def admitting(context: Any, *gradients: Any) -> Any:
        if is_in_transform() or is_in_legacy_vmap():
            return untraced(context, gradients)
        return once(context, *gradients)

    for each in (admitting, once):
        torch_private.skip_code(each.__code__)  # unlike `disable`, this costs a call nothing
    return admitting


class _Reusable:
    """A backward's context, whose saved tensors are unpacked once and last for the whole batch."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.saved_tensors = context.saved_tensors

    def maybe_clear_saved_tensors(self) -> None:
        """Keeps the saved tensors. Autograd itself clears them once backward has returned."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class _Batching(NamedTuple):
    """One level of `vmap`. `remove` moves its dimension to the front of a tensor, and `add` hides it again."""

    level: int
    remove: Callable[..., torch.Tensor]
    add: Callable[..., torch.Tensor]
    holds: Callable[[torch.Tensor], bool]


def _innermost_batching(tensors: Sequence[torch.Tensor]) -> _Batching | None:
    level_of = torch_private.transform_level
    level = max(map(level_of, tensors), default=-1)
    if any(torch_private.is_batched(each) and level_of(each) == level for each in tensors):
        steps = torch_private.remove_batch_dim, torch_private.add_batch_dim
        return _Batching(level, *steps, lambda each: level_of(each) == level)
    # `is_grads_batched` and `jacobian(vectorize=True)` use an older vmap, which they do not nest.
    if any(map(torch_private.is_legacy_batched, tensors)):
        steps = torch_private.remove_legacy_batch_dim, torch_private.add_legacy_batch_dim
        return _Batching(1, *steps, torch_private.is_legacy_batched)
    return None


def _by_sample(backward: Callable[..., Any], gradients: Any) -> Any:
    tensors = [each for each in leaves(gradients) if isinstance(each, torch.Tensor)]
    if (batching := _innermost_batching(tensors)) is None:
        # AOTAutograd is right to refuse the tensors of other transforms, such as `jvp`.
        is_plain = all(torch_private.transform_level(each) < 0 for each in tensors)
        with torch_private.outside_transforms() if is_plain else contextlib.nullcontext():
            return backward(*gradients)
    batches = {id(each): batching.remove(each, batching.level, 0, 0) for each in tensors if batching.holds(each)}
    count = len(next(iter(batches.values())))

    def pick(sample: int, leaf: object) -> object:
        if (batch := batches.get(id(leaf))) is None:
            return leaf
        # An empty batch still needs one run, for the shapes of the results.
        return batch[sample] if count else batch.sum(0)

    samples = [_by_sample(backward, map_leaves(functools.partial(pick, at), gradients)) for at in range(count or 1)]
    return tuple(
        None if parts[0] is None else batching.add(torch.stack(parts)[:count], 0, batching.level)
        for parts in zip(*samples, strict=True)
    )
