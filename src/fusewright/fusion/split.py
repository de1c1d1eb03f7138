"""Splits a long reduction with few results into partial ones, so that threads can share it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, coefficient, hint, symbols, typical
from fusewright.ir.axes import blocks_of, from_position, indices_in, joined
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Definition, LoopProgram, Step
from fusewright.ir.rewrite import Rewriter

ENOUGH_ROWS = 8
WORTH_SHARING = 1 << 17
_ELEMENTS_PER_PART = 1 << 15
_SHORTEST_PART = 64
_FEWEST_BANDS = 4


@dataclass(frozen=True)
class Parts:
    """How to cut a reduction: into parts of about so many `terms`.

    A cut between steps of the outermost axis needs no division, but may leave longer parts. That suits a few threads,
    while for the thousands of a GPU they `must_be_short`.
    """

    terms: int
    must_be_short: bool = False


def parts_for_threads(definition: Definition) -> Parts | None:
    """The parts for a CPU, or None for a definition that is better left whole."""
    if definition.combine is None or not _lacks_rows(definition):
        return None
    return Parts(_ELEMENTS_PER_PART // hint(arith.points(definition.axes)))


def split_reductions(program: LoopProgram, parts_of: Callable[[Definition], Parts | None]) -> LoopProgram:
    steps: list[Step] = []
    for step in program.steps:
        if type(step) is Definition and (parts := parts_of(step)) is not None:
            steps += _split(step, parts)
        else:
            steps.append(step)
    return replace(program, steps=tuple(steps))


def reduces_columns(definition: Definition) -> bool:
    """Whether neighbouring results, rather than neighbouring terms, lie side by side in memory."""

    def adjacent_loads(axes: tuple[Var, ...]) -> int:
        return sum(coefficient(index, axis) == 1 for _, index in definition.loads for axis in axes)

    return adjacent_loads(definition.axes[-1:]) > 0 and not adjacent_loads(definition.reduced)


def in_memory_order(definition: Definition) -> tuple[Var, ...]:
    """The reduced axes, ordered as the largest buffer that the definition reads has them."""
    largest = max(definition.loads, key=lambda load: hint(load[0].numel), default=None)

    def stride(axis: Var) -> int:
        step = None if largest is None else coefficient(largest[1], axis)
        return abs(hint(step)) if step else 1 << 62

    return tuple(sorted(definition.reduced, key=lambda axis: -stride(axis)))


def _lacks_rows(definition: Definition) -> bool:
    results = hint(arith.points(definition.axes))
    terms = hint(arith.points(definition.reduced))
    if (
        isinstance(arith.points(definition.axes), int)
        and results < ENOUGH_ROWS
        and symbols(arith.points(definition.reduced))
    ):
        return True  # however short the example is, a call may be long
    if reduces_columns(definition):
        return suits_bands(results, terms)
    return results < ENOUGH_ROWS and results * terms >= WORTH_SHARING


def suits_bands(columns: int, height: int) -> bool:
    """Whether threads should take bands of a matrix's rows, which stream better than strips of its columns."""
    return height >= _FEWEST_BANDS * _SHORTEST_PART and columns * height >= WORTH_SHARING


def _split(definition: Definition, parts: Parts) -> list[Step]:
    ordered = in_memory_order(definition)
    buffer = definition.buffer
    # Cutting the outermost axis alone needs no division, but it must be long enough, which a symbol may not be.
    extent = ordered[0].extent
    is_one_run = len(joined(ordered, indices_in([definition.value]))[0]) == 1
    is_too_coarse = parts.must_be_short and hint(arith.points(ordered[1:])) > 2 * parts.terms
    cuts_all = is_too_coarse or typical(extent) < ENOUGH_ROWS or (symbols(extent) and is_one_run)
    cut = ordered if cuts_all else ordered[:1]
    others = max(hint(arith.points(ordered[len(cut) :])), 1)
    length = 1 << (max(parts.terms // others, _SHORTEST_PART if others == 1 else 1).bit_length() - 1)
    part, within = blocks_of(arith.points(cut), length)
    inside: tuple[Var, ...] = (within,) if length > 1 else ()
    value = Rewriter(from_position(cut, part * length + sum(inside))).expr(definition.value)
    axes = (part, *definition.axes)
    sizes = tuple(arith.extents(axes))
    partials = Buffer(f"{buffer.name}.parts", buffer.dtype, sizes, arith.row_major_strides(sizes), buffer.device)
    reduced = inside + ordered[len(cut) :]
    index = arith.position(axes)
    combine = definition.combine if reduced else None
    return [
        replace(definition, buffer=partials, axes=axes, index=index, value=value, reduced=reduced, combine=combine),
        replace(definition, value=expr.load(partials, index), reduced=(part,)),
    ]
