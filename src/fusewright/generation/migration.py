"""Rewrites the step of a Generator that was stored in format version 2 as the step of `contract.py`.

    step(tokens, positions, mask, cache) -> logits of each row's last token

That step had two dense tensors `[row, head, room, width]` for each layer, and used each in one way:

    cache.index_copy_(2, places, new)[:, :, :length]        and in a sliding layer then [:, :, -reach:]

Those become a store into a pool and a gather from it, which gives the layout SINGLE. The rest of the graph is kept.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fusewright.capture.export.export import as_inference
from fusewright.capture.export.retrace import FakeInputs
from fusewright.generation.contract import FIRST_CACHE_ARGUMENT, LEAST_SIZE, Column, Layout
from fusewright.generation.engine.texts import blocks_for
from fusewright.generation.tracing.arguments import Tokens
from fusewright.generation.tracing.pools import Pool, PoolFormat
from fusewright.ir.algebra.index import Index, Symbol
from fusewright.program import formulas
from fusewright.program.model import Case, Model
from fusewright.program.signature import Signature, TensorSlot
from fusewright.program.size_checks import Dimension
from fusewright.program.sizes import Condition, all_hold, renamed, spelt, symbol
from fusewright.program.trees import Tree

aten = torch.ops.aten
_OLD_FIRST_CACHE_ARGUMENT = 3
_TOKEN_DIM = 2  # of keys and values
_NO_END = 2**63 - 1
_NOT_A_STEP = "the graph is not the step of a Generator of version 2"


def is_old(facts: Mapping[str, Any]) -> bool:
    return "layout" not in facts


def migrated_facts(facts: Mapping[str, Any], migrated: Model) -> dict[str, Any]:
    return {
        **facts,
        "layout": Layout.SINGLE.value,
        "reads_drafts": False,  # the graph computes only the last token's logits
        "cache_tensors": len(migrated.signature.slots) - FIRST_CACHE_ARGUMENT,
        "state_tensors": 0,
        "cache_bytes": None,
        "takes_positions": True,
        "rescales_after": None,
        "rereads": False,
        "source": None,
    }


def migrated_model(old: Model) -> Model:
    """The same weights under the new step. Raises ValueError unless `old` is a step of version 2."""
    step = _OldStep.of(old.signature)
    signature = _signature(old.signature, step)
    new = replace(old, signature=signature, specialised=[{spelt(step.count): 1}])
    rewriter = _Rewriter(new, step)
    cases = [Case.of(rewriter.rewritten(each.graph), step.for_one_row(each.conditions)) for each in old.cases]
    cases.sort(key=lambda each: not all_hold(each.conditions, signature.examples))
    return replace(new, cases=cases)


@dataclass(frozen=True)
class _Layer:
    """The heads and the width of one layer's keys, and of its values."""

    keys: tuple[int, int]
    values: tuple[int, int]
    dtype: torch.dtype

    @property
    def form(self) -> PoolFormat:
        """A pool has as many heads of keys as of values, so where those differ it holds several heads as one."""
        heads = math.gcd(self.keys[0], self.values[0])
        return PoolFormat(heads, math.prod(self.keys) // heads, math.prod(self.values) // heads, self.dtype)


@dataclass(frozen=True)
class _OldStep:
    rows: Index
    count: Symbol
    length: Symbol
    layers: Sequence[_Layer]

    @classmethod
    def of(cls, signature: Signature) -> "_OldStep":
        match signature.slots:
            case [TensorSlot(sizes=[rows, Symbol() as count]), _, TensorSlot(sizes=[_, Symbol() as length]), *cache]:
                if isinstance(rows, Symbol) or rows == 1:
                    return cls(rows, count, length, [_layer(cache[at : at + 2]) for at in range(0, len(cache), 2)])
        raise ValueError(_NOT_A_STEP)

    def for_one_row(self, conditions: Sequence[Condition]) -> list[Condition]:
        fixed = (formulas.condition(renamed(each.text, {spelt(self.rows): "1"}), each.reason) for each in conditions)
        return [each for each in fixed if not each.always_holds]


def _layer(slots: Sequence[Any]) -> _Layer:
    match slots:
        case [
            TensorSlot(sizes=[_, int(key_heads), _, int(key_width)], dtype=dtype),
            TensorSlot(sizes=[_, int(value_heads), _, int(value_width)]),
        ] if min(key_heads, key_width, value_heads, value_width) > 0:
            return _Layer((key_heads, key_width), (value_heads, value_width), dtype)
    raise ValueError(_NOT_A_STEP)


def _slot(dtype: torch.dtype, *sizes: Index) -> TensorSlot:
    return TensorSlot(dtype, sizes, range(len(sizes)), torch.device("cpu"))


def _pool_slots(form: PoolFormat) -> list[TensorSlot]:
    with torch.device("meta"):
        return [_slot(each.dtype, symbol("pool"), *each.shape[1:]) for each in form.empty(1)]


def _signature(old: Signature, step: _OldStep) -> Signature:
    pools = [slot for layer in step.layers for slot in _pool_slots(layer.form)]
    dimensions = {each.name: old.dimensions[each.name] for each in (step.count, step.length)}
    dimensions["blocks"] = Dimension(LEAST_SIZE, None, max(blocks_for(old.examples[step.length.name]), LEAST_SIZE))
    dimensions["pool"] = dimensions["blocks"]
    parameters = {name: Tree() for name in ("tokens", "tables", "mask", "wanted")}
    parameters |= {"cache": Tree("list", [Tree() for _ in pools]), "states": Tree("list"), "sources": Tree("list")}
    slots = [
        _slot(torch.int64, 1, step.count, len(Column)),
        _slot(torch.int64, LEAST_SIZE, symbol("blocks")),
        _slot(torch.bool, LEAST_SIZE, step.length),
        _slot(torch.int64, 1),
        *pools,
    ]
    return Signature(parameters, len(parameters), slots, dimensions, step.for_one_row(old.conditions), old.results)


def _old_arguments(tokens: Tensor, tables: Tensor, mask: Tensor) -> list[Tensor]:
    """Those before the cache, and then the slots of the new tokens and of all tokens."""
    new = Tokens.of(tokens, tables, mask)
    return [*map(_dense, (new.ids, new.positions, mask[:1])), new.slots(), new.own.all_slots()]


def _store(layer: _Layer, slots: Tensor, keys: Tensor, values: Tensor, *pool: Tensor) -> list[Tensor]:
    by_token = (each[0].transpose(0, 1).flatten(1).unflatten(1, (layer.form.heads, -1)) for each in (keys, values))
    Pool(layer.form, pool).store(slots, *by_token)
    return []


def _gather(layer: _Layer, slots: Tensor, *pool: Tensor) -> list[Tensor]:
    pairs = zip(Pool(layer.form, pool).gather(slots), (layer.keys, layer.values), strict=True)
    return [_dense(each.flatten(1).unflatten(1, shape).transpose(0, 1)[None]) for each, shape in pairs]


def _dense(tensor: Tensor) -> Tensor:
    """A copy that allows any view that the old graph takes."""
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class _Use:
    """The nodes by which an old graph writes to one tensor of its cache, and reads it."""

    write: fx.Node
    filled: fx.Node
    window: fx.Node | None

    @classmethod
    def of(cls, cache: fx.Node) -> "_Use":
        write = _only_user(cache, aten.index_copy_.default)
        filled = write and _only_user(write, aten.slice.Tensor)
        if write is None or filled is None:
            raise ValueError(f"{_NOT_A_STEP}: it does not use its cache as one")
        window = _only_user(filled, aten.slice.Tensor)
        return cls(write, filled, window if window is not None and window.args[3] == _NO_END else None)

    @property
    def shown(self) -> fx.Node:
        """What attention sees."""
        return self.window or self.filled


def _only_user(node: fx.Node, op: Any) -> fx.Node | None:
    """The node's one user, if that is this op along the tokens."""
    match list(node.users):
        case [user] if user.target is op and len(user.args) == 4 and user.args[:2] == (node, _TOKEN_DIM):
            return user
    return None


class _Rewriter:
    """It traces the functions above at the sizes of the `new` signature, and splices them into the old graphs."""

    def __init__(self, new: Model, step: _OldStep) -> None:
        self._signature = new.signature
        self._step = step
        self._inputs = FakeInputs(new, new.signature.examples, ())
        self._arguments = self._traced(_old_arguments, new.signature.slots[:3])
        self._stores = {layer: self._traced_store(layer) for layer in set(step.layers)}
        self._gathers = {layer: self._traced_gather(layer) for layer in set(step.layers)}

    def _traced(self, function: Callable[..., list[Tensor]], slots: Sequence[Any]) -> fx.Graph:
        from torch.fx.experimental.proxy_tensor import make_fx

        with as_inference(), self._inputs.mode:
            examples = [self._inputs.example_for(each) for each in slots]
            graph: fx.Graph = make_fx(lambda given: function(*given), pre_dispatch=True)(examples).graph
        for node in graph.nodes:
            node.meta = {}
        return graph

    def _traced_store(self, layer: _Layer) -> fx.Graph:
        count = self._step.count
        new = [_slot(layer.dtype, 1, heads, count, width) for heads, width in (layer.keys, layer.values)]
        slots = [_slot(torch.int64, count), *new, *_pool_slots(layer.form)]
        return self._traced(functools.partial(_store, layer), slots)

    def _traced_gather(self, layer: _Layer) -> fx.Graph:
        slots = [_slot(torch.int64, self._step.length), *_pool_slots(layer.form)]
        return self._traced(functools.partial(_gather, layer), slots)

    def rewritten(self, old: fx.GraphModule) -> fx.GraphModule:
        graph = fx.Graph()
        leaves = [graph.placeholder(f"leaf{number}") for number in range(len(self._signature.slots))]
        inputs = list(old.graph.find_nodes(op="placeholder"))
        first_weight = _OLD_FIRST_CACHE_ARGUMENT + 2 * len(self._step.layers)
        copies = {each: graph.node_copy(each) for each in inputs[first_weight:]}
        *arguments, new_slots, all_slots = _spliced(graph, self._arguments, leaves[:3])
        copies |= zip(inputs, arguments, strict=False)
        cache = inputs[_OLD_FIRST_CACHE_ARGUMENT:first_weight]
        stand_ins = [graph.placeholder(each.name) for each in cache]
        copies |= zip(cache, stand_ins, strict=True)
        graph.output(graph.graph_copy(old.graph, copies))
        for stand_in in stand_ins:
            _read_rows_from(arguments[0], stand_in)
        pools = iter(leaves[FIRST_CACHE_ARGUMENT:])
        for layer, keys, values in zip(self._step.layers, stand_ins[::2], stand_ins[1::2], strict=True):
            pool = [next(pools) for _ in _pool_slots(layer.form)]
            self._use_pool(layer, pool, _Use.of(keys), _Use.of(values), new_slots, all_slots)
        for stand_in in stand_ins:
            graph.erase_node(stand_in)
        try:
            graph.lint()
        except RuntimeError:
            raise ValueError(f"{_NOT_A_STEP}: it reads a layer's keys before it has written its values") from None
        return fx.GraphModule(old, graph)

    def _use_pool(
        self, layer: _Layer, pool: Sequence[fx.Node], keys: _Use, values: _Use, new_slots: fx.Node, slots: fx.Node
    ) -> None:
        graph = slots.graph
        with graph.inserting_before(values.shown):
            _spliced(graph, self._stores[layer], [new_slots, keys.write.args[3], values.write.args[3], *pool])
            if keys.window is not None and values.window is not None:
                slots = graph.call_function(aten.slice.Tensor, (slots, 0, *values.window.args[2:]))
            elif keys.window is not None or values.window is not None:
                raise ValueError(f"{_NOT_A_STEP}: its keys and values have different windows")
            gathered = _spliced(graph, self._gathers[layer], [slots, *pool])
        for use, shown in zip((keys, values), gathered, strict=True):
            use.shown.replace_all_uses_with(shown)
            for node in filter(None, (use.window, use.filled, use.write)):
                graph.erase_node(node)


def _spliced(graph: fx.Graph, part: fx.Graph, arguments: Sequence[Any]) -> list[fx.Node]:
    """Copies `part` into the graph, and returns its results."""
    results: Any = graph.graph_copy(part, dict(zip(part.find_nodes(op="placeholder"), arguments, strict=True)))
    return list(results)


def _read_rows_from(tokens: fx.Node, cache: fx.Node) -> None:
    """Export reads the number of rows off whichever argument it likes."""
    for user in list(cache.users):
        if user.target is aten.sym_size.int and user.args == (cache, 0):
            user.replace_input_with(cache, tokens)
