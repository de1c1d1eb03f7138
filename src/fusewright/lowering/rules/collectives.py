"""PyTorch's functional collectives. Each starts an exchange between buffers that the host program plans."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.collective import REDUCTIONS, Collective, Kind, starting
from fusewright.ir.program import Call, leaves
from fusewright.lowering.table import Lowering, Rule, read, require, rule
from fusewright.support import torch_private


def _collective_rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for those of these collectives that exist.

    PyTorch may have been built without them, and only newer releases have `wait_tensors`.
    """
    ops = torch_private.functional_collectives if torch.distributed.is_available() else None
    return rule(*(getattr(ops, name).default for name in names if hasattr(ops, name)))


def _is_row_major(x: Strided) -> bool:
    wanted = arith.row_major_strides(x.sizes)
    return all(size == 1 or got == stride for size, got, stride in zip(x.sizes, x.strides, wanted, strict=True))


def row_major(op: Lowering, x: Strided) -> Strided:
    return x if _is_row_major(x) else op.define(op.temporary(x.dtype, x.sizes), functools.partial(read, x))


def _exchange(
    op: Lowering,
    kind: Kind,
    group: str,
    option: Any,
    inputs: Any,
    config: object = None,
    splits: Sequence[Sequence[Index]] = (),
) -> None:
    """Starts a collective on row-major buffers, with copies in and out where they are needed.

    `config` holds settings for the backend, which the ops of newer releases of PyTorch take.
    """
    require(not config, "it has settings for its backend")
    require(kind not in ("all_reduce", "reduce_scatter") or option in REDUCTIONS, f"the reduction is {option}")
    require(isinstance(group, str), "its process group is not given by name")
    sources = [x for x in leaves(inputs) if isinstance(x, Strided)]
    results = [op.nth_result(number) for number in range(len(sources))]
    targets: list[Buffer] = [x if _is_row_major(x.whole) else op.temporary(x.dtype, x.sizes) for x in results]
    if kind in ("all_reduce", "broadcast"):
        for source, target in zip(sources, targets, strict=True):
            op.define(target, functools.partial(read, source))
        sources = []
    sent = [row_major(op, source) for source in sources]
    op.steps.append(starting(Collective(kind, group, option), sent, targets, op.origin, splits))
    for result, target in zip(results, targets, strict=True):
        if result is not target:
            op.define(result, functools.partial(read, target.whole))


@_collective_rule("all_reduce", "all_reduce_coalesced")
def _all_reduce(op: Lowering, inputs: Any, reduction: object, group: str, config: object = None) -> None:
    _exchange(op, "all_reduce", group, reduction, inputs, config)


@_collective_rule("broadcast")
def _broadcast(op: Lowering, x: Strided, root: Index, group: str) -> None:
    require(isinstance(root, int), "its root is symbolic")
    _exchange(op, "broadcast", group, root, x)


@_collective_rule("all_gather_into_tensor", "all_gather_into_tensor_coalesced")
def _all_gather(op: Lowering, inputs: Any, _ranks: Index, group: str, config: object = None) -> None:
    _exchange(op, "all_gather", group, None, inputs, config)


@_collective_rule("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced")
def _reduce_scatter(
    op: Lowering, inputs: Any, reduction: str, _ranks: Index, group: str, config: object = None
) -> None:
    _exchange(op, "reduce_scatter", group, reduction, inputs, config)


@_collective_rule("all_to_all_single")
def _all_to_all(
    op: Lowering, x: Strided, received: list[Index], sent: list[Index], group: str, config: object = None
) -> None:
    _exchange(op, "all_to_all", group, None, x, config, [received, sent])


@_collective_rule("wait_tensor", "wait_tensors")
def _wait(op: Lowering, inputs: Any) -> None:
    """Calls ATen's wait. The host program drops each such call whose collective it started itself."""
    wait = torch_private.functional_collectives.wait_tensor.default
    for number, x in enumerate(leaves(inputs)):
        op.steps.append(Call(wait, (x,), {}, op.nth_result(number), op.origin, None, may_keep_arguments=True))
