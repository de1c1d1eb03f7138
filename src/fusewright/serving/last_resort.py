"""Runs a captured graph op by op through ATen, which needs no tracing and is what eager does."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.export import as_inference
from fusewright.capture.export.model import Model
from fusewright.capture.export.signature import Symbols, made_up
from fusewright.capture.export.weights import laid_out
from fusewright.support import torch_private
from fusewright.support.errors import FusewrightError


def _fixed_in_place(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, in memory that no op can resize, as `out=` would. Compiled code keeps the address of state."""
    borrowed = tensor.untyped_storage()[:]
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Run:
    """A weight is fetched only when an op reads it, so that a call which is refused early unpacks little."""

    def __init__(self, model: Model, state: Mapping[str, torch.Tensor]) -> None:
        self._model, self._state, self._vmap_levels = model, state, 0
        self.read: dict[str, torch.Tensor] = {}
        self.copied: dict[str, tuple[torch.Tensor, int]] = {}  # each with its version before the call
        self.held: list[Any] = []

    def results(self, leaves: Sequence[Any]) -> list[Any]:
        try:
            return list(self._graph(self._model.graph, *leaves, weights=self._model.inputs))
        finally:
            for _ in range(self._vmap_levels):
                torch_private.traced_functions()["vmap.vmap_decrement_nesting"]()

    def _weight(self, name: str, node: fx.Node) -> torch.Tensor:
        weights = self._model.weights
        if name in self._state:
            tensor = _fixed_in_place(self._state[name])
        elif self._model.aliases.may_be_written(node):
            tensor = laid_out(weights[name], weights.slots[name])
            self.copied[name] = tensor, torch_private.version(tensor)
        else:
            tensor = self.read[name] = weights[name]
        self.held.append(tensor)
        return tensor

    def _graph(self, module: fx.GraphModule, *arguments: Any, weights: Sequence[str] = ()) -> Any:
        inputs = module.graph.find_nodes(op="placeholder")
        values = dict(zip(inputs, arguments, strict=False))
        names = dict(zip(inputs[len(arguments) :], weights, strict=True))
        readers = {node: len(node.users) for node in module.graph.nodes}

        def value_of(node: fx.Node) -> Any:
            if node not in values:
                values[node] = self._weight(names[node], node)
            return values[node]

        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
                self.held.append(values[node])
            elif node.op == "call_function":
                values[node] = self._call(node.target, *fx.map_arg((node.args, node.kwargs), value_of))
                for source in node.all_input_nodes:
                    readers[source] -= 1
                    if not readers[source]:
                        del values[source]
        return fx.map_arg(module.graph.output_node().args[0], value_of)

    def _call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """PyTorch's own forms of the regions here import Dynamo."""
        name = getattr(function, "__name__", "")
        if name == "wrap_with_autocast":
            with torch.autocast(*args[:4]):
                return self._graph(*args[4:])
        if name == "wrap_with_set_grad_enabled":
            return self._graph(*args[1:])
        if name == "cond":
            return self._graph(args[1] if args[0] else args[2], *args[3])
        result = function(*args, **kwargs)
        self._vmap_levels += name.endswith("vmap_increment_nesting") - name.endswith("vmap_decrement_nesting")
        return result


class _Trial(_Run):
    """On made-up data a loop might never end. One turn gives the same shapes as any number."""

    def _call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (name := getattr(function, "__name__", "")) in ("scan", "map_impl"):
            args = functools.partial(self._graph, args[0]), *args[1:]
        if name != "while_loop":
            return super()._call(function, args, kwargs)
        test, body, carried, others = args
        self._graph(test, *carried, *others)
        return self._graph(body, *carried, *others)


def run_unfused(model: Model, leaves: Sequence[Any], state: Mapping[str, torch.Tensor]) -> list[Any]:
    """The weights that it had to unpack are kept for later calls."""
    results = (run := _Run(model, state)).results(leaves)
    for name, tensor in run.read.items():
        model.weights.keep(name, tensor)
    for name, (tensor, version) in run.copied.items():
        if torch_private.version(tensor) != version:
            raise FusewrightError(f"the model updates {name} at these sizes only; compile it with such an example")
    held = {*map(torch_private.storage_of, run.held)} - {None}
    return [each.clone() if torch_private.storage_of(each) in held else each for each in results]


def trial_results(model: Model, symbols: Symbols, state_names: Sequence[str]) -> list[Any] | None:
    """What the graph gives for made-up arguments of these sizes, or None if it refuses them."""
    slots, weights = model.signature.slots, model.weights
    gpus = [each for each in model.devices if each.type == "cuda"]
    # Zeros are an index into any table and ones are a divisor. A GPU does not survive a bad index.
    for value in (0,) if gpus else (0, 1):
        with as_inference(), torch.random.fork_rng(gpus), warnings.catch_warnings(action="ignore"):
            state = {name: laid_out(weights[name], weights.slots[name]) for name in state_names}
            with contextlib.suppress(Exception):
                return _Trial(model, state).results([made_up(slot, symbols, value) for slot in slots])
    return None
