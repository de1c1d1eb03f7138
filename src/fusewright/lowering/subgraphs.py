"""Lowers the ops that have subgraphs, and the integers and conditions that steer them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusewright.ir.algebra.bounds import nonnegative
from fusewright.ir.algebra.index import Index, Symbolic, symbols
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.control import load_integer
from fusewright.ir.origin import Origin
from fusewright.ir.program import Value, leaves, map_leaves
from fusewright.ir.safety.checks import SizeCheck, escaped
from fusewright.lowering.control import CONTROL_RULES, Block, Condition, ControlLowering, nodes_in, scalar_buffer
from fusewright.lowering.nodes import example_of, origin_of
from fusewright.lowering.rules.attention.flex import lower_flex_attention
from fusewright.lowering.sizes import Sizes
from fusewright.lowering.table import Lowering, aten, read, require
from fusewright.lowering.whole_graph import WholeGraph, obstacle_in
from fusewright.support import torch_private

_FLEX_ATTENTION = "flex_attention"
# Lowers a subgraph whose inputs have the given values, and gives its results.
BodyLowering = Callable[[fx.GraphModule, Sizes, Block, dict[fx.Node, Any]], list[Any]]


class Subgraphs:
    """Lowers the ops with subgraphs in one graph or body, into `block`."""

    def __init__(self, whole: WholeGraph, sizes: Sizes, block: Block, lower_body: BodyLowering) -> None:
        self._whole = whole
        self._sizes = sizes
        self._block = block
        self._lower_body = lower_body

    def _inline(self, module: fx.GraphModule, args: Sequence[Any], block: Block) -> list[Any]:
        sizes = self._sizes.nested()
        body = replace(block, is_body=True)
        inner = Subgraphs(self._whole, sizes, body, self._lower_body)
        passed = zip(module.graph.find_nodes(op="placeholder"), args, strict=True)
        # Integers first, so that sizes made of them are known as such.
        ordered = sorted(passed, key=lambda each: not isinstance(example_of(each[0]), torch.SymInt))
        return self._lower_body(module, sizes, body, {node: inner._as_traced(node, each) for node, each in ordered})

    def _as_traced(self, node: fx.Node, argument: Any) -> object:
        """Brings an argument into the form that its body was traced with.

        A body's views follow the strides of its own examples, and an integer that it carries comes in a buffer.
        """
        example = example_of(node)
        if isinstance(argument, Strided) and isinstance(example, torch.SymInt):
            return self._load(example, argument, origin_of(node))
        if isinstance(argument, Strided):
            require(isinstance(example, torch.Tensor), "a body has no example of its argument")
            traced = self._sizes.buffer_for(node.name, example)
            require(
                (traced.sizes, traced.dtype) == (argument.sizes, argument.dtype), "a body was traced at other sizes"
            )
            steps = zip(traced.sizes, traced.strides, argument.strides, strict=True)
            if all(size == 1 or wanted == stride for size, wanted, stride in steps):
                return argument
            require(traced.is_dense, "a body was traced with other gaps")
            copy = Lowering(node.name, Origin(str(aten.clone.default)), [traced])
            copy.define(traced, functools.partial(read, argument))
            self._block.steps += copy.steps
            return traced.whole
        if isinstance(example, torch.SymInt) and self._sizes.find(example) is None:
            require(isinstance(argument, int | Symbolic), "a body takes an integer that only Python can compute")
            self._sizes.assume(example, argument)
        return argument

    def _load(self, example: torch.SymInt, source: Strided, origin: Origin) -> Index:
        if source.dtype != torch.int64:
            wide = Lowering(source.buffer.name, origin, [source.buffer])
            source = wide.define(wide.temporary(torch.int64, ()), lambda _: read(source, [0] * source.rank))
            self._block.steps += wide.steps
        symbol = self._sizes.learn(example, is_extent=False)
        self._block.steps.append(load_integer(symbol, source, origin))
        return symbol

    def lower(self, node: fx.Node, name: str, args: Any) -> list[object]:
        require(self._whole.products.is_for_cpu, "an op with subgraphs is generated only for the CPU")
        require(not any(node.kwargs.values()), "it updates its arguments")
        held: dict[Any, Any] = self._whole.constants
        args = map_leaves(lambda each: held[each] if _is_graph(held, each) else each, args)
        modules = [each for each in leaves(args) if isinstance(each, fx.GraphModule)]
        has_effects = any(getattr(each.target, "__name__", "") == "with_effects" for each in nodes_in(*modules))
        require(not has_effects, "a body has effects whose order PyTorch keeps")
        examples = list(example_of(node))
        results: list[Buffer | None] = []
        if name == _FLEX_ATTENTION:
            is_read = {user.args[1] for user in node.users if user.users}
            require(2 not in is_read, "its largest scores are asked for")
            examples = [each if number == 0 or number in is_read else None for number, each in enumerate(examples)]
        for number, example in enumerate(examples):
            if isinstance(example, torch.SymInt | int):
                results.append(scalar_buffer(f"{node.name}[{number}]"))
            elif example is None:
                results.append(None)
            else:
                obstacle = obstacle_in(example, self._whole.checks)
                require(obstacle is None, obstacle or "")
                result = self._sizes.buffer_for(f"{node.name}[{number}]", example)
                require(result.is_dense, "a result has gaps")
                results.append(result)
        op = Lowering(node.name, origin_of(node), results, self._whole.products)
        block = Block(op.steps, [], self._block.iterations)
        if name == _FLEX_ATTENTION:
            lower_flex_attention(op, block, self._inline, *args)
        else:
            CONTROL_RULES[name](ControlLowering(op, block, self._inline), *args)
        self._block.steps += block.steps
        self._block.checks += block.checks
        return [
            result and (result.whole if isinstance(each, torch.Tensor) else self._integer_in(result, each, op.origin))
            for each, result in zip(examples, results, strict=True)
        ]

    def _integer_in(self, buffer: Buffer, example: Any, origin: Origin) -> Index:
        known = self._sizes.find(example)
        return self._load(example, buffer.whole, origin) if known is None else known

    def on_sizes(self, node: fx.Node, args: Any) -> object:
        """Lowers what the host can do with integers by itself. Gives NotImplemented for anything else."""
        example = example_of(node)
        is_in_body = self._block.is_body
        # Where Python is at hand, it raises eager's own errors.
        is_native = is_in_body or not self._whole.products.has_aten
        if isinstance(example, torch.SymBool) and (margin := self._sizes.margin(example)) is not None:
            # What tracing asserts of a size from data is nothing that eager has a message for.
            is_asserted_natively = is_native or nonnegative(margin) or bool(symbols(margin) & self._sizes.from_data)
            if _only_steers(node, is_in_body=is_in_body, is_native=is_asserted_natively):
                return Condition(margin)
        if node.target is aten._assert_scalar.default and args[0] is True:
            return None
        if node.target is aten._assert_scalar.default and isinstance(args[0], Condition):
            message = escaped(args[1])
            if not nonnegative(args[0].margin):
                self._block.checks.append(SizeCheck(args[0].margin, message, (), origin_of(node)))
            return None
        if is_native and node.target is aten._local_scalar_dense.default and isinstance(example, torch.SymInt):
            if isinstance(args[0], Strided) and args[0].numel == 1:
                return self._load(example, args[0], origin_of(node))
        return NotImplemented


def _only_steers(node: fx.Node, *, is_in_body: bool, is_native: bool) -> bool:
    """Whether nothing needs a truth value as a Python object."""
    return all(
        (subgraph_op(user) == "cond" and user.args[0] is node and node not in leaves(user.args[1:]))
        or (
            isinstance(example_of(user), torch.SymBool)
            and _only_steers(user, is_in_body=is_in_body, is_native=is_native)
        )
        or (is_in_body and user.op == "output")
        or (is_native and user.target is aten._assert_scalar.default)
        for user in node.users
    )


def subgraph_op(node: fx.Node) -> str | None:
    """The name of the higher-order op that a node calls, or None unless it is one that has a rule."""
    target: Any = node.target
    name = target.name() if isinstance(target, torch_private.HigherOrderOperator) else None
    return name if name in (*CONTROL_RULES, _FLEX_ATTENTION) else None


def _is_graph(constants: Mapping[Value, object], leaf: object) -> bool:
    return isinstance(leaf, Opaque) and isinstance(constants.get(leaf), fx.GraphModule)
