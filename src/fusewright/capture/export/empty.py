"""Makes the versions for empty tensors cheap: what has no elements is not computed, and reads no weight."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.export import as_inference
from fusewright.capture.export.retrace import FakeInputs, Traced, in_signature_terms
from fusewright.capture.export.symbols import conditions_from, size_from, text_of
from fusewright.ir.algebra.index import Index
from fusewright.ir.program import leaves
from fusewright.program import formulas
from fusewright.program.aliasing import aten, packet_of
from fusewright.program.model import Model
from fusewright.program.regions import Region
from fusewright.program.signature import IntegerSlot, TensorSlot, slot_for
from fusewright.program.sizes import Condition, Symbols, evaluate, names_in, spelt
from fusewright.support import torch_private

_CHECKS_OF_TRACING = (aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)


def _is_empty(example: object) -> bool:
    return torch_private.storage_of(example) is not None and any(
        isinstance(size, int) and size == 0
        for size in example.shape  # type: ignore[attr-defined]
    )


def _size(size: int | torch.SymInt, traced: Traced) -> Index | None:
    """A traced size in the signature's terms. It is None if it depends on data, or is more than a formula can say."""
    if isinstance(size, int):
        return size
    expression = in_signature_terms(torch_private.symbolic_parts(size)[0], traced.names)
    with contextlib.suppress(SyntaxError, ValueError):
        return None if expression is None else size_from(expression)
    return None


def tensor_bytes(traced: Traced) -> list[Index]:
    """How large the tensors of a graph are before it is fused, leaving out those whose size depends on data."""
    examples: Any = (each for node in traced.graph.graph.nodes for each in leaves(node.meta.get("val")))
    sizes = (each.numel() * each.dtype.itemsize for each in examples if torch_private.storage_of(each) is not None)
    distinct = {size if isinstance(size, int) else torch_private.symbolic_parts(size)[0]: size for size in sizes}
    return [found for size in distinct.values() if (found := _size(size, traced)) is not None]


def _slot(example: object, traced: Traced) -> TensorSlot | IntegerSlot | None:
    if isinstance(example, torch.SymInt):
        return None if (size := _size(example, traced)) is None else IntegerSlot(size)
    if not isinstance(example, torch.Tensor) or torch_private.storage_of(example) is None:
        return None
    sizes: list[Any] = [_size(size, traced) for size in example.shape]
    return None if None in sizes else slot_for(example, sizes)


