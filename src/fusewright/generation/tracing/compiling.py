"""Compiles a transformers model's step into a Program, with a version of its own for decoding."""

from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from fusewright.generation.search.settings import entries_of
from fusewright.program import formulas
from fusewright.program.model import Model
from fusewright.program.regions import Region, uncovered
from fusewright.program.signature import Signature
from fusewright.program.size_checks import Dimension
from fusewright.program.sizes import spelt
from fusewright.serving.instance import plain_inference, tracing
from fusewright.serving.program import Program, compile_with
from fusewright.support.errors import ArgumentError, CaptureError, FusewrightError
from fusewright.support.options import Quantize

# A prompt is read so many tokens at a time, which bounds the memory for its activations.
CHUNK = 256
_TYPICAL_CHUNK = 128
# Export takes no size for dynamic whose range is narrower.
_LEAST_ROOM = 4
_OLDEST_TRANSFORMERS = 5


def compile_step(
    model: Any, max_length: int, batch_size: int, quantize: Quantize, threads: int | None
) -> tuple[Program, dict[str, Any]]:
    """The program, and the facts that a Generator needs besides."""
    _check_transformers()
    from fusewright.generation.tracing.step import CachedModel  # which imports what an older transformers lacks

    with tracing.held, torch.inference_mode(False), plain_inference():
        cached = CachedModel(model, max_length)
        room = max(cached.limit, _LEAST_ROOM)
        count = min(_TYPICAL_CHUNK, room // 2)
        rows = min(batch_size, 2)
        length = min(2 * count + 1, room - 1)
        tokens, positions, _ = cached.some_text(rows, count)
        mask = torch.ones(rows, length, dtype=torch.bool)
        # With a spare place, the filled part is never the whole, which tracing would take for a special case.
        cache = cached.empty_cache(rows, room + 1)
        by_row = {0: Dim.DYNAMIC(min=1, max=max(batch_size, _LEAST_ROOM))} if batch_size > 1 else {}
        new, whole = ({**by_row, 1: Dim.DYNAMIC(min=1, max=most)} for most in (min(CHUNK, room), room))
        with cached.for_inference():
            cached.check_step()
            cached.check_late_position()
            arguments = (tokens, positions, mask, cache)
            sizes = (new, new, whole, [by_row] * len(cache))
            program = compile_with(
                cached.step(),
                arguments,
                {},
                sizes,
                threads,
                quantize,
                adjust=lambda captured: _with_decoding(captured, cached.limit, batch_size),
                has_real_example=False,
            )
    facts = {"max_length": cached.limit, "batch_size": batch_size, "chunk": CHUNK, "vocabulary": cached.vocabulary}
    return program, facts | {"config": entries_of(model.generation_config)}


def _check_transformers() -> None:
    from transformers import __version__ as version

    if int(version.partition(".")[0]) < _OLDEST_TRANSFORMERS:
        raise FusewrightError(
            f"Generator.compile needs transformers {_OLDEST_TRANSFORMERS} or later, but this is transformers "
            f"{version}; upgrade it with `pip install --upgrade transformers`"
        )


def _check_sizes(signature: Signature, limit: int, batch_size: int) -> None:
    """A model that branches on a size was captured for one side only. It is better told now than in a chat.

    This samples the sizes that calls can have. Each step also checks its own.
    """
    tokens: Any = signature.slots[0]
    mask: Any = signature.slots[2]
    rows, count, length = map(spelt, (*tokens.sizes, mask.sizes[1]))
    most = {rows: batch_size, count: min(CHUNK, limit), length: limit}
    ranges = {name: (1, most[name]) for name in signature.dimensions}
    dimensions = {name: Dimension(1, most[name], min(each, most[name])) for name, each in signature.examples.items()}
    calls = replace(signature, dimensions=dimensions, conditions=[formulas.condition(f"{count} <= {length}")])
    for sizes in uncovered(calls, [Region(ranges, signature.conditions)]):
        try:
            signature.size_checks.check_conditions(sizes)
        except ArgumentError as error:
            raise CaptureError(
                f"cannot capture the model, since what it does depends on a length or on the number of rows: {error}"
            ) from None


def _with_decoding(model: Model, limit: int, batch_size: int) -> Model:
    """A full batch gets tiles of its own height. Fewer rows share a version."""
    tokens: Any = model.signature.slots[0]
    _check_sizes(model.signature, limit, batch_size)
    rows, count = map(spelt, tokens.sizes)
    return replace(model, specialised=[{count: 1, rows: batch_size}, {count: 1}] if batch_size > 1 else [{count: 1}])
