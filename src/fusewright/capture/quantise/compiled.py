"""Plans and observes the rounding of new weights for a model that is already quantised, with no tracing.

The formats and families are read off the captured graph, whose `dequantize` and `widen` nodes stand for the weights.
That graph is not decomposed, so its products are watched as PyTorch's dispatcher reaches them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusewright.capture.quantise.plan import Choice, Plan
from fusewright.capture.quantise.trials import NOISE, Trial, TrialRun, Watcher, is_slow_product, widened_product
from fusewright.capture.quantise.uses import Matrix, Use, in_memory_order, may_read_weights, weights_read_by
from fusewright.lowering.table import aten
from fusewright.program.model import Model
from fusewright.program.signature import TensorSlot, slot_for
from fusewright.quantisation.filters import noise_in_range
from fusewright.quantisation.operator import dequantize, widen
from fusewright.support import torch_dispatcher, torch_private
from fusewright.support.options import BFLOAT16


class Decoded(NamedTuple):
    """A rounded weight as the model had it. `scales` and `factors` name its further parts, if it has any."""

    slot: TensorSlot
    format: str
    matrix: Matrix
    is_looked_up: bool
    scales: str | None = None
    factors: str | None = None


def decoded_weights(model: Model) -> dict[str, Decoded]:
    """The weights that `quantize` has rounded, by name."""
    found: dict[str, Decoded] = {}
    for case in model.cases if model.rounded else ():
        names = _weight_names(model, case.graph)
        for node in case.graph.graph.nodes:
            if node.target in (dequantize, widen) and node.args[0] in names:
                found.setdefault(names[node.args[0]], _decoded(node, names, model))
    return found


def _weight_names(model: Model, module: fx.GraphModule) -> dict[Any, str]:
    placeholders = module.graph.find_nodes(op="placeholder")
    return dict(zip(placeholders[len(model.signature.slots) :], model.inputs, strict=True))


def _decoded(node: fx.Node, names: Mapping[Any, str], model: Model) -> Decoded:
    args: Any = node.args
    is_looked_up = any(each.target is aten.embedding.default for each in node.users)
    if node.target is widen:
        slot = replace(model.weights.slots[names[args[0]]], dtype=args[1])
        weight = torch.empty_strided(slot.shape, slot.strides(slot.sizes), device="meta")
        return Decoded(slot, BFLOAT16, in_memory_order(weight), is_looked_up)
    _, scales, factors, format_name, dtype, sizes, strides, matrix_sizes, matrix_strides = args
    weight = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    slot = replace(slot_for(weight, sizes), device=torch.device("cpu"))
    matrix = Matrix(tuple(matrix_sizes), tuple(matrix_strides))
    return Decoded(slot, format_name, matrix, is_looked_up, names[scales], names[factors])


def final_plan(model: Model, decoded: Mapping[str, Decoded], given: Collection[str], *, calibrates: bool) -> Plan:
    """A plan for the `given` weights, whose positions are those in `model.inputs`.

    A family keeps its factors if some of it is not given, or if they were fitted to real inputs and none are at hand.
    """
    facts = model.weights.facts
    kept = {
        each.factors for name, each in decoded.items() if name not in given or (name in facts.fitted and not calibrates)
    }
    families: dict[str, list[Choice]] = {}
    choices = []
    for at, name in enumerate(model.inputs):
        if name not in decoded or name not in given:
            continue
        weight = decoded[name]
        # Of the earlier weights, all that counts is whether any was rounded.
        earlier = frozenset([] if name in facts.on_raw_inputs else [at])
        use = Use(weight.matrix, weight.slot.dtype, earlier)
        use.is_looked_up = weight.is_looked_up
        use.is_centred_later = name in facts.centred_later
        choice = Choice(at, facts.all_names(name)[0], use, weight.format)
        if weight.factors is not None:
            if weight.factors in kept:
                choice = replace(choice, factors=model.weights[weight.factors], is_fitted=name in facts.fitted)
            families.setdefault(weight.factors, []).append(choice)
        choices.append(choice)
    return Plan(choices, list(families.values()), is_final=True)


@dataclass(frozen=True)
class CapturedTrial(Trial):
    """A call of a captured graph. `replaced` maps some rounded inputs to the positions of their new float weights."""

    replaced: Mapping[int, int]
    weight_at: Callable[[int], Tensor]
    plan: Plan

    def run(self, source: str, watcher: Watcher) -> None:
        _CapturedRun(self, source, watcher).run(self.module, *self.inputs)


class _CapturedRun(TrialRun):
    def __init__(self, trial: CapturedTrial, source: str, watcher: Watcher) -> None:
        super().__init__(source)
        placeholders = trial.module.graph.find_nodes(op="placeholder")
        self._positions: dict[Any, int] = {placeholders[at]: position for at, position in trial.replaced.items()}
        self._weight_at = trial.weight_at
        self._watcher = watcher
        # Plain noise may be far from the units of the real inputs, of which these factors are all that is left.
        self._raw_factors = {
            each.position: each.factors
            for each in trial.plan.choices
            if source == NOISE and each.is_filters and each.factors is not None and not each.use.earlier_weights
        }
        # The weights that each live value is a view of, with their positions.
        self._weights: dict[fx.Node, list[tuple[int, Tensor]]] = {}

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node.target in (dequantize, widen) and node.args[0] in self._positions:
            position = self._positions[node.args[0]]
            weight = self._weight_at(position)
            self._weights[node] = [(position, weight)]
            return weight
        weights = [each for source in node.all_input_nodes for each in self._weights.get(source, ())]
        if not weights:
            return super().call(node, args, kwargs)
        position, weight = weights[0]
        if position in self._raw_factors and node.args[0] not in self._weights:
            args = noise_in_range(self._raw_factors[position], args[0], weight.dim() - 2), *args[1:]
        with _Products(weights) as products:
            if node.target is aten.linear.default and args[0].dim() > 2:
                # For rows with gaps, ATen would take a batched product that copies the whole weight.
                rows = super().call(node, (args[0].flatten(0, -2), *args[1:]), kwargs)
                result = rows.view(*args[0].shape[:-1], *rows.shape[1:])
            else:
                result = super().call(node, args, kwargs)
        for seen in products.seen:
            self._watcher(*seen)
        results = result if isinstance(result, tuple | list) else [result]
        storages = set(map(torch_private.storage_of, results))
        self._weights[node] = [each for each in weights if torch_private.storage_of(each[1]) in storages]
        return result

    def watch(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> None:
        """Lets go of the weights that no later op reads, since each may be a copy in another dtype."""
        for value in [each for each in self._weights if each.graph is node.graph]:
            if value not in values or not self._weights[value]:
                del self._weights[value]


class _Products(torch_private.TorchDispatchMode):  # type: ignore[misc]
    """Collects what a `Watcher` is to be told of the ops that read some weights."""

    supports_higher_order_operators = True

    def __init__(self, weights: Sequence[tuple[int, Tensor]]) -> None:
        super().__init__()
        self._weights = weights
        self.seen: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps PyTorch from importing Dynamo, which takes longer than all the rest."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch_private.OpOverload) and torch_dispatcher.is_composite_everywhere(op):
            with self:
                return torch_dispatcher.call_composite(op, *args, **kwargs)
        result = widened_product(*args) if is_slow_product(op, args, kwargs) else op(*args, **kwargs)
        if may_read_weights(op):
            self._note(op, args, kwargs)
        return result

    def _note(self, op: Any, args: Any, kwargs: Any) -> None:
        """Describes the op as a graph of one node, which is what the watchers of traced graphs understand."""
        graph = fx.Graph()
        values: dict[fx.Node, Tensor] = {}

        def as_node(tensor: Tensor) -> fx.Node:
            node = graph.placeholder("operand")
            node.meta["val"] = tensor
            values[node] = tensor
            return node

        node = graph.call_function(op, *torch_private.tree_map_only(Tensor, as_node, (tuple(args), kwargs)))
        for read in weights_read_by(node):
            view = values[read.view]
            self.seen += [(at, weight, read, values) for at, weight in self._weights if _is_part_of(view, weight)]
        # The graph is garbage with cycles, and must not keep the tensors until it is collected.
        for each in values:
            each.meta.clear()


def _is_part_of(view: Tensor, weight: Tensor) -> bool:
    is_same_storage = torch_private.storage_of(view) == torch_private.storage_of(weight)
    return is_same_storage and 0 <= view.storage_offset() - weight.storage_offset() < weight.numel()
