"""Expands a sharded attention into kernels, collectives and loops of the graph that calls it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusewright.distributed.exchanges import run_exchange
from fusewright.distributed.plan import Plan, agree_on
from fusewright.ir.algebra.index import Index, Symbol, hint
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.collective import Kind, starting
from fusewright.ir.control import for_loop
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.program import Call
from fusewright.lowering.rules.collectives import row_major
from fusewright.lowering.table import RULES, Lowering, Point, aten, math_type, read, replaced, require

# The ops whose rules generate attention and its gradients, by device.
_KERNELS = {
    "cpu": (
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    )
}


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type in _KERNELS and math_type(dtype) == torch.float32


def expand(op: Lowering, tensors: Sequence[Strided], ticket: Strided | None, settings: Sequence[Any]) -> None:
    """Adds the steps of one sharded attention to `op`. Forward has no ticket, and gives one as its last result."""
    query, key, value, *saved = tensors
    device = query.buffer.device
    require(has_kernels(device, query.dtype), f"attention is not generated for {query.dtype} on {device.type}")
    plan = Plan.of(hint(query.sizes[3]), *settings)
    results = [op.nth_result(number) for number in range(3 if saved else 2)]
    facts = plan, device, query.dtype, [query.sizes, key.sizes, value.sizes], ticket
    origin = replace(op.origin, op="fusewright.agree")
    op.steps.append(Call(agree_on, facts, {}, None if saved else op.nth_result(2), origin, None))
    machine = _Generating(op, plan, results, results[:1] if saved else results)
    for result, computed in zip(results, run_exchange(machine, plan, query, key, value, saved), strict=True):
        if computed.buffer is not result:
            op.define(result, functools.partial(read, computed))


class _Generating:
    """The `Machine` that builds loop IR.

    The first block is computed straight into `totals`, where their dtype allows.
    """

    def __init__(self, op: Lowering, plan: Plan, results: list[Buffer], totals: list[Buffer]) -> None:
        self._op = op
        self._plan = plan
        self._results = results
        self._totals = totals
        self._blocks = itertools.count()
        self._forward, self._backward = (RULES[each] for each in _KERNELS[op.result.device.type])

    def sizes(self, x: Strided) -> Sequence[Index]:
        return x.sizes

    def narrow(self, x: Strided, dim: int, start: Index, count: Index) -> Strided:
        return Strided(x.buffer, (*replaced(x.sizes, dim, count),), x.strides, x.offset + start * x.strides[dim])

    def permute(self, x: Strided, dims: Sequence[int]) -> Strided:
        return x.permute(dims)

    def zeros(self, like: Strided) -> Strided:
        return self._op.define(self._op.temporary(torch.float32, like.sizes), lambda at: read(0, at, torch.float32))

    def results(self) -> list[Strided]:
        self._totals = []
        return [self._op.define(result, lambda at: read(0, at, torch.float32)) for result in self._results]

    def assign(self, target: Strided, source: Strided) -> None:
        self._op.update(target, functools.partial(read, source))

    def add(self, target: Strided, source: Strided) -> None:
        self._op.update(target, lambda at: read(target, at) + read(source, at))

    def _apply(self, rule: Callable[..., None], shapes: list[Sequence[Index]], *args: object) -> list[Strided]:
        op = self._op
        results = [self._op.temporary(torch.float32, sizes) for sizes in shapes]
        for number, total in enumerate(self._totals):
            if total.dtype == torch.float32:
                results[number] = total
        self._totals = []
        block = Lowering(f"{op.name}.block{next(self._blocks)}", op.origin, [*results])
        rule(block, *args, attn_mask=None, scale=self._plan.scale)
        op.steps += block.steps
        return [result.whole for result in results]

    def attend(self, query: Strided, key: Strided, value: Strided, is_causal: bool) -> list[Strided]:
        rows = query.sizes[:3]
        return self._apply(
            functools.partial(self._forward, is_partial=True),
            [(*rows, value.sizes[3]), rows],
            query,
            key,
            value,
            0.0,
            is_causal,
        )

    def attend_backward(
        self, query: Strided, key: Strided, value: Strided, saved: Sequence[Strided], is_causal: bool
    ) -> list[Strided]:
        grad, result, logs = saved
        shapes: list[Sequence[Index]] = [query.sizes, key.sizes, value.sizes]
        return self._apply(self._backward, shapes, grad, query, key, value, result, logs, 0.0, is_causal)

    def merge(self, total: Sequence[Strided], part: Sequence[Strided]) -> None:
        result, logs = total
        new_result, new_logs = part

        def blended(at: Point) -> Expr:
            old = read(result, at)
            return old + read(share, at[:3]) * (read(new_result, at) - old)

        def lead(at: Point) -> Expr:
            new = read(new_logs, at)
            return where(new.eq(-math.inf), new, new - read(logs, at))

        def log_of_sum(at: Point) -> Expr:
            larger = apply(Op.MAXIMUM, read(logs, at), read(new_logs, at))
            return larger + apply(Op.LOG1P, apply(Op.EXP, -apply(Op.ABS, lead(at))))

        share = self._op.compute(torch.float32, logs, lambda at: apply(Op.SIGMOID, lead(at)))
        self._op.update(logs, log_of_sum)
        self._op.update(result, blended)

    def start(self, kind: Kind, sources: Sequence[Strided]) -> Callable[[], list[Strided]]:
        op = self._op
        plan = self._plan
        sent = [row_major(op, x) for x in sources]
        targets = [op.temporary(x.dtype, plan.received_sizes(kind, x.sizes)) for x in sources]
        op.steps.append(starting(plan.collective(kind), sent, targets, op.origin))
        return lambda: [target.whole for target in targets]

    def repeat(self, count: int) -> Iterator[None]:
        if count == 1:
            yield
        else:
            with self._loop(count):
                yield

    def iterations(self, count: int) -> Iterator[Index]:
        iteration = Symbol("iteration", 0, 0)
        with self._loop(count, iteration):
            yield iteration

    @contextlib.contextmanager
    def _loop(self, count: int, index: Symbol | None = None) -> Iterator[None]:
        """Makes the steps that are added inside it the body of a loop."""
        steps = self._op.steps
        start = len(steps)
        yield
        steps[start:] = [for_loop(count, steps[start:], self._op.origin, index)]
