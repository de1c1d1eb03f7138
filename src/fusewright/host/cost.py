"""Estimates what a launch costs, for profiles and for deciding whether it is worth releasing the GIL."""

import functools

from fusewright.host.ir import Cost
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, product, variables
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.kernel import Kernel, Stage, largest_points
from fusewright.ir.ops import Op
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.ir.routines.contraction import CompoundKernel, ContractionKernel
from fusewright.ir.steps import AnyKernel

_NOT_ARITHMETIC = frozenset({Op.CONST, Op.LOAD, Op.CAST, Op.WHERE})
_Touches = list[tuple[Buffer, Index]]


def cost_of(kernel: AnyKernel) -> Cost:
    parts = kernel.parts if isinstance(kernel, CompoundKernel) else (kernel,)
    flops: Index = 0
    touched: dict[Buffer, Index] = {}
    for part in parts:
        own_flops, touches = _count(part)
        flops += own_flops
        for buffer, nbytes in touches:
            touched[buffer] = touched.get(buffer, 0) + nbytes
    traffic = tuple(touched.get(buffer, buffer.nbytes) for buffer in kernel.inputs + kernel.outputs)
    return Cost(sum(part.work for part in parts if not isinstance(part, CompoundKernel)), flops, traffic)


def _count(kernel: AnyKernel) -> tuple[Index, _Touches]:
    """A kernel's floating-point operations, and the bytes that each of its accesses touches."""
    if isinstance(kernel, Kernel):
        counts = [_count_stage(kernel.rows, stage) for stage in kernel.stages]
        return sum(flops for flops, _ in counts), [touch for _, touches in counts for touch in touches]
    if isinstance(kernel, ContractionKernel):
        product_ = kernel.contraction
        flops, touches = _count_stage(kernel.axes, kernel.epilogue)
        rhs = product_.rhs_buffer, product_.rhs_bytes
        touches += [rhs, (product_.lhs.buffer, _view_bytes(product_.image))]
        return flops + 2 * product_.batch * product_.rows * product_.columns * product_.terms, touches
    views: dict[str, Strided] = getattr(kernel, "views", {})
    touches = [(view.buffer, _view_bytes(view)) for view in views.values()]
    if not isinstance(kernel, Attention | AttentionBackward):
        return 0, touches
    # Masked tiles count, as is usual for attention. Its backward makes five such products for these two.
    scores = kernel.keys_of_all_heads * kernel.longest[0]
    flops = 2 * scores * (views["query"].sizes[-1] + views["value"].sizes[-1])
    return flops if len(kernel.outputs) <= 2 else arith.floor_div(5 * flops, 2), touches


def _view_bytes(view: Strided) -> Index:
    moving = [size for size, stride in zip(view.sizes, view.strides, strict=True) if stride != 0]
    return product(moving) * view.dtype.itemsize


def _count_stage(outer: tuple[Var, ...], stage: Stage) -> tuple[Index, _Touches]:
    axes = outer + stage.axes
    points_of = functools.cache(lambda used: largest_points(tuple(axis for axis in axes if axis in used)))
    operations = sum(each.combine is not None and each.value.dtype.is_floating_point for each in stage.statements)
    for node in expr.walk(stage.values):
        if node.dtype.is_floating_point and node.op not in _NOT_ARITHMETIC:
            operations += 2 if node.op is Op.FMA else 1
    touches = [(buffer, points_of(variables(at)) * buffer.dtype.itemsize) for buffer, at in set(stage.accesses)]
    return largest_points(axes) * operations, touches
