"""Has tracing take a recurrent layer as loops. By itself it unrolls each step, and so fixes the length."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.lowering.rules.recurrent import GATES, recurrence
from fusewright.lowering.table import aten
from fusewright.support import torch_dispatcher, torch_private


@contextlib.contextmanager
def recurrent_layers_as_loops() -> Iterator[None]:
    keys = torch_private.DispatchKey
    table = torch_private.decomposition_table
    with contextlib.ExitStack() as stack:
        for cell in GATES:
            op = getattr(aten, cell).input
            layers = functools.partial(_layers, cell, table[op])
            kernels = {keys.Autograd: layers, keys.CompositeImplicitAutograd: layers}
            stack.enter_context(torch_dispatcher.python_kernels(op, kernels))
            stack.enter_context(torch_private.replacing_item(table, op, layers))
        yield


def becomes_a_loop(tensors: Sequence[Tensor], dropout: float, train: bool) -> bool:
    """Whether a recurrent layer is traced as a loop, which has no derivative and is generated only for the CPU."""
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    is_plain = not (train and dropout) and not torch.is_autocast_enabled("cpu")
    return is_plain and not needs_gradients and all(each.is_cpu for each in tensors)


def _layers(
    cell: str,
    unrolled: Callable[..., Any],
    x: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    initial = [hx] if isinstance(hx, Tensor) else list(hx)
    if not becomes_a_loop([x, *initial, *params], dropout, train):
        return unrolled(x, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)
    directions = 1 + bidirectional
    count = len(params) // (num_layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    last = []
    for layer in range(num_layers):
        own = range(layer * directions, (layer + 1) * directions)
        input_weights, hidden_weights, *others = ([params[at * count + kind] for at in own] for kind in range(count))
        biases = [others.pop(0), others.pop(0)] if has_biases else [[], []]
        weights = input_weights, hidden_weights, *biases, others[0] if others else []
        x, *state = recurrence(cell, x, [each[own.start : own.stop] for each in initial], *weights)
        last.append(state)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*last, strict=True))
