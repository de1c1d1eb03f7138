"""Traces a captured graph once more, into the functional ATen graph that the pipeline compiles."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.export import as_inference
from fusewright.capture.export.functionalise import functionalise
from fusewright.capture.export.squeezes import assumptions_in
from fusewright.capture.export.symbols import condition_from, text_of
from fusewright.capture.passes.opaque import hide_quantised_tensors
from fusewright.lowering.nodes import add_call
from fusewright.program.model import Model
from fusewright.program.regions import NO_LIMIT, Region
from fusewright.program.signature import FixedSlot, IntegerSlot, TensorSlot
from fusewright.program.sizes import Symbols, evaluate
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError


@dataclass(frozen=True)
class Traced:
    """A version's graph. It takes the leaves that are not fixed, the signature's derived symbols, and the weights.

    It is right for the sizes in `region`. It writes into the inputs at `mutated`.
    """

    graph: fx.GraphModule
    region: Region
    mutated: list[int]
    names: dict[str, str]  # for each symbol of the graph, the signature's


class FakeInputs:
    """The inputs of a trace, in which the `fixed` symbols have their examples' values and no other is 0."""

    def __init__(self, model: Model, examples: Symbols, fixed: Collection[str]) -> None:
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        signature = model.signature
        env = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.mode = torch_private.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        self.sizes: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        self.ranges: dict[str, tuple[int, int]] = {}
        for name, dimension in signature.dimensions.items():
            example = examples[name]
            low, high = (example, example) if name in fixed else (max(dimension.low, 1), dimension.high or NO_LIMIT)
            self.ranges[name] = low, high
            if low == high:
                self.sizes[name] = low
                continue
            source = torch_private.ConstantSource(name)
            symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            env.constrain_symbol_range(symbol, compiler_min=low, compiler_max=high)
            self.sizes[name] = env.create_symintnode(symbol, hint=example, source=source)
            self.names[str(symbol)] = name
        with as_inference(), self.mode:
            self.values = [self.example_for(slot) for slot in signature.slots if not isinstance(slot, FixedSlot)]
            self.values += [self.sizes[name] for name in signature.derived_symbols]
            self.values += [self.example_for(model.weights.slots[name]) for name in model.inputs]

    def example_for(self, slot: TensorSlot | IntegerSlot) -> Any:
        if isinstance(slot, IntegerSlot):
            return evaluate(slot.size, self.sizes)
        shape = [evaluate(size, self.sizes) for size in slot.sizes]
        return torch.empty_strided(shape, slot.strides(shape), dtype=slot.dtype, device=slot.device)


def in_signature_terms(expression: Any, names: Mapping[str, str]) -> Any:
    """An expression over a trace's symbols as one over the signature's, or None if it depends on data."""
    if not all(str(symbol) in names for symbol in expression.free_symbols):
        return None
    return expression.xreplace({symbol: type(symbol)(names[str(symbol)]) for symbol in expression.free_symbols})


def retrace(model: Model, examples: Symbols, fixed: Collection[str] = ()) -> Traced:
    """Traces a version whose region holds `examples`. In that region, the `fixed` symbols have no other value."""
    # Code that allowed for empty tensors would be slower for all others, so they get code of their own.
    fixed = {*fixed, *(name for name, value in examples.items() if not 0 < value <= NO_LIMIT)}
    while True:
        traced = _trace(model, examples, fixed)
        unmet = [each for each in traced.region.conditions if not each.holds(examples)]
        if not unmet:
            return traced
        fixed.update(*(each.names for each in unmet))


def _trace(model: Model, examples: Symbols, fixed: set[str]) -> Traced:
    inputs = FakeInputs(model, examples, fixed)
    case = model.case_for(examples)
    module = _with_run_time_inputs(model, case.graph)
    with as_inference():
        graph, mutated = functionalise(module, inputs.values, inputs.mode)
    for at in mutated:
        if at >= model.passed and (name := model.inputs[at - model.passed]) in model.weights.facts.overlapping:
            raise CaptureError(f"the model updates {name}, which shares memory with another of its tensors; clone one")
    _copy_held_results(graph, model.passed)
    squeezed = (torch_private.symbolic_parts(each.holds)[0] for each in assumptions_in(graph))
    assumed = [*(guard.expr for guard in inputs.mode.shape_env.guards), *squeezed]
    guards = [in_signature_terms(each, inputs.names) for each in assumed]
    ranges = dict(inputs.ranges)
    conditions = list(case.conditions)
    for guard in dict.fromkeys(each for each in guards if each is not None and each.free_symbols):
        name = str(next(iter(guard.free_symbols)))
        low, high = ranges[name]
        # A range is quicker to check, and to search round.
        if type(guard).__name__ == "Unequality" and {*map(str, guard.args)} == {name, "1"} and examples[name] > 1:
            ranges[name] = max(low, 2), high
        else:
            conditions.append(condition_from(text_of(guard)))
    hide_quantised_tensors(graph.graph)
    return Traced(graph, Region(ranges, conditions), mutated, inputs.names)


def _with_run_time_inputs(model: Model, captured: fx.GraphModule) -> fx.GraphModule:
    """The captured graph with the inputs of a version."""
    graph = fx.Graph()
    signature = model.signature
    values: list[Any] = [
        slot.value if isinstance(slot, FixedSlot) else graph.placeholder(_identifier(name))
        for name, slot in zip(signature.names, signature.slots, strict=True)
    ]
    for name in signature.derived_symbols:
        graph.placeholder(name)
    values += [graph.placeholder(_identifier(name)) for name in model.inputs]
    copies = dict(zip(captured.graph.find_nodes(op="placeholder"), values, strict=True))
    graph.output(tuple(graph.graph_copy(captured.graph, copies)))  # type: ignore[arg-type]
    for node in graph.find_nodes(op="placeholder"):
        node.target = node.name
    module: fx.GraphModule = torch_private.LazyGraphModule(captured, graph)  # stamping needs no Python for it
    # As buffers, its constants would become further inputs.
    for owner in module.modules():
        for name, constant in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            delattr(owner, name)
            setattr(owner, name, constant)
    return module


def _identifier(name: str) -> str:
    return "_".join("".join(each if each.isascii() and each.isalnum() else " " for each in f"in {name}").split())


def _copy_held_results(module: fx.GraphModule, arguments: int) -> None:
    """A result must not be a weight, which the caller could change, or state, which the next call would."""

    def storage(node: fx.Node) -> int | None:
        return torch_private.storage_of(node.meta.get("val"))

    graph = module.graph
    output = graph.output_node()
    held = {*map(storage, graph.find_nodes(op="placeholder")[arguments:])} - {None}
    for node in output.all_input_nodes:
        if storage(node) in held or node.op == "get_attr":
            copy = add_call(torch.ops.aten.clone.default, (node,), {}, before=output, meta=node.meta)
            output.replace_input_with(node, copy)
