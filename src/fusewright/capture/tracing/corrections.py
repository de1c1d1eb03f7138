"""Corrects PyTorch's tracing, for as long as it traces for Fusewright.

By itself it drops an op that returns nothing, such as `_assert_async` without a message. And it takes `interpolate`
apart, before any table of decompositions is asked, into arithmetic that is not eager's. It also gives the upstream
gradient of an output such as `unfold`'s that output's overlapping strides. `strides.py` has what it gets wrong
about other strides, and `updates.py` about updates in place.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from fusewright.capture.passes.resizing import MODES, ignores_batch_stride, is_one_image_of_bytes, layout_of_result
from fusewright.capture.tracing.attention_dropout import attention_with_fused_dropout
from fusewright.capture.tracing.counted import counted_results_as_eager
from fusewright.capture.tracing.encoder_padding import encoders_as_eager
from fusewright.capture.tracing.overrides import find_overrides
from fusewright.capture.tracing.recurrent import recurrent_layers_as_loops
from fusewright.capture.tracing.results import (
    floor_division_in_order_of_operands,
    pad_keeping_channels_last,
    refuse_out_of_another_dtype,
)
from fusewright.capture.tracing.slices import clamping_slice_bounds
from fusewright.capture.tracing.strides import strides_as_eager, update_keeping_strides
from fusewright.capture.tracing.updates import foreach_in_order, updates_as_eager
from fusewright.ir.buffer import is_dense
from fusewright.lowering.table import aten
from fusewright.support import torch_dispatcher, torch_private

_ANTIALIASED = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
_CORRECTIONS = (
    refuse_out_of_another_dtype,
    update_keeping_strides,
    foreach_in_order,
    pad_keeping_channels_last,
    floor_division_in_order_of_operands,
)


@contextlib.contextmanager
def tracing_as_eager() -> Iterator[None]:
    """Applies all the corrections to what is traced inside it.

    The tables that this changes are global, so it holds the lock under which Dynamo compiles.
    """
    keys = torch_private.DispatchKey
    with torch_private.compile_lock, torch_private.keeping_ops_without_results(), contextlib.ExitStack() as stack:
        shapes: dict[Any, Any] = {}
        for name in (each for each in (*MODES, *_ANTIALIASED) if hasattr(aten, each)):
            packet = getattr(aten, name)
            shapes |= {
                packet.default: functools.partial(_resized, keeps_one_image=ignores_batch_stride(name)),
                getattr(aten, f"{name}_backward").default: _resized_back,
            }
            by_sizes = functools.partial(_by_sizes, packet.default)
            kernels = {keys.Autograd: by_sizes, keys.CompositeImplicitAutograd: by_sizes}
            stack.enter_context(torch_dispatcher.python_kernels(packet.vec, kernels))
        for op, shape in shapes.items():
            stack.enter_context(torch_dispatcher.python_kernels(op, {keys.Meta: shape}))
        stack.enter_context(mock.patch.dict(torch_private.meta_table, shapes))
        stack.enter_context(_dense_upstream_gradients())
        stack.enter_context(strides_as_eager())
        stack.enter_context(clamping_slice_bounds())
        stack.enter_context(counted_results_as_eager())
        # PyTorch 2.11's own guards on the remainder, which would tie a pooled length to the example's parity.
        stack.enter_context(torch_private.replacing("divide_rounding_down", operator.floordiv))
        stack.enter_context(updates_as_eager())
        stack.enter_context(_correcting_functionalisation())
        stack.enter_context(torch_private.replacing("clone_example", _clone_as_fake))
        stack.enter_context(encoders_as_eager())
        stack.enter_context(recurrent_layers_as_loops())
        stack.enter_context(attention_with_fused_dropout())
        yield


def _correcting_functionalisation() -> contextlib.AbstractContextManager[object]:
    """Applies `_CORRECTIONS` in functionalisation, where each op of forward and backward passes undecomposed."""
    original = torch_private.FunctionalTensorMode.__torch_dispatch__
    overrides = find_overrides()

    def corrected(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def dispatch(op: Any, args: Any, kwargs: Any) -> Any:
            return original(mode, op, types, args, kwargs)

        if overrides.names and op.namespace == "aten":
            overrides.refuse(op)
        for correction in _CORRECTIONS:
            if (result := correction(dispatch, op, args, kwargs)) is not NotImplemented:
                return result
        return dispatch(op, args, kwargs)

    return mock.patch.object(torch_private.FunctionalTensorMode, "__torch_dispatch__", corrected)


def _clone_as_fake(example: torch.Tensor, **options: Any) -> Any:
    """Clones an example as a fake tensor, even if it is real.

    The body of a `scan` is traced on copies of its arguments, which fails for a real one, such as a global.
    """
    if torch_private.has_own_memory(example):
        view = aten.alias(example)
        if isinstance(view, torch_private.FakeTensor):
            example = view
    return torch_private.clone_example(example, **options)


def _dense_upstream_gradients() -> contextlib.AbstractContextManager[object]:
    """Keeps the upstream gradient of an output dense where the output is not.

    AOTAutograd copies an upstream gradient into its output's strides, which loses values if those overlap.
    """
    guess = torch_private.MemoryFormatMeta.from_tensor

    def layout(output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = torch_private.storage_of(output) is not None
        is_static = is_plain and all(isinstance(each, int) for each in (*output.shape, *output.stride()))
        if not is_static or is_dense(output.shape, output.stride()):
            return guess(output, *args, **kwargs)
        with torch_private.aot_config.patch(guess_tangent_strides_as_outputs=False):
            return guess(output, *args, **kwargs)

    return mock.patch.object(torch_private.MemoryFormatMeta, "from_tensor", staticmethod(layout))


def _by_sizes(op: Any, x: torch.Tensor, sizes: Sequence[Any] | None, *options: Any) -> Any:
    """Turns factors into sizes. ATen's own code for that would fix a dynamic size."""
    *aligns_corners, factors = options
    given = factors if sizes is None else sizes
    if (sizes is None) == (factors is None) or len(given) != x.dim() - 2:
        raise RuntimeError(f"{op} takes either a size or a scale factor for each of {x.dim() - 2} dimensions")
    if sizes is None:
        scaled = zip(x.shape[2:], factors, strict=True)
        sizes = [
            size * int(factor) if factor == int(factor) else torch.sym_int(size * factor) for size, factor in scaled
        ]
    return op(x, sizes, *aligns_corners, *(factors or ()))


def _resized(x: torch.Tensor, sizes: Sequence[Any], *_: Any, keeps_one_image: bool = False) -> torch.Tensor:
    layout = torch.channels_last if keeps_one_image and is_one_image_of_bytes(x) else layout_of_result(x)
    return torch.empty((*x.shape[:2], *sizes), dtype=x.dtype, device=x.device, memory_format=layout)


def _resized_back(grad: torch.Tensor, _: Sequence[Any], shape: Sequence[Any], *__: Any) -> torch.Tensor:
    return _resized(grad, shape[2:])
