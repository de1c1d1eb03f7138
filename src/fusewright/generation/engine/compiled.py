"""Makes an engine of a compiled step."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fusewright.generation.contract import FIRST_CACHE_ARGUMENT, Sources
from fusewright.generation.engine.cache import Cache, Entry
from fusewright.generation.engine.engine import Engine
from fusewright.generation.engine.runner import Runner
from fusewright.ir.algebra.index import Symbol
from fusewright.serving.instance import Instance


def engine_of(instance: Instance, facts: Mapping[str, Any]) -> Engine:
    slots: Any = instance.model.signature.slots
    # Where each symbol can be read off the arguments.
    places = {
        size.name: (at, dim)
        for at, slot in enumerate(slots)
        for dim, size in enumerate(slot.sizes)
        if isinstance(size, Symbol)
    }

    def bind(arguments: list[Tensor]) -> Callable[[], Tensor]:
        run = instance.trusted_runner({name: arguments[at].size(dim) for name, (at, dim) in places.items()})
        return lambda: run(arguments.copy())[0]

    blocks = facts["cache_tensors"]
    held = slots[FIRST_CACHE_ARGUMENT:][: blocks + facts["state_tensors"]]
    entries = [Entry(tuple(each.sizes[1:]), each.dtype) for each in held]
    cache = Cache(entries[:blocks], entries[blocks:], facts)
    reads_features = facts["source"] is not None and facts["source"]["kind"] == "features"
    features = Sources(*slots[-len(Sources._fields) :]).inputs.dtype if reads_features else None
    return Engine(Runner(bind, cache, facts, features), facts)
