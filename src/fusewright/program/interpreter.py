"""Runs an FX graph op by op, as eager would. Whatever must watch, limit or change such a run overrides a step of it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.support import torch_private

Values = Mapping[fx.Node, Any]


@dataclass(frozen=True)
class Deferred:
    """An input that is fetched only when an op reads it, such as a weight that must be unpacked."""

    fetch: Callable[[], Any]


class GraphInterpreter:
    """Drops each value after its last use. An op's error passes through as it is.

    A `while_loop` is cut short after `most_iterations`, since on values that nobody meant it might never end.
    """

    def __init__(self, most_iterations: int | None = None) -> None:
        self._most_iterations = most_iterations

    def run(self, module: fx.GraphModule, *inputs: Any) -> Any:
        depth = torch_private.transform_depth()
        try:
            return self._run(module, inputs)
        except BaseException:
            leave_transforms(depth)
            raise

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        readers = {node: len(node.users) for node in module.graph.nodes}

        def value_of(node: fx.Node) -> Any:
            if isinstance(values[node], Deferred):
                values[node] = values[node].fetch()
            return values[node]

        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = self.attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                values[node] = self.call(node, *fx.map_arg((node.args, node.kwargs), value_of))
            elif node.op == "output":
                break
            self.watch(node, values)
            for source in node.all_input_nodes:
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        return fx.map_arg(module.graph.output_node().args[0], value_of)

    def attribute(self, held: Any) -> Any:
        """The value of a constant, or for a subgraph, a function that runs it."""
        return functools.partial(self.run, held) if isinstance(held, fx.GraphModule) else held

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of one op. Regions and control flow are run here, since PyTorch's own forms import Dynamo."""
        function: Any = node.target
        match getattr(function, "__name__", ""):
            case "wrap_with_autocast":
                with torch.autocast(*args[:4]):
                    return args[4](*args[5:])
            case "wrap_with_set_grad_enabled":
                return args[1](*args[2:])
            case "cond":
                predicate, if_true, if_false, operands = args
                return (if_true if predicate else if_false)(*operands)
            case "while_loop" if self._most_iterations is not None:
                return self._short_loop(self._most_iterations, *args)
        return function(*args, **kwargs)

    def _short_loop(self, most: int, test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
        for _ in range(most):
            if not test(*carried, *others):
                break
            carried = body(*carried, *others)
        return carried

    def watch(self, node: fx.Node, values: Values) -> None:
        """Is called for each input, constant and op, while `values` holds it and its operands."""


def leave_transforms(depth: int) -> None:
    """Takes this thread out of any `vmap` that a failed graph entered. It is the only transform that a graph can."""
    for _ in range(torch_private.transform_depth() - depth):
        torch_private.traced_functions()["vmap.vmap_decrement_nesting"]()
