"""What a GPU leaves to ATen, what it recomputes, and which reductions it does in two steps."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.fusion.inline import Prices
from fusewright.fusion.split import Parts
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, coefficient, hint
from fusewright.ir.combine import Combine
from fusewright.ir.control import ControlFlow
from fusewright.ir.ordered import Ordered, Scan, Scatter
from fusewright.ir.program import Call, Definition, Step
from fusewright.lowering.table import require

_LIBRARY_OPS = ("mm", "bmm", "addmm", "baddbmm", "mv", "convolution", "convolution_backward")
ATTENTION = "_scaled_dot_product"
_LIBRARY_REASON = "the vendor's library does this on a GPU"
_WORDS = (torch.int32, torch.int64)
_ATOMICS = {Combine.SUM: (*_WORDS, torch.float32, torch.float64), Combine.MAX: _WORDS, Combine.MIN: _WORDS}

# Estimated, not fitted: an H100 does about ten instructions for each byte that it moves, and moves 6 MB in a launch.
PRICES = Prices(instruction=0.05, launch=3e6)

# About two for each multiprocessor of a large GPU.
ENOUGH_PROGRAMS = 256
# A program holds a row of this many elements in its registers.
LONGEST_HELD_ROW = 1 << 14
_COLUMNS_PER_PROGRAM = 64
_SHORTEST_COLUMN_PART = 64
_SHORTEST_ROW_PART = 1 << 12


def check(op: Any, steps: Sequence[Step]) -> None:
    """Declines an op, and so leaves it to ATen, unless a GPU should run the steps that it was lowered to."""
    name = op.overloadpacket.__name__
    require(name not in _LIBRARY_OPS and not name.startswith(ATTENTION), _LIBRARY_REASON)
    for step in steps:
        require(isinstance(step, Definition | Call), _LIBRARY_REASON)
        for body in step.bodies if isinstance(step, ControlFlow) else ():
            check(op, body.steps)
        if isinstance(step, Scatter) and step.reduced:
            require(not torch.are_deterministic_algorithms_enabled(), "its writes would come in no fixed order")
        if isinstance(step, Scatter) and step.combine is not None:
            require(step.buffer.dtype in _ATOMICS.get(step.combine, ()), "no atomic instruction combines these values")
        if isinstance(step, Scan):
            rows = hint(arith.points(step.axes))
            length = hint(arith.points(step.reduced))
            require(length <= LONGEST_HELD_ROW * max(rows // 8, 1), "ATen shares a long scan among more programs")


def _adjacent_bytes(definition: Definition, axes: Sequence[Var]) -> int:
    """The size of the buffers that are read contiguously along one of `axes`.

    It counts bytes and not loads, so that a sum down columns stays one when each row has a scale, as for a norm's
    weight.
    """
    loads = definition.loads
    return sum(hint(buffer.nbytes) for buffer, index in loads if any(coefficient(index, axis) == 1 for axis in axes))


def parts(definition: Definition) -> Parts | None:
    """The parts to cut a reduction into, if whole it would leave most of the GPU idle."""
    if isinstance(definition, Ordered):
        return None
    results = hint(arith.points(definition.axes))
    terms = hint(arith.points(definition.reduced))
    if _adjacent_bytes(definition, definition.axes[-1:]) > _adjacent_bytes(definition, definition.reduced):
        programs = -(-results // _COLUMNS_PER_PROGRAM)
        shortest = _SHORTEST_COLUMN_PART
        is_long = terms > 8 * shortest and results * terms > 4 * LONGEST_HELD_ROW
    else:
        programs = results
        shortest = _SHORTEST_ROW_PART
        is_long = terms > 2 * LONGEST_HELD_ROW
    if not is_long or not 0 < programs < ENOUGH_PROGRAMS:
        return None
    return Parts(max(terms * programs // (4 * ENOUGH_PROGRAMS), shortest), must_be_short=True)