class _Maker:
    """Adds nodes that need nothing but the sizes of a graph's inputs."""

    def __init__(self, traced: Traced) -> None:
        self._graph = traced.graph.graph
        self._symbols: dict[str, fx.Node] = {}
        inputs = self._graph.find_nodes(op="placeholder")
        with self._graph.inserting_before(next(node for node in self._graph.nodes if node.op != "placeholder")):
            for node in inputs:
                example = node.meta["val"]
                for dim, size in enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]:
                    if (name := traced.names.get(str(size))) is not None and name not in self._symbols:
                        self._symbols[name] = node if dim is None else self._call(size, aten.sym_size.int, node, dim)

    def _call(self, example: object, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(function, args, kwargs)
        node.meta["val"] = example
        return node

    def _size(self, size: Index, example: Any) -> Any:
        if isinstance(example, int):
            return example
        used = {name: self._symbols[name] for name in sorted(names_in(size))}
        return self._call(example, formulas.size_at, spelt(size), used)

    def make(self, slot: TensorSlot | IntegerSlot, example: Any, before: fx.Node) -> Any:
        """An integer, or a tensor that is not filled."""
        with self._graph.inserting_before(before):
            if isinstance(slot, IntegerSlot):
                return self._size(slot.size, example)
            sizes = list(map(self._size, slot.sizes, example.shape))
            options = {"dtype": slot.dtype, "device": slot.device}
            return self._call(example, aten.empty_permuted.default, sizes, list(slot.order), **options)


def _requirements(node: fx.Node) -> Iterator[Any]:
    """What eager asks of an op's sizes even if its result is empty, and tracing does not guard on."""
    if node.target in (aten.select.int, aten.select_scatter.default):
        examples: Any = fx.map_arg(node.args, lambda each: each.meta["val"])
        x, *_, dim, index = examples
        yield from (index < x.shape[dim], index >= -x.shape[dim])


def _conditions_without_ops(traced: Traced) -> list[Condition]:
    """The conditions for skipping a graph's ops. Where one fails, the last resort raises eager's error."""
    required = (each for node in traced.graph.graph.nodes for each in _requirements(node))
    unproven = (
        each for each in required if isinstance(each, torch.SymBool) and not torch_private.statically_known_true(each)
    )
    relations = (in_signature_terms(torch_private.symbolic_parts(each)[0], traced.names) for each in unproven)
    added = conditions_from(text_of(each) for each in relations if each is not None)
    return list(dict.fromkeys([*traced.region.conditions, *added]))


def without_empty_values(traced: Traced) -> Traced:
    """Drops the ops whose results have no elements, and whatever only they read."""
    graph = traced.graph.graph
    conditions = _conditions_without_ops(traced)
    # A node that nothing reads is there for its effect.
    effects = {node for node in graph.nodes if not node.users}
    maker = _Maker(traced)
    for node in list(graph.nodes):
        example = node.meta.get("val")
        if node.op == "call_function" and _is_empty(example) and (slot := _slot(example, traced)) is not None:
            node.replace_all_uses_with(maker.make(slot, example, node))
    graph.eliminate_dead_code(lambda node: node in effects or node.is_impure())
    traced.graph.recompile()
    return replace(traced, region=Region(traced.region.ranges, conditions))


def with_only_empty_results(model: Model, ordinary: Traced, typical: Symbols, symbols: Symbols) -> Traced | None:
    """A version for `symbols` that takes no tracing, if the zeros among them leave nothing to compute.

    It has the shapes of the `ordinary` version, which serves `typical` values in place of those zeros. Only a trial
    shows whether eager accepts the sizes and agrees on those shapes.
    """
    zeros = [name for name, value in symbols.items() if not value]
    unread = (node for node in ordinary.graph.graph.nodes if node.op == "call_function" and not node.users)
    if ordinary.mutated or any(packet_of(node) not in _CHECKS_OF_TRACING for node in unread):
        return None
    slots = {each: _slot(each.meta.get("val"), ordinary) for each in _results(ordinary) if isinstance(each, fx.Node)}
    if not all(_leaves_nothing(slot, symbols) for slot in slots.values()):
        return None
    inputs = FakeInputs(model, symbols, zeros)
    graph = fx.Graph()
    for node, example in zip(ordinary.graph.graph.find_nodes(op="placeholder"), inputs.values, strict=True):
        graph.placeholder(node.name).meta["val"] = example
    output = graph.output(())
    ranges = {**ordinary.region.ranges, **dict.fromkeys(zeros, (0, 0))}
    filled = {name: typical[name] for name in zeros}
    conditions = [formulas.condition(each.text, given=filled) for each in _conditions_without_ops(ordinary)]
    conditions += model.case_for(symbols).conditions
    traced = Traced(fx.GraphModule({}, graph), Region(ranges, conditions), [], inputs.names)
    maker = _Maker(traced)
    made = {}
    for node, slot in slots.items():
        assert slot is not None
        with as_inference(), inputs.mode:
            example = inputs.example_for(slot)
        # A size that is 0 only for the other symbols' present values will not do.
        if isinstance(slot, TensorSlot) and not _is_empty(example):
            return None
        made[node] = maker.make(_slot(example, traced) or slot, example, output)
    output.args = (tuple(fx.map_arg(_results(ordinary), made.__getitem__)),)
    traced.graph.recompile()
    # A `min` or `max` in a formula would have been decided for the example alone.
    return None if inputs.mode.shape_env.guards else traced


def _leaves_nothing(slot: TensorSlot | IntegerSlot | None, symbols: Symbols) -> bool:
    """Whether a result is known from these sizes alone."""
    if isinstance(slot, TensorSlot):
        return min((evaluate(size, symbols) for size in slot.sizes), default=1) == 0
    return slot is not None


def has_shapes_of(traced: Traced, results: Sequence[Any]) -> bool:
    """Whether a version, at the sizes that it was made for, gives tensors like these. Data may decide some sizes."""

    def is_like(example: torch.Tensor, result: torch.Tensor) -> bool:
        sizes = [size if isinstance(size, int) else torch_private.symbolic_parts(size)[2] for size in example.shape]
        return (example.dtype, example.dim()) == (result.dtype, result.dim()) and all(
            size in (None, found) for size, found in zip(sizes, result.shape, strict=True)
        )

    pairs = zip(_results(traced), results, strict=True)
    return all(is_like(node.meta["val"], result) for node, result in pairs if isinstance(result, torch.Tensor))


def _results(traced: Traced) -> Sequence[Any]:
    results: Any = traced.graph.graph.output_node().args[0]
    return list(results)
