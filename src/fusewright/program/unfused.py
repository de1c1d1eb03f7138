"""Runs a model's captured graph op by op through ATen, which needs no tracing and is what eager does."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.lowering.preconditions import RANK_FROM_DATA
from fusewright.program.aliasing import aten
from fusewright.program.interpreter import Deferred, GraphInterpreter
from fusewright.program.model import Case, Model
from fusewright.program.weights import laid_out
from fusewright.support import torch_private
from fusewright.support.errors import FusewrightError, SizeError


class UnfusedRun(GraphInterpreter):
    """One call. It updates `state` and no other weight, and a call that is refused early fetches few weights."""

    def __init__(self, model: Model, case: Case, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._model = model
        self._case = case
        self._state = state
        self.read: dict[str, torch.Tensor] = {}
        self.copied: dict[str, tuple[torch.Tensor, int]] = {}  # each with its version before the call
        self.held: list[Any] = []

    def results(self, leaves: Sequence[Any]) -> list[Any]:
        graph = self._case.graph
        inputs = zip(self._model.inputs, graph.graph.find_nodes(op="placeholder")[len(leaves) :], strict=True)
        weights = [Deferred(functools.partial(self._weight, name, node)) for name, node in inputs]
        return list(self.run(graph, *leaves, *weights))

    def _weight(self, name: str, node: fx.Node) -> torch.Tensor:
        weights = self._model.weights
        if name in self._state:
            tensor = _fixed_in_place(self._state[name])
        elif self._case.aliases.may_be_written(node):
            tensor = laid_out(weights[name], weights.slots[name])
            self.copied[name] = tensor, torch_private.version(tensor)
        else:
            tensor = self.read[name] = weights[name]
        self.held.append(tensor)
        return tensor

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """An index has no dimensions only if `squeeze` dropped one that was traced. Python takes it for an int."""
        is_store = node.target is aten.index_put_.default and not any([*args[3:], *kwargs.values()])
        if node.target is aten.index.Tensor or is_store:
            if any(each is not None and each.dim() == 0 for each in args[1]):
                index = tuple(slice(None) if each is None else each for each in args[1])
                if not is_store:
                    return args[0][index].clone()
                args[0][index] = args[2]
                return args[0]
        return super().call(node, args, kwargs)

    def attribute(self, held: Any) -> Any:
        self.held.append(held)
        return super().attribute(held)


def _fixed_in_place(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, in memory that no op can resize, as `out=` would. Compiled code keeps the address of state."""
    borrowed = tensor.untyped_storage()[:]
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def run_unfused(model: Model, leaves: Sequence[Any], state: Mapping[str, torch.Tensor]) -> list[Any]:
    """The results of a call. The weights that it had to unpack are kept for later calls."""
    run = UnfusedRun(model, model.case_for(model.signature.check(leaves)), state)
    try:
        results = run.results(leaves)
    except RuntimeError as error:
        if RANK_FROM_DATA in str(error):
            raise SizeError(str(error)) from None
        raise
    for name, tensor in run.read.items():
        model.weights.keep(name, tensor)
    for name, (tensor, version) in run.copied.items():
        if torch_private.version(tensor) != version:
            raise FusewrightError(f"the model updates {name} at these sizes only; compile it with such an example")
    held = {*map(torch_private.storage_of, run.held)} - {None}
    return [each.clone() if torch_private.storage_of(each) in held else each for each in results]
