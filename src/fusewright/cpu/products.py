"""Schedules and emits a contraction by `quantised/`, `integer/`, `convolution/`, `winograd/` or `gemm/`."""

from collections.abc import Sequence
from typing import TypeAlias

from fusewright.cpu.convolution import depthwise
from fusewright.cpu.gemm import candidates as gemm
from fusewright.cpu.gemm.emit import emit_contraction
from fusewright.cpu.gemm.schedule import GemmSchedule
from fusewright.cpu.gemm.tiles import Emitted
from fusewright.cpu.integer import schedule as integer
from fusewright.cpu.integer.emit import emit_integer
from fusewright.cpu.quantised import schedule as quantised
from fusewright.cpu.quantised.product import emit_quantised
from fusewright.cpu.winograd import gradient
from fusewright.ir.routines.contraction import Contraction, ContractionKernel
from fusewright.ir.routines.integer import Filters
from fusewright.llvm.target import Target

ProductSchedule: TypeAlias = (
    GemmSchedule
    | quantised.QuantisedSchedule
    | integer.IntegerSchedule
    | depthwise.DepthwiseSchedule
    | gradient.GradientSchedule
)


def choose_schedule(contraction: Contraction, target: Target) -> ProductSchedule:
    """The schedule that a product gets without tuning."""
    if isinstance(contraction.rhs_format, Filters):
        return integer.choose_schedule(contraction, target)
    if contraction.is_depthwise:
        return depthwise.choose_schedule(contraction)
    if gradient.suits(contraction):
        return gradient.choose_schedule(target)
    choose = quantised.choose_schedule if contraction.format.is_rounded else gemm.choose_schedule
    return choose(contraction, target)


def candidates(contraction: Contraction, target: Target) -> Sequence[ProductSchedule]:
    """The schedules that tuning times. The default comes first."""
    if contraction.is_depthwise or isinstance(contraction.rhs_format, Filters) or gradient.suits(contraction):
        return [choose_schedule(contraction, target)]
    listed = quantised.candidates if contraction.format.is_rounded else gemm.candidates
    return listed(contraction, target)


def emit_product(name: str, kernel: ContractionKernel, schedule: ProductSchedule, target: Target) -> Emitted:
    if isinstance(schedule, GemmSchedule):
        return emit_contraction(name, kernel, schedule, target)
    if isinstance(schedule, integer.IntegerSchedule):
        return emit_integer(name, kernel, schedule, target)
    if isinstance(schedule, depthwise.DepthwiseSchedule):
        return depthwise.emit_depthwise(name, kernel, schedule, target)
    if isinstance(schedule, gradient.GradientSchedule):
        return gradient.emit_gradient(name, kernel, schedule, target)
    return emit_quantised(name, kernel, schedule, target)
