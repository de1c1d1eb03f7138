"""Lowers `cond`, `while_loop`, `scan` and `map` to loops and branches that own their bodies.

A value that a loop carries lives in the buffer of the loop's result, which each iteration updates.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from fusewright.ir import expr
from fusewright.ir.algebra.index import Index, Symbol, Symbolic
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.control import ControlFlow, branch, filling, for_loop, while_loop
from fusewright.ir.expr import Expr
from fusewright.ir.program import Step
from fusewright.ir.safety.checks import SizeCheck, equal
from fusewright.lowering.table import Lowering, read, require


@dataclass(frozen=True)
class Condition:
    """A truth value that depends on sizes alone. It is `margin >= 0`."""

    margin: Index


@dataclass
class Block:
    """Collects the steps and checks of a graph or a body. `iterations` are the counters of the loops round it."""

    steps: list[Step] = field(default_factory=list)
    checks: list[SizeCheck] = field(default_factory=list)
    iterations: tuple[Expr, ...] = ()
    is_body: bool = False


# Adds a subgraph's steps to a block, for some arguments, and gives its results.
Inliner = Callable[[fx.GraphModule, Sequence[Any], Block], list[Any]]


class ControlLowering:
    """Lowers one op with subgraphs.

    Its `op.steps` are those of `block`, and its result for an integer is a buffer of one int64.
    """

    def __init__(self, op: Lowering, block: Block, inline: Inliner) -> None:
        self._op = op
        self._block = block
        self._inline = inline

    def cond(self, predicate: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Any]) -> None:
        op = self._op
        blocks = []
        flag = op.define(op.temporary(torch.bool, ()), lambda _: _truth(predicate))
        for name, module in (("true", if_true), ("false", if_false)):
            body, block = self._body(name)
            for result, value in zip(op.results, self._inline(module, operands, block), strict=True):
                if result is not None:
                    body.update(result.whole, _reader(value, result.whole))
            blocks.append(block)
        step = branch(flag.buffer, blocks[0].steps, blocks[1].steps, op.origin)
        self._add(filling(step, [each for each in op.results if each is not None]), *blocks)

    def while_loop(
        self, test: fx.GraphModule, step: fx.GraphModule, initial: Sequence[Any], others: Sequence[Any]
    ) -> None:
        op = self._op
        carried = self._carry(initial)
        (goes_on,) = self._inline(test, [*initial, *others], self._block)
        flag = op.define(op.temporary(torch.bool, ()), lambda _: _truth(goes_on))
        # Only random ops need to know the iteration.
        iteration = None
        if _is_random(test, step):
            iteration = op.define(op.temporary(torch.int64, ()), lambda _: expr.of_index(0))
        body, block = self._body("iteration", *([] if iteration is None else [read(iteration, [])]))
        values = self._inline(step, [*carried, *others], block)
        (goes_on_after,) = self._inline(test, [*values, *others], block)
        _assign(body, [*carried, flag], [*values, goes_on_after])
        if iteration is not None:
            body.update(iteration, lambda _: read(iteration, []) + 1)
        self._add(while_loop(flag.buffer, block.steps, op.origin), block)

    def scan(self, step: fx.GraphModule, initial: Sequence[Any], rows: Sequence[Any], others: Sequence[Any]) -> None:
        require(rows and all(isinstance(each, Strided) and each.rank for each in rows), "it has no rows to walk")
        op = self._op
        carried = self._carry(initial)
        count = rows[0].sizes[0]
        for each in rows[1:]:
            self._require(equal(each.sizes[0], count), "the inputs have {} and {} rows", count, each.sizes[0])
        iteration = Symbol(f"iteration{len(self._block.iterations)}", 0, 0)
        body, block = self._body("iteration", expr.of_index(iteration))
        values = self._inline(step, [*carried, *(row_of(each, iteration) for each in rows), *others], block)
        stacked = op.results[len(carried) :]
        for result, value in zip(stacked, values[len(carried) :], strict=True):
            if result is not None:
                row = row_of(result.whole, iteration)
                body.update(row, _reader(value, row))
        _assign(body, carried, values[: len(carried)])
        loop = for_loop(count, block.steps, op.origin, iteration)
        self._add(filling(loop, [each for each in stacked if each is not None]), block)

    def map(self, step: fx.GraphModule, rows: Sequence[Any], others: Sequence[Any]) -> None:
        self.scan(step, (), rows, others)
        self._require(rows[0].sizes[0] - 1, "there must be a row to walk through, but there are {}", rows[0].sizes[0])

    def _require(self, margin: Index, message: str, *values: Index) -> None:
        if not isinstance(margin, int) or margin < 0:
            self._block.checks.append(SizeCheck(margin, message, values, self._op.origin))

    def _carry(self, initial: Sequence[Any]) -> list[Strided]:
        results = self._op.results[: len(initial)]
        require(None not in results, "it carries a value that is no tensor or integer")
        buffers = [each for each in results if each is not None]
        return [self._op.define(each, _reader(value, each.whole)) for each, value in zip(buffers, initial, strict=True)]

    def _body(self, name: str, *iteration: Expr) -> tuple[Lowering, Block]:
        body = self._op.part(name)
        return body, Block(body.steps, [], (*self._block.iterations, *iteration), is_body=True)

    def _add(self, step: ControlFlow, *blocks: Block) -> None:
        bodies = (replace(body, checks=tuple(block.checks)) for body, block in zip(step.bodies, blocks, strict=True))
        self._op.steps.append(replace(step, bodies=tuple(bodies)))


# By the names of PyTorch's higher-order operators.
CONTROL_RULES: dict[str, Callable[..., None]] = {
    "cond": ControlLowering.cond,
    "while_loop": ControlLowering.while_loop,
    "scan": ControlLowering.scan,
    "map_impl": ControlLowering.map,
}


def row_of(x: Strided, number: Index) -> Strided:
    return Strided(x.buffer, x.sizes[1:], x.strides[1:], x.offset + number * x.strides[0])


def _truth(value: object) -> Expr:
    if isinstance(value, Strided):
        require(value.numel == 1, "its condition is not one element")
        return read(value, [0] * value.rank, torch.bool)
    require(isinstance(value, Condition | bool), "only Python can compute its condition")
    return expr.nonnegative(value.margin) if isinstance(value, Condition) else expr.const(bool(value), torch.bool)


def _reader(value: object, place: Strided) -> Callable[[list[Index]], Expr]:
    """Reads a value that is to be stored in `place`."""
    if isinstance(value, Condition | bool):
        require(place.dtype == torch.bool, "it passes on a truth value")
        return lambda _: _truth(value)
    if isinstance(value, int | Symbolic):
        require(place.dtype == torch.int64 and not place.rank, "a number takes the place of a tensor")
        return lambda _: expr.of_index(value)
    require(isinstance(value, Strided), "it passes on a value that only ATen can read")
    assert isinstance(value, Strided)
    require((value.sizes, value.dtype) == (place.sizes, place.dtype), "a value may change its shape or dtype")
    return functools.partial(read, value)


def _assign(body: Lowering, places: Sequence[Strided], values: Sequence[object]) -> None:
    """Stores values in their places all at once, since a value may be a view of any of the places."""
    pairs = zip(places, values, strict=True)
    copies = [body.compute(place.dtype, place, _reader(value, place)) for place, value in pairs]
    for place, copy in zip(places, copies, strict=True):
        body.update(place, functools.partial(read, copy))


def nodes_in(*modules: fx.GraphModule) -> list[fx.Node]:
    """The nodes of some graphs and of their subgraphs."""
    graphs = (each.graph for module in modules for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def _is_random(*modules: fx.GraphModule) -> bool:
    return any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes_in(*modules))


def scalar_buffer(name: str) -> Buffer:
    return Buffer(name, torch.int64, (), ())
