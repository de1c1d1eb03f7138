"""Checks that what an archive says of a Generator fits the program in it.

A Generator makes the arguments of each step itself, and hands them to compiled code unchecked. A built library also
sizes its memory by these facts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusewright.generation import migration
from fusewright.generation.contract import FIRST_CACHE_ARGUMENT, LEAST_SIZE, MOST_TEXTS, Column, Layout
from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Strided
from fusewright.program.signature import Signature, Slot, TensorSlot
from fusewright.serving.instance import Instance

# A library multiplies these counts by the sizes of its elements.
_LARGEST_COUNT = 2**31 - 1


def check_facts(facts: Any) -> None:
    """Raises ValueError unless they have the form that `compile_step` gives them."""
    if not isinstance(facts, dict) or not isinstance(facts.get("config"), dict):
        raise ValueError("it does not describe a Generator")
    _check_counts(facts, "max_length", "batch_size", "chunk", "vocabulary")
    if migration.is_old(facts):
        return
    _check_counts(facts, "cache_tensors", "state_tensors", least=0)
    _check_counts(facts, *(name for name in ("rescales_after",) if facts[name] is not None))
    _check_counts(facts, *(name for name in ("cache_bytes",) if facts[name] is not None), most=2**62)
    Layout(facts["layout"])
    flags = {name: facts[name] for name in ("takes_positions", "rereads")}
    for name, flag in (flags | {"reads_drafts": facts.get("reads_drafts", True)}).items():
        if not isinstance(flag, bool):
            raise ValueError(f"it does not describe a Generator: {name} must be true or false")
    match facts["source"]:
        case None:
            pass
        case {"kind": "tokens", **others} if others.keys() == {"max_length", "vocabulary"}:
            _check_counts(others, *others)
        case {"kind": "features", "shape": list(shape), **others} if others.keys() == {"results"}:
            sizes = {f"size {dim} of the features": each for dim, each in enumerate(shape)} | others
            _check_counts(sizes, *sizes)
        case _:
            raise ValueError("it does not describe the input of an encoder")


def _check_counts(facts: Mapping[Any, Any], *names: Any, least: int = 1, most: int = _LARGEST_COUNT) -> None:
    for name in names:
        if type(facts.get(name)) is not int or not least <= facts[name] <= most:
            raise ValueError(f"it does not describe a Generator: {name} must be from {least} to {most:,}")


def check_step(instance: Instance, facts: Mapping[str, Any]) -> None:
    """Raises ValueError unless the program is a step, as in `contract.py`, that takes all that the facts allow."""
    signature = instance.model.signature
    expected = _arguments(signature, facts)
    if len(expected) != len(signature.slots) or signature.derived_symbols:
        raise ValueError("the graph does not take the arguments of a step")
    sizes: dict[_Varying, Index] = {}
    for slot, (what, dtype, shape) in zip(signature.slots, expected, strict=True):
        if not _is_dense(slot, dtype, len(shape)):
            raise ValueError(f"{slot} is not how a Generator passes {what}")
        assert isinstance(slot, TensorSlot)
        for size, wanted in zip(slot.sizes, shape, strict=True):
            if size != (wanted if isinstance(wanted, int) else sizes.setdefault(wanted, size)):
                raise ValueError(f"{slot} is not how a Generator passes {what}")
    symbols = [each for each in sizes.values() if isinstance(each, Symbol)]
    if len(set(symbols)) != len(symbols):
        raise ValueError("the graph ties together sizes that vary apart")
    for (what, least, most), size in sizes.items():
        allowed = signature.dimensions.get(size.name, ()) if isinstance(size, Symbol) else (size,)
        if least not in allowed or most not in allowed:
            raise ValueError(f"the graph does not take from {least} to {most} {what}")
    for version in instance.executables.versions:
        match version.results:
            case [Strided(sizes=(_, int() as count), dtype=torch.float32)] if 0 < count <= _LARGEST_COUNT:
                continue
        raise ValueError("the graph does not return rows of float32 logits")


_Varying = tuple[str, int, int]  # what a size counts, its least and its most
_Argument = tuple[str, torch.dtype | None, Sequence[_Varying | int]]


def _arguments(signature: Signature, facts: Mapping[str, Any]) -> list[_Argument]:
    layout = facts["layout"]
    limit = facts["max_length"]
    least_length = 1 if layout == Layout.SINGLE else LEAST_SIZE
    most_texts = LEAST_SIZE if layout == Layout.SINGLE else MOST_TEXTS
    rows = "rows", 1, MOST_TEXTS if layout == Layout.ROWS else 1
    count = "new tokens", 1, facts["chunk"] if layout == Layout.PACKED else min(facts["chunk"], limit)
    texts = "texts", LEAST_SIZE, most_texts
    most_wanted = count[2] if facts.get("reads_drafts", True) else 1
    arguments: list[_Argument] = [
        ("tokens", torch.int64, [rows, count, len(Column)]),
        ("tables", torch.int64, [texts, ("blocks of a text", LEAST_SIZE, _LARGEST_COUNT)]),
        ("a mask", torch.bool, [texts, ("tokens", least_length, max(limit, least_length))]),
        ("the wanted tokens", torch.int64, [rows if facts["state_tensors"] else ("wanted tokens", 1, most_wanted)]),
    ]
    for kind, name in (("blocks", "cache_tensors"), ("states", "state_tensors")):
        for slot in signature.slots[len(arguments) :][: facts[name]]:
            own = slot.sizes[1:] if isinstance(slot, TensorSlot) else ()
            fixed = [each if isinstance(each, int) and each > 0 else -1 for each in own]
            arguments.append((kind, None, [(kind, LEAST_SIZE, _LARGEST_COUNT), *fixed]))
    if len(arguments) != FIRST_CACHE_ARGUMENT + facts["cache_tensors"] + facts["state_tensors"]:
        raise ValueError("the graph takes fewer tensors than its cache has")
    if len(arguments) == FIRST_CACHE_ARGUMENT or (bool(facts["state_tensors"]) and layout == Layout.PACKED):
        raise ValueError("the graph does not take a cache that suits its layout")
    if (source := facts["source"]) is None:
        return arguments
    sources = "sources", LEAST_SIZE, most_texts
    new = "new sources", 1, MOST_TEXTS
    if source["kind"] == "tokens":
        longest = max(source["max_length"], LEAST_SIZE)
        results = "tokens of new sources", LEAST_SIZE, longest
        stored: Any = "tokens of sources", least_length, longest
        inputs: _Argument = "sources", torch.int64, [new, results]
    else:
        results = stored = source["results"]
        inputs = "features", None, [new, *source["shape"]]
    return [
        *arguments,
        ("tables", torch.int64, [sources, ("blocks of a source", LEAST_SIZE, _LARGEST_COUNT)]),
        ("a mask", torch.bool, [sources, stored]),
        inputs,
        ("a mask", torch.bool, [new, results]),
        ("the kept results", torch.int64, [("kept results", 1, _LARGEST_COUNT), 2]),
    ]


def _is_dense(slot: Slot, dtype: torch.dtype | None, rank: int) -> bool:
    if not isinstance(slot, TensorSlot) or len(slot.sizes) != rank or slot.device.type != "cpu":
        return False
    order = [dim for dim in slot.order if slot.sizes[dim] != 1]
    return order == sorted(order) and dtype in (None, slot.dtype)
