"""Moves what depends only on frozen weights out of a program, to be done once per set of weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, symbols
from fusewright.ir.axes import indices_in
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.contraction import Contraction
from fusewright.ir.program import Call, Definition, LoopProgram, Step, Value, values_in

# Folding may make a result larger than what it is made from, but not without limit.
_LARGEST_GROWTH_BYTES = 1 << 20


@dataclass(frozen=True)
class Frozen:
    """`main` takes its old inputs, then the outputs of `folding`, then one packed buffer per entry of `packs`."""

    main: LoopProgram
    folding: LoopProgram
    packs: list[Contraction]


def _is_static(*indices: Index) -> bool:
    return not any(map(symbols, indices))


def split_frozen(program: LoopProgram, positions: Collection[int]) -> Frozen:
    needs_own_storage: set[Value] = set(values_in(program.outputs))
    changing: set[Value] = set()
    for step in program.steps:
        if isinstance(step, Call):
            changing.update(step.mutates)
            needs_own_storage.update(step.reads if step.may_keep_arguments else ())
        elif isinstance(step, Definition) and step.is_update:
            changing.add(step.buffer)
    weights = [program.inputs[at] for at in sorted(positions) if program.inputs[at] not in changing]
    known: set[Value] = {*weights, *program.constants}
    folded: list[Definition] = []
    steps: list[Step] = []
    packs: dict[Strided, Contraction] = {}
    for step in program.steps:
        if isinstance(step, Definition) and step.buffer not in needs_own_storage | changing and _folds(step, known):
            folded.append(step)
            known.add(step.buffer)
        elif (
            isinstance(step, Contraction)
            and step.rhs.buffer in known
            and _is_static(*step.rhs.sizes, *step.rhs.strides, step.rhs.offset)
        ):
            packed = Buffer(f"{step.rhs.buffer.name}.packed", torch.uint8, (1,), (1,))
            first = packs.setdefault(step.rhs, replace(step, packed=packed))
            steps.append(replace(step, packed=first.packed))
        else:
            steps.append(step)
    needed = {value for step in steps for value in step.reads} | {rhs.buffer for rhs in packs}
    results = [step.buffer for step in folded if step.buffer in needed]
    used = needed.intersection(rhs.buffer for rhs in packs).union(*(step.reads for step in folded))
    inputs = tuple(weight for weight in weights if weight in used)
    # Folding runs first, so a check that fails whatever the sizes are must stop it too.
    checks = tuple(check for check in program.checks if not check.symbols)
    folding = LoopProgram(inputs, (), tuple(folded), tuple(each.whole for each in results), program.constants, checks)
    extra = (*results, *(each.packed for each in packs.values() if each.packed is not None))
    return Frozen(replace(program, inputs=program.inputs + extra, steps=tuple(steps)), folding, list(packs.values()))


def _folds(definition: Definition, known: set[Value]) -> bool:
    sources = [each for each in definition.reads if isinstance(each, Buffer)]
    shapes = [index for buffer in (definition.buffer, *sources) for index in (*buffer.sizes, *buffer.strides)]
    return (
        known.issuperset(sources)
        and _is_static(*shapes, *arith.extents(definition.reduced), *indices_in([definition.value]))
        and hint(definition.buffer.nbytes) <= 2 * sum(hint(each.nbytes) for each in sources) + _LARGEST_GROWTH_BYTES
    )
