"""Checks indices that come with the arguments in small kernels of their own, at the start of a call.

A call waits for its last kernel that can fault. Were that a loss at the end of a model, the queue would run dry, and
the GPU would idle until the host had begun the next call.
"""

from dataclasses import replace

import torch

from fusewright.gpu.placement import Placement
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Lookup, atoms, hint, variables
from fusewright.ir.axes import indices_in
from fusewright.ir.buffer import Buffer
from fusewright.ir.control import with_steps
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Kernel, Stage, Statement
from fusewright.ir.ops import Op
from fusewright.ir.ordered import Ordered
from fusewright.ir.program import Call, LoopProgram, Value
from fusewright.ir.steps import FusedStep

# Kernels that touch less than this are over before the host gets round to waiting.
_BYTES_WORTH_A_LAUNCH = 1 << 24


def check_indices_first(program: LoopProgram, placement: Placement) -> LoopProgram:
    """Moves the index checks of a fused program's late kernels into new kernels at its start."""
    steps: list[FusedStep] = list(program.steps)  # type: ignore[arg-type]
    changed = {value for step in steps for value in (step.mutates if isinstance(step, Call) else step.outputs)}
    given = {*program.inputs} - changed
    known = {each.symbol for each in program.bindings}
    checks: list[Kernel] = []
    for at in reversed(range(_first_slow_step(steps), len(steps))):
        step = steps[at]
        if not isinstance(step, Kernel | Ordered) or not placement.covers(step.outputs[0].device):
            continue
        lookups = _lookups(step)
        own = [_check(lookup, step) for lookup in lookups if _needs_only(lookup, given)]
        divides = any(node.op is Op.NONZERO_DIVISOR for node in expr.walk(_roots(step)))
        if divides or len(own) < len(lookups) or not all(known.issuperset(each.symbols) for each in own):
            break  # the call must wait this long anyway
        if own:
            checks[:0] = own
            steps[at] = replace(step, reports_bad_indices=False)
    return with_steps(program, [*checks, *steps])


def _first_slow_step(steps: list[FusedStep]) -> int:
    """The position of the first step that ends so late that it is worth a launch not to wait for it."""
    touched = 0
    for at, step in enumerate(steps):
        buffers = step.reads + step.writes if isinstance(step, Call) else _walked(step)
        touched += sum(hint(each.nbytes) for each in buffers if isinstance(each, Buffer))
        if touched >= _BYTES_WORTH_A_LAUNCH:
            return at
    return len(steps)


def _walked(step: FusedStep) -> list[Value]:
    """The buffers that a kernel goes through, without the tables that it picks a few rows of."""
    if not isinstance(step, Kernel | Ordered):
        return []
    tables = {buffer for buffer, index in expr.loads(_roots(step)) if expr.lookup_values(index)}
    return [each for each in step.inputs + step.outputs if each not in tables]


def _stages(kernel: Kernel | Ordered) -> tuple[Stage, ...]:
    if isinstance(kernel, Kernel):
        return kernel.stages
    return (Stage(kernel.reduced, (Statement(kernel.buffer, kernel.index, kernel.value),)),)


def _roots(kernel: Kernel | Ordered) -> list[Expr]:
    return [root for stage in _stages(kernel) for root in stage.roots]


def _lookups(kernel: Kernel | Ordered) -> list[Lookup]:
    indices = (index for stage in _stages(kernel) for index in (*stage.indices, *arith.extents(stage.axes)))
    every = (atom for index in (*indices, *indices_in(_roots(kernel))) for atom in atoms(index))
    return [atom for atom in dict.fromkeys(every) if isinstance(atom, Lookup)]


def _needs_only(lookup: Lookup, given: set[Value]) -> bool:
    is_ragged = any(variables(axis.extent) for axis in lookup.variables)
    return not is_ragged and given.issuperset(buffer for buffer, _ in expr.loads([lookup.value]))


def _check(lookup: Lookup, reader: Kernel | Ordered) -> Kernel:
    """A kernel that only checks an index. It reports a bad one by computing it, and what it stores is never read."""
    axes = tuple(sorted(lookup.variables, key=lambda axis: axis.rank))
    unread = Buffer(
        f"{reader.outputs[0].name}.check", torch.bool, (arith.points(axes),), (1,), reader.outputs[0].device
    )
    statement = Statement(unread, arith.position(axes), expr.of_index(lookup).eq(0))
    return Kernel(axes, (Stage((), (statement,)),), (), reader.origins)
