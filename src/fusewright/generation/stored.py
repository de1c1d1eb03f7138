"""Checks that what an archive says of a Generator fits the program in it.

A Generator makes the arguments of each step itself, and hands them to compiled code unchecked. A built library also
sizes its memory by these facts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Strided
from fusewright.program.signature import Signature, Slot, TensorSlot
from fusewright.serving.instance import Instance

_COUNTS = ("max_length", "batch_size", "chunk", "vocabulary")
# A library holds tokens in 32 bits, and multiplies these counts by the sizes of its elements.
_LARGEST_COUNT = 2**31 - 1
FIRST_CACHE_ARGUMENT = 3


def check_facts(facts: Any) -> None:
    """Raises ValueError unless they have the form that `compile_step` gives them."""
    if not isinstance(facts, dict) or not isinstance(facts.get("config"), dict):
        raise ValueError("it does not describe a Generator")
    for name in _COUNTS:
        if type(facts.get(name)) is not int or not 0 < facts[name] <= _LARGEST_COUNT:
            raise ValueError(f"it does not describe a Generator: {name} must be from 1 to {_LARGEST_COUNT:,}")


def check_step(instance: Instance, facts: Mapping[str, Any]) -> None:
    """Raises ValueError unless the program is a step, as in `step.py`, that takes every call which the facts allow."""
    _check_arguments(instance.model.signature, facts)
    match instance.executables.first.results:
        case [Strided(sizes=(_, int() as count), dtype=torch.float32)] if 0 < count <= _LARGEST_COUNT:
            return
    raise ValueError("the graph does not return one row of float32 logits for each row of tokens")


def _check_arguments(signature: Signature, facts: Mapping[str, Any]) -> None:
    match signature.slots:
        case [TensorSlot(sizes=[rows, Symbol() as count]), _, TensorSlot(sizes=[_, Symbol() as length]), *_]:
            if len({rows, count, length}) != FIRST_CACHE_ARGUMENT:
                raise ValueError("the graph ties together sizes that vary apart")
        case _:
            raise ValueError("the graph does not take tokens, positions and a mask")
    tokens, positions, mask, *cache = signature.slots
    _check_slot(tokens, torch.int64, [rows, count], "tokens")
    _check_slot(positions, torch.int64, [rows, count], "positions")
    _check_slot(mask, torch.bool, [rows, length], "a mask")
    for slot in cache:
        match slot:
            case TensorSlot(sizes=[_, int() as heads, int() as room, int() as width]) if room >= facts["max_length"]:
                _check_slot(slot, slot.dtype, [rows, heads, room, width], "a cache")
            case _:
                raise ValueError(f"{slot} is not a cache for {facts['max_length']} tokens")
    _check_range(signature, rows, facts["batch_size"], "rows")
    _check_range(signature, count, min(facts["chunk"], facts["max_length"]), "new tokens")
    _check_range(signature, length, facts["max_length"], "tokens")


def _check_slot(slot: Slot, dtype: torch.dtype, sizes: Sequence[Index], what: str) -> None:
    if isinstance(slot, TensorSlot) and (slot.dtype, list(slot.sizes), slot.device.type) == (dtype, sizes, "cpu"):
        order = [dim for dim in slot.order if sizes[dim] != 1]
        if order == sorted(order):
            return
    raise ValueError(f"{slot} is not how a Generator passes {what}")


def _check_range(signature: Signature, size: Index, most: int, what: str) -> None:
    allowed = signature.dimensions.get(size.name, ()) if isinstance(size, Symbol) else (size,)
    if 1 not in allowed or most not in allowed:
        raise ValueError(f"the graph does not take from 1 to {most} {what}")
