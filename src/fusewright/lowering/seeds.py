"""Seeds of random ops: from PyTorch's generator, in one draw per call, or from an earlier run of the op."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import Expr, apply
from fusewright.ir.ops import Op
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call, Step, leaves
from fusewright.lowering.table import Lowering, aten, read
from fusewright.support import torch_private

_SEED_BYTES = 8
_ALL_SEEDS = "seeds."  # no node's name has a dot


def is_all_seeds(value: object) -> bool:
    """Whether it is the buffer that a graph's seeds are drawn into, before each is given its own."""
    return isinstance(value, Buffer) and value.name.startswith(_ALL_SEEDS)


class Seeds:
    """Hands out the seeds of a graph's random ops.

    Each op reads a buffer of its own, so equal ops are never merged and yet share their kernel.
    """

    def __init__(self) -> None:
        self._origins: dict[Buffer, Origin] = {}

    def draw(self, origin: Origin, example: object) -> Expr:
        """A new seed, on the device of the op's results."""
        device = next(each.device for each in leaves(example) if isinstance(each, torch.Tensor))
        seed = Buffer(f"seed{len(self._origins)}", torch.int64, (), (), device)
        self._origins[seed] = origin
        return expr.load(seed, 0)

    def drawn_before(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """The steps, after the calls that fill the seeds which they read."""
        used = {value for step in steps for value in step.reads} if self._origins else set()
        by_device: dict[torch.device, list[Buffer]] = {}
        for seed in filter(used.__contains__, self._origins):
            by_device.setdefault(seed.device, []).append(seed)
        calls = []
        limits = torch.iinfo(torch.int64)
        for device, seeds in by_device.items():
            drawn = Buffer(f"{_ALL_SEEDS}{device}", torch.int64, (len(seeds),), (1,), device)
            origins = [replace(self._origins[seeds[0]], op=str(op)) for op in (aten.randint.low, aten.unbind.int)]
            options: dict[str, object] = {"dtype": torch.int64, "device": device}
            calls += [
                Call(aten.randint.low, (limits.min, limits.max, [len(seeds)]), options, drawn, origins[0], None),
                Call(aten.unbind.int, (drawn.whole,), {}, seeds, origins[1], None, may_keep_arguments=True),
            ]
        return (*calls, *steps)


@dataclass(frozen=True)
class Replay:
    """A random op that activation checkpointing runs twice. The first run has no `state`, and returns one."""

    op: Any
    args: Sequence[Any]
    state: Any


def unwrap_replay(node: fx.Node, args: Sequence[Any]) -> Replay | None:
    if node.target is torch_private.run_and_save_rng_state:
        return Replay(args[0], args[1:], None)
    return Replay(args[1], args[2:], args[0]) if node.target is torch_private.run_with_rng_state else None


def replayed_op(node: fx.Node) -> Any:
    replay = unwrap_replay(node, node.args)
    return replay and replay.op


def annotate_replays(graph: fx.Graph) -> None:
    """Gives replayed random ops the example values that the partitioner leaves out."""
    for node in graph.nodes:
        if (replay := unwrap_replay(node, node.args)) is None or "val" in node.meta:
            continue
        if replay.state is None:
            parts = {user.args[1]: user.meta for user in node.users}
            node.meta.update(parts[1], val=(parts[0]["val"], parts[1]["val"]))
            continue
        args, kwargs = fx.node.map_arg((replay.args, node.kwargs), lambda source: source.meta["val"])
        with replay.state.meta["val"].fake_mode:
            node.meta["val"] = replay.op(*args, **kwargs)


def state_buffer(name: str, example: torch.Tensor) -> Buffer:
    """The buffer for a generator's state, which has a fixed length even where tracing gave it a symbol."""
    length = example.shape[0]
    length = torch_private.symbolic_parts(length)[2] or 0 if isinstance(length, torch.SymInt) else length
    return Buffer(name, example.dtype, (length,), (1,), example.device)


def save_seed(op: Lowering, seed: Expr) -> Strided:
    """Fills the bytes that would hold the state of PyTorch's generator with those of the seed."""
    return op.define(
        op.result, lambda at: apply(Op.SHIFT_RIGHT, seed, expr.of_index(arith.mod(at[0], _SEED_BYTES) * 8))
    )


def seed_in(state: Strided) -> Expr:
    parts = (apply(Op.SHIFT_LEFT, read(state, [at], torch.int64), 8 * at) for at in range(_SEED_BYTES))
    return functools.reduce(operator.or_, parts)
