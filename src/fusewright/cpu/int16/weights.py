"""Chooses the frozen weights to round once, and gives their products the codes."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from fusewright.cpu.gemm.candidates import choose_schedule
from fusewright.cpu.int16.choice import admits_int16
from fusewright.cpu.int16.frozen import RoundedOnce
from fusewright.fusion.freeze import Frozen
from fusewright.ir.buffer import Buffer
from fusewright.ir.control import ControlFlow, with_new_bodies
from fusewright.ir.program import LoopProgram, Step
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import PLAIN
from fusewright.llvm.target import Target, named_targets


def round_weights_once(parts: Frozen, target: Target, codes: dict[Buffer, Buffer]) -> Frozen:
    """Adds codes to each packed weight that some product is faster with. Each is packed just before its floats.

    `codes` keeps the buffer for each weight's, since a library's instruction sets must all name the same ones.
    """
    # All the instruction sets of a library share one file of weights, so the one that gains most decides.
    judge = named_targets()["avx512-vnni"] if target.is_x86 and target.panel_bytes is not None else target
    formats: dict[Buffer, RoundedOnce] = {}
    verdicts: dict[object, bool] = {}

    def with_codes(product: Contraction, packed: Buffer) -> Contraction:
        rounded = RoundedOnce(codes.setdefault(packed, Buffer(f"{packed.name}.codes", torch.uint8, (1,), (1,))))
        candidate = replace(product, rhs_format=rounded)
        shape = product.lhs.sizes, product.lhs.strides, product.rhs.sizes, product.border
        if shape not in verdicts:
            verdicts[shape] = admits_int16(candidate, judge) and choose_schedule(candidate, judge).is_int16
        if not verdicts[shape]:
            return product
        formats[packed] = rounded
        return candidate

    def changed(block: LoopProgram) -> Iterator[Step]:
        for step in block.steps:
            if isinstance(step, ControlFlow):
                yield with_new_bodies(step, [list(changed(body)) for body in step.bodies])
            elif isinstance(step, Contraction) and step.may_round and step.packed and step.rhs_format == PLAIN:
                yield with_codes(step, step.packed)
            else:
                yield step

    steps = tuple(changed(parts.main))
    if not formats:
        return parts
    packs = []
    for each in parts.packs:
        if each.packed in formats:
            packs.append(replace(each, rhs_format=formats[each.packed], packed=formats[each.packed].codes))
        packs.append(each)
    others = parts.main.inputs[: -len(parts.packs)]
    inputs = (*others, *(each.packed for each in packs if each.packed is not None))
    return replace(parts, main=replace(parts.main, inputs=inputs, steps=steps), packs=packs)
