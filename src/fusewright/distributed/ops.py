"""Sharded attention as a pair of opaque operators.

The partitioner therefore cannot drop an exchange whose block one rank ignores, nor save another rank's keys for
backward, and the traced graph does not grow with the world. They are expanded only when a graph is lowered.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.distributed import standalone
from fusewright.distributed.exchanges import run_exchange
from fusewright.distributed.generated import expand, has_kernels
from fusewright.distributed.plan import Plan, agree_on
from fusewright.distributed.portable import Portable
from fusewright.ir.buffer import Strided
from fusewright.lowering.table import Lowering, rule

_SETTINGS = "str group, bool is_causal, float? scale, str layout, str exchange"
_ops: Any = torch.ops.fusewright


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *, is_backward: bool) -> list[Tensor]:
    like: dict[str, Any] = {"dtype": query.dtype, "device": query.device}
    # Kernels are generated for one number of heads and one depth, so a trace is made to guard them.
    for x in (query, key, value):
        int(x.size(1)), int(x.size(3))
    if is_backward:
        return [standalone.empty(x.shape, standalone.has_positions_first(x), **like) for x in (query, key, value)]
    return [
        standalone.empty((*query.shape[:3], value.size(3)), standalone.has_positions_first(query), **like),
        query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32)),
        torch.empty((), dtype=torch.int64, device="cpu"),
    ]


def _run(op: Any, tensors: Sequence[Tensor], ticket: Tensor | None, settings: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Runs either operator in eager: as a compiled program where it has kernels, or else through ATen."""
    query, key, value, *saved = tensors
    plan = Plan.of(query.size(3), *settings)
    operands = [*tensors, *([] if ticket is None else [ticket])]
    if has_kernels(query.device, query.dtype) and all(x.numel() for x in tensors):
        if (program := standalone.program_for(op, operands, settings, plan)) is not None:
            return tuple(program(operands))
    ticket = agree_on(plan, query.device, query.dtype, [query.shape, key.shape, value.shape], ticket)
    results = _empty_results(query, key, value, is_backward=bool(saved))
    with torch.autocast(query.device.type, enabled=False):
        computed = run_exchange(Portable(plan, results[: 3 if saved else 2]), plan, query, key, value, saved)
    return tuple(map(Tensor.copy_, results, [*computed, ticket]))


@torch.library.custom_op(
    "fusewright::sharded_attention",
    mutates_args=(),
    schema=f"(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
def sharded_attention(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """This rank's shard of attention: the result, its log-sum-exp, and a ticket that identifies the call."""
    return _run(_ops.sharded_attention.default, [query, key, value], None, settings)


@torch.library.custom_op(
    "fusewright::sharded_attention_backward",
    mutates_args=(),
    schema="(Tensor query, Tensor key, Tensor value, Tensor grad, Tensor result, Tensor logs, Tensor ticket, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
def _sharded_attention_backward(*args: Any) -> tuple[Tensor, ...]:
    return _run(_ops.sharded_attention_backward.default, args[:6], args[6], args[7:])


@torch.library.custom_op("fusewright::keep", mutates_args=())
def keep(ticket: Tensor) -> None:
    """Keeps a call in its graph on a rank that ignores the result. The other ranks still need its keys."""


torch.fx.node.has_side_effect(_ops.keep.default)
keep.register_fake(lambda _: None)
sharded_attention.register_fake(lambda *args: tuple(_empty_results(*args[:3], is_backward=False)))
_sharded_attention_backward.register_fake(lambda *args: tuple(_empty_results(*args[:3], is_backward=True)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, *results = ctx.saved_tensors
    grads = _sharded_attention_backward(query, key, value, grad, *results, *ctx.settings)
    return *grads, *(None for _ in ctx.settings)


sharded_attention.register_autograd(_differentiate, setup_context=_save)


@rule(_ops.sharded_attention.default)
def _lower_forward(op: Lowering, *args: Any) -> None:
    expand(op, args[:3], None, args[3:])


@rule(_ops.sharded_attention_backward.default)
def _lower_backward(op: Lowering, *args: Any) -> None:
    expand(op, args[:6], args[6], args[7:])


@rule(_ops.keep.default)
def _lower_keep(op: Lowering, ticket: Strided) -> None:
    """Lowers to nothing, since no pass after tracing removes a collective."""
