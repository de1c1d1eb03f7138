"""The sizes that a step is compiled for: an example, their ranges, and those that get a version of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim

from fusewright.generation.contract import LEAST_SIZE, MOST_TEXTS, Column, Layout
from fusewright.generation.engine.texts import blocks_for
from fusewright.program import formulas
from fusewright.program.model import Model
from fusewright.program.regions import NO_LIMIT, Region, uncovered
from fusewright.program.size_checks import Dimension
from fusewright.program.sizes import spelt
from fusewright.support.errors import ArgumentError, CaptureError

_TYPICAL_CHUNK = 128
_TYPICAL_SOURCE = 48
# Export takes no size for dynamic whose range is narrower.
_LEAST_ROOM = 4


class _Size(NamedTuple):
    least: int
    most: int | None
    example: int


def _size(least: int, most: int | None, typical: int) -> _Size | int:
    if least == most:
        return least
    most = most and max(most, _LEAST_ROOM)
    return _Size(least, most, max(min(typical, most or typical), LEAST_SIZE))


def example_call(
    facts: Mapping[str, Any], cache: list[Tensor], states: list[Tensor], features: torch.dtype
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments and their `dynamic_shapes`. `cache` and `states` give the shape of one block or slot."""
    layout = facts["layout"]
    limit = max(facts["max_length"], _LEAST_ROOM)
    is_single = layout == Layout.SINGLE
    least_length = 1 if is_single else LEAST_SIZE
    most_count = facts["chunk"] if layout == Layout.PACKED else min(facts["chunk"], limit)
    typical_count = min(_TYPICAL_CHUNK, most_count // 2, limit // 2)
    texts = _size(LEAST_SIZE, LEAST_SIZE if is_single else MOST_TEXTS, 3)
    most_rows = MOST_TEXTS if layout == Layout.ROWS else 1
    rows = _size(1, most_rows, 2)
    length = _size(least_length, limit, min(max(2 * typical_count + 1, _TYPICAL_CHUNK + 1), limit - 1))
    blocks = _size(LEAST_SIZE, None, blocks_for(2 * _TYPICAL_CHUNK + 1))
    pool = _size(LEAST_SIZE, None, 5)
    tensors = [
        _tensor(torch.int64, rows, _size(1, most_count, typical_count), len(Column)),
        _tensor(torch.int64, texts, blocks),
        _tensor(torch.bool, texts, length),
        _tensor(torch.int64, rows if states else _size(1, most_count, min(8, typical_count))),
    ]
    groups = [[_tensor(each.dtype, pool, *each.shape[1:]) for each in kind] for kind in (cache, states)]
    groups.append([])
    if (source := facts["source"]) is not None:
        new = _size(1, MOST_TEXTS, 2)
        if source["kind"] == "tokens":
            results = _size(LEAST_SIZE, source["max_length"], _TYPICAL_SOURCE)
            stored = _size(least_length, source["max_length"], _TYPICAL_SOURCE)
            inputs = _tensor(torch.int64, new, results)
        else:
            results = stored = source["results"]
            inputs = _tensor(features, new, *source["shape"])
        groups[-1] = [
            _tensor(torch.int64, texts, blocks),
            _tensor(torch.bool, texts, stored),
            inputs,
            _tensor(torch.bool, new, results),
            _tensor(torch.int64, _size(1, None, source.get("results", 2 * _TYPICAL_SOURCE)), 2),
        ]
    arguments, shapes = (
        (*(each[part] for each in tensors), *([each[part] for each in group] for group in groups)) for part in (0, 1)
    )
    return arguments, shapes


def _tensor(dtype: torch.dtype, *sizes: _Size | int) -> tuple[Any, Any]:
    """An example of these sizes, and its entry in `dynamic_shapes`."""
    example = torch.zeros([each if isinstance(each, int) else each.example for each in sizes], dtype=dtype)
    dynamic = ((dim, each) for dim, each in enumerate(sizes) if isinstance(each, _Size))
    return example, {dim: Dim.DYNAMIC(min=each.least, max=each.most) for dim, each in dynamic}


def with_decoding(model: Model, facts: Mapping[str, Any], shapes: list[dict[int, Any]]) -> Model:
    """Gives one text's decoding a version of its own. `shapes` has the `dynamic_shapes` of each flattened argument."""
    slots: Any = model.signature.slots
    _check_sizes(model, facts, shapes)
    ones = [*slots[0].sizes[:2], slots[3].sizes[0], *(slots[-1].sizes[:1] if facts["source"] else ())]
    return replace(model, specialised=[{spelt(each): 1 for each in ones if not isinstance(each, int)}])


def _check_sizes(model: Model, facts: Mapping[str, Any], shapes: list[dict[int, Any]]) -> None:
    """A model that branches on a size was captured for one side only. It is better told now than in a chat.

    This samples the sizes that steps can have. Each step also checks its own.
    """
    signature = model.signature
    slots: Any = signature.slots
    dimensions = {}
    for slot, declared in zip(slots, shapes, strict=True):
        for dim, hint in declared.items():
            name = spelt(slot.sizes[dim])
            if name not in signature.dimensions:
                raise CaptureError("cannot capture the model, since it ties the sizes of a step to one another")
            dimensions[name] = Dimension(hint.min, hint.max, signature.examples[name])
    rows, count, length, wanted = map(spelt, (*slots[0].sizes[:2], slots[2].sizes[1], slots[3].sizes[0]))
    reachable = [formulas.condition(f"{wanted} <= {rows} * {count}")]
    if facts["layout"] != Layout.PACKED:
        reachable.append(formulas.condition(f"{count} <= {length}"))
    steps = replace(signature, dimensions=dimensions, conditions=reachable)
    ranges = {name: (each.low, each.high or NO_LIMIT) for name, each in signature.dimensions.items()}
    for sizes in uncovered(steps, [Region(ranges, signature.conditions)]):
        try:
            signature.size_checks.check_conditions(sizes)
            cause = "it does not take " + ", ".join(f"{name} = {value}" for name, value in sizes.items())
        except ArgumentError as error:
            cause = str(error)
        raise CaptureError(
            f"cannot capture the model, since what it does depends on a length or on the number of rows: {cause}"
        )
