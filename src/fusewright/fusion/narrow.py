"""Has a product read a narrow right operand where it lies, in place of a copy that is widened or packed into words."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import variables
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import BYTE_TYPES, HALF_TYPES
from fusewright.ir.ops import Op
from fusewright.ir.program import Definition, LoopProgram, Step, is_pointwise, updated_by
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import PLAIN, Reinterpreted


def read_narrow_operands(program: LoopProgram) -> LoopProgram:
    changing = {value for step in program.steps for value in updated_by(step)}
    copies = {
        step.buffer: step
        for step in program.steps
        if isinstance(step, Definition) and is_pointwise(step) and changing.isdisjoint([step.buffer, *step.reads])
    }
    # Equal views share a packed form, so a source gets one view as words.
    words = functools.cache(_words_in)
    inputs = set(program.inputs)

    def changed(step: Step) -> Step:
        if not isinstance(step, Contraction) or step.rhs_format != PLAIN or step.rhs.buffer not in copies:
            return step
        copy = copies[step.rhs.buffer]
        if step.format.k_step == 1:
            return _without_cast(step, copy)
        return _as_words(step, copy, words) if inputs.issuperset(copy.reads) else step

    return replace(program, steps=tuple(map(changed, program.steps)))


def _without_cast(product: Contraction, copy: Definition) -> Contraction:
    """Reads the source of a copy that only widens it exactly."""
    if copy.value.op is not Op.CAST:
        return product
    load = copy.value.args[0]
    if load.buffer is None or load.children:
        return product
    is_exact = load.dtype in BYTE_TYPES or (load.dtype in HALF_TYPES and copy.buffer.dtype == torch.float32)
    shift = load.index - copy.index
    if not is_exact or variables(shift):
        return product
    return replace(product, rhs=replace(product.rhs, buffer=load.buffer, offset=product.rhs.offset + shift))


def _words_in(source: Buffer, dtype: torch.dtype) -> Buffer:
    return Buffer(f"{source.name}.words", dtype, (arith.floor_div(source.nbytes, dtype.itemsize),), (1,))


def _as_words(product: Contraction, copy: Definition, words_in: Callable[[Buffer, torch.dtype], Buffer]) -> Contraction:
    """Reads the source of a copy that packs words, if its terms already lie side by side in memory."""
    step = product.format.k_step
    loads = copy.loads
    if len(loads) != step or len(copy.reads) != 1:
        return product
    source, first = loads[0]
    if source.dtype.itemsize * step != copy.buffer.dtype.itemsize:
        return product
    shift = first - step * copy.index
    offset = None if variables(shift) else arith.exact_quotient(shift, step)
    if offset is None:
        return product
    if copy.value is not product.format.pack([expr.load(source, first + at) for at in range(step)]):
        return product
    words = replace(product.rhs, buffer=words_in(source, copy.buffer.dtype), offset=product.rhs.offset + offset)
    return replace(product, rhs=words, rhs_format=Reinterpreted(source))
