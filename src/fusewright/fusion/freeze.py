"""Moves what depends only on frozen weights out of a program, to be done once per set of weights."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch

from fusewright.fusion.dead_code import remove_dead
from fusewright.fusion.decoding import decoded_in_kernel
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, symbols
from fusewright.ir.axes import indices_in
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.control import ControlFlow, blocks, with_new_bodies
from fusewright.ir.expr import BYTE_TYPES, can_fault
from fusewright.ir.formats import NumberFormat
from fusewright.ir.program import Call, Definition, LoopProgram, Step, Value, updated_by, values_in
from fusewright.ir.routines.contraction import Contraction

# Folding may make a result larger than what it is made from, but not without limit.
_GROWTH = 2
_LARGEST_GROWTH_BYTES = 1 << 20
# A byte may hold two weights, which are better decoded once than in every call.
_GROWTH_OF_CODES = 8


@dataclass(frozen=True)
class Frozen:
    """A program in two parts: `folding` runs once for a set of weights, and `main` in each call.

    `main` takes its old inputs, then the outputs of `folding`, then one packed buffer for each entry of `packs`.
    """

    main: LoopProgram
    folding: LoopProgram
    packs: list[Contraction]


def _is_static(*indices: Index) -> bool:
    return not any(map(symbols, indices))


def _layout(view: Strided) -> tuple[Index, ...]:
    return *view.sizes, *view.strides, view.offset


def split_frozen(program: LoopProgram, positions: Collection[int]) -> Frozen:
    needs_own_storage: set[Value] = set(values_in(program.outputs))
    changing: set[Value] = set()
    for step in (step for block in blocks(program) for step in block.steps):
        changing.update(updated_by(step))
        if isinstance(step, Call):
            needs_own_storage.update(step.reads if step.may_keep_arguments and type(step) is Call else ())
    weights = [program.inputs[at] for at in sorted(positions) if program.inputs[at] not in changing]
    known: set[Value] = {*weights, *program.constants}
    pinned = needs_own_storage | changing
    folded: dict[Buffer, Definition | Contraction] = {}
    packs: dict[tuple[Strided, NumberFormat], Contraction] = {}  # the format decides the width of a panel
    sources: set[Value] = set()

    def remaining(block: LoopProgram) -> Iterator[Step]:
        for step in block.steps:
            is_free = isinstance(step, Definition | Contraction) and pinned.isdisjoint(step.writes)
            if isinstance(step, ControlFlow):
                yield with_new_bodies(step, [list(remaining(body)) for body in step.bodies])
            elif block is not program and _may_fail(step, block):
                yield step
            elif is_free and isinstance(step, Definition | Contraction) and _folds(step, known):
                folded[_result(step)] = step
                known.update(step.writes)
            elif isinstance(step, Contraction) and _can_pack(step, known):
                yield with_packed_weight(step)
            else:
                yield step

    def with_packed_weight(step: Contraction) -> Contraction:
        weight = folded.get(step.rhs.buffer)
        if isinstance(weight, Definition) and (decoded := decoded_in_kernel(step, weight)) is not None:
            step, parts = decoded
            folded.update({each.buffer: each for each in parts})
        sources.add(step.rhs_buffer)
        packed = Buffer(f"{step.rhs.buffer.name}.packed", torch.uint8, (1,), (1,))
        first = packs.setdefault((step.rhs, step.format), replace(step, packed=packed))
        return replace(step, packed=first.packed)

    steps = list(remaining(program))
    needed = {value for step in steps for value in step.reads} | sources
    results = [buffer for buffer in folded if buffer in needed]
    # Folding runs first, so a check that fails whatever the sizes are must stop it too.
    checks = tuple(check for check in program.checks if not check.symbols)
    outputs = tuple(each.whole for each in results)
    folding = remove_dead(LoopProgram((), (), tuple(folded.values()), outputs, program.constants, checks))
    used = sources.union(*(step.reads for step in folding.steps))
    folding = replace(folding, inputs=tuple(weight for weight in weights if weight in used))
    extra = (*results, *(each.packed for each in packs.values() if each.packed is not None))
    return Frozen(replace(program, inputs=program.inputs + extra, steps=tuple(steps)), folding, list(packs.values()))


def _can_pack(step: Contraction, known: set[Value]) -> bool:
    is_read_in_panels = not step.is_packed and not step.is_depthwise
    return is_read_in_panels and step.rhs_memory in known and _is_static(*_layout(step.rhs))


def _may_fail(step: Step, body: LoopProgram) -> bool:
    """Whether a step could raise. It must then stay in its body, since what is folded runs even if that never does."""
    is_checked = isinstance(step, Definition) and can_fault([step.value])
    return is_checked or any(not check.symbols for check in body.checks)


def _result(step: Definition | Contraction) -> Buffer:
    return step.buffer if isinstance(step, Definition) else step.result.buffer


def _folds(step: Definition | Contraction, known: set[Value]) -> bool:
    sources = [each for each in step.reads if isinstance(each, Buffer)]
    if not known.issuperset(sources) or len(step.writes) > 1:
        return False
    shapes = [index for buffer in (_result(step), *sources) for index in (*buffer.sizes, *buffer.strides)]
    if isinstance(step, Definition):
        shapes += [*arith.extents(step.reduced), *indices_in([step.value])]
    else:
        shapes += [index for view, _ in step.shapes for index in _layout(view)]
    room = sum(hint(each.nbytes) * (_GROWTH_OF_CODES if each.dtype in BYTE_TYPES else _GROWTH) for each in sources)
    return _is_static(*shapes) and hint(_result(step).nbytes) <= room + _LARGEST_GROWTH_BYTES
