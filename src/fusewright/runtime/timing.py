"""Times schedules of one contraction against each other, on made-up operands of the example's sizes."""

import itertools
import statistics
from collections.abc import Sequence

import torch

from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.gemm.packing import pack
from fusewright.cpu.gemm.tiles import Emitted
from fusewright.cpu.int16.frozen import round_weight
from fusewright.cpu.int16.groups import frozen_blocks
from fusewright.cpu.products import ProductSchedule, emit_product
from fusewright.cpu.winograd.algorithms import ALGORITHMS
from fusewright.cpu.winograd.frozen import transform_weight
from fusewright.fusion.epilogue import EpilogueGroup
from fusewright.ir.algebra.index import hint
from fusewright.ir.buffer import Strided
from fusewright.ir.handle import WORK_PER_THREAD
from fusewright.ir.routines.contraction import Contraction, ContractionKernel
from fusewright.ir.routines.operands import RoundedOnce, Transformed
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import module_text
from fusewright.llvm.link import Library
from fusewright.llvm.target import Target
from fusewright.runtime import threads

_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 15
_SECONDS_PER_BURST = 0.002
_SECONDS_IN_ALL = 0.5
_MOST_CALLS_PER_BURST = 200
_MOST_COPIES = 64


def _bare_kernel(contraction: Contraction) -> ContractionKernel:
    """The contraction as a kernel whose epilogue only stores the sums."""
    return EpilogueGroup(contraction).build({contraction.result.buffer})


def _fits(view: Strided, shape: Sequence[object]) -> bool:
    reaches = [(hint(size) - 1) * hint(stride) for size, stride in zip(view.sizes, view.strides, strict=True)]
    low, high = (hint(view.offset) + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    sizes = list(map(hint, view.sizes))
    return sizes == list(shape) and min(sizes) > 0 and low >= 0 and high < hint(view.buffer.span)


def can_time(contraction: Contraction) -> bool:
    """Whether the contraction is safe to run at the example's sizes.

    No host program checks the sizes here, and an example may be one that a call would refuse.
    """
    symbols = _bare_kernel(contraction).symbols
    return all(each.low is None or each.hint >= each.low for each in symbols) and all(
        _fits(view, list(map(hint, shape))) for view, shape in contraction.shapes
    )


def _made_up(view: Strided) -> torch.Tensor:
    # An image of whole numbers would be summed directly, so Winograd's method would not be what is timed.
    value = 0.75 if view.dtype.is_floating_point else 1
    return torch.full((hint(view.buffer.span),), value, dtype=view.dtype, device="cpu")


def _operand_sets(kernel: ContractionKernel, target: Target) -> list[list[torch.Tensor]]:
    """The operands of successive calls.

    A model's weights have left the cache by the time that they are used again, so each call gets another copy.
    """
    contraction = kernel.contraction
    rhs = contraction.rhs
    shared = {view.buffer: _made_up(view) for view in (contraction.lhs, contraction.result)}
    shared |= {each: _made_up(each.whole) for each in contraction.rhs_format.parameters}
    weights = {contraction.rhs_buffer: _made_up(rhs)}
    if contraction.packed is not None:
        nr = tile_for(target, contraction.format, contraction.columns).nr
        values = torch.ones((), dtype=rhs.dtype, device="cpu").expand(tuple(map(hint, rhs.sizes)))
        weights = {contraction.packed: pack(values, nr, torch.UntypedStorage, narrow=False)}
        if isinstance(contraction.rhs_format, RoundedOnce):
            codes = round_weight(values, *frozen_blocks(contraction))
            weights[contraction.rhs_format.codes] = pack(codes, nr, torch.UntypedStorage, narrow=False)
        if isinstance(stored := contraction.rhs_format, Transformed):
            transformed = transform_weight(values, ALGORITHMS[stored.stride, stored.square])
            weights[stored.weights] = pack(transformed, nr, torch.UntypedStorage, narrow=False)
    nbytes = min(each.nbytes for each in weights.values())
    count = min(max(2 * target.l3_bytes // nbytes, 1), _MOST_COPIES)
    copies = [weights, *({buffer: each.clone() for buffer, each in weights.items()} for _ in range(count - 1))]
    return [[(shared | each)[buffer] for buffer in kernel.inputs + kernel.outputs] for each in copies]


def seconds_per_call(
    contraction: Contraction, schedules: Sequence[ProductSchedule], target: Target, most_threads: int
) -> list[float]:
    """The median time of a call under each schedule. Their runs alternate, so that a busy machine slows all alike."""
    kernel = _bare_kernel(contraction)
    emitted = [emit_product(f"candidate{at}", kernel, each, target) for at, each in enumerate(schedules)]
    functions = [each.function for each in emitted]
    library = Library([object_code(module_text(functions), target)], [each.name for each in functions])
    count = max(min(hint(kernel.work) // WORK_PER_THREAD, most_threads), 1)
    pitch = max(hint(each.scratch_bytes) for each in emitted)
    scratch = torch.zeros(count * pitch, dtype=torch.uint8, device="cpu")
    operands = itertools.cycle(_operand_sets(kernel, target))

    def burst(candidate: Emitted) -> list[float]:
        times: list[float] = []
        while sum(times) < _SECONDS_PER_BURST and len(times) < _MOST_CALLS_PER_BURST:
            arguments = [*(each.data_ptr() for each in next(operands)), *(each.hint for each in kernel.symbols)]
            threads.launch(
                library[candidate.function.name], arguments, scratch.data_ptr(), pitch, count, candidate.shares_scratch
            )
            times.append(threads.last_launch.seconds)
        return times

    burst(emitted[0])  # touches the result's pages and wakes the threads
    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and spent < _SECONDS_IN_ALL):
        bursts = list(map(burst, emitted))
        rounds.append(list(map(statistics.median, bursts)))
        spent += sum(map(sum, bursts))
    return [statistics.median(column) for column in zip(*rounds, strict=True)]
