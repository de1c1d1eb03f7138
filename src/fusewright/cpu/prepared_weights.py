"""Chooses the frozen weights to pack in a second form too: rounded to int16, or transformed for Winograd's method."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from fusewright.cpu.gemm.candidates import choose_schedule
from fusewright.cpu.gemm.costs import cycles
from fusewright.cpu.gemm.schedule import winograd_algorithms
from fusewright.cpu.int16.choice import admits_int16
from fusewright.fusion.freeze import Frozen
from fusewright.ir.algebra.index import typical
from fusewright.ir.buffer import Buffer
from fusewright.ir.control import ControlFlow, with_new_bodies
from fusewright.ir.program import LoopProgram, Step
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import PLAIN, OperandFormat, RoundedOnce, Transformed
from fusewright.llvm.target import Target, named_targets

# The buffer of each second form, by the packed weight and the form's name.
SecondForms = dict[tuple[Buffer, str], Buffer]
# Transformed weights take memory, and its bandwidth is shared by all cores. So they must be this much faster.
_LEAST_GAIN_OF_TRANSFORMING = 1.03


def prepare_weights(parts: Frozen, target: Target, buffers: SecondForms) -> Frozen:
    """Gives each product the form of its weight that it is fastest with. Each is packed just before its floats.

    `buffers` is kept between targets, since a library's instruction sets must all name the same ones.
    """
    # All the instruction sets of a library share one file of weights, so the one that gains most decides.
    judge = named_targets()["avx512-vnni"] if target.is_x86 and target.panel_bytes is not None else target
    chosen: dict[Buffer | None, dict[OperandFormat, None]] = {}
    verdicts: dict[object, int] = {}

    def in_best_form(product: Contraction) -> Contraction:
        # A library's file is shipped, so by default it holds each weight once.
        others = _second_forms(product, judge, buffers, may_transform=target.panel_bytes is None)
        forms = [product, *(replace(product, rhs_format=each) for each in others)]
        shape = product.lhs.sizes, product.lhs.strides, product.rhs.sizes, product.rhs.dtype, product.border
        key = shape, product.format, product.may_round
        if key not in verdicts:
            verdicts[key] = min(range(len(forms)), key=lambda at: _cycles(forms[at], judge)) if forms[1:] else 0
        if verdicts[key]:
            chosen.setdefault(product.packed, {})[forms[verdicts[key]].rhs_format] = None
        return forms[verdicts[key]]

    def changed(block: LoopProgram) -> Iterator[Step]:
        for step in block.steps:
            if isinstance(step, ControlFlow):
                yield with_new_bodies(step, [list(changed(body)) for body in step.bodies])
            elif isinstance(step, Contraction) and step.packed and step.rhs_format == PLAIN:
                yield in_best_form(step)
            else:
                yield step

    steps = tuple(changed(parts.main))
    if not chosen:
        return parts
    packs = []
    for each in parts.packs:
        packs += [replace(each, rhs_format=form, packed=form.parameters[0]) for form in chosen.get(each.packed, ())]
        packs.append(each)
    others = parts.main.inputs[: -len(parts.packs)]
    inputs = (*others, *(each.packed for each in packs if each.packed is not None))
    return replace(parts, main=replace(parts.main, inputs=inputs, steps=steps), packs=packs)


def _second_forms(
    product: Contraction, target: Target, buffers: SecondForms, *, may_transform: bool
) -> Iterator[OperandFormat]:
    def buffer(name: str) -> Buffer:
        assert product.packed is not None
        new = Buffer(f"{product.rhs.buffer.name}.{name}.packed", torch.uint8, (1,), (1,))
        return buffers.setdefault((product.packed, name), new)

    if product.may_round and admits_int16(replace(product, rhs_format=(codes := RoundedOnce(buffer("codes")))), target):
        yield codes
    for each in winograd_algorithms(product) if may_transform and product.rhs.dtype == product.result.dtype else ():
        yield Transformed(buffer(f"transformed{each.side}_{each.stride}"), each.stride, each.side)


def _cycles(product: Contraction, target: Target) -> float:
    """How long a product takes under its best schedule, which is for ever if that does not read its second form."""
    schedule = choose_schedule(product, target)
    time = cycles(product, schedule, target, typical)
    match product.rhs_format:
        case RoundedOnce():
            return time if schedule.is_int16 else float("inf")
        case Transformed(square=square):
            return time * _LEAST_GAIN_OF_TRANSFORMING if schedule.square == square else float("inf")
    return time
