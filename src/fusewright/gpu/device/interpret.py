"""Runs Triton source on CPU memory, through Triton's own interpreter.

That interpreter has no math library, truncates to bfloat16, rounds a fused multiply-add twice, makes integers of a
scalar comparison that it broadcasts, and reduces one element at a time. The stand-ins here do those as a GPU does.
Importing this module imports Triton.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter

from fusewright.gpu.codegen.blocks import Blocks
from fusewright.gpu.codegen.emit import TritonFunction
from fusewright.gpu.codegen.variants import Variant
from fusewright.gpu.device.binaries import defined, language_lock, triton_type

_Builder = interpreter.InterpreterBuilder
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
_LARGEST_TILE = 1 << 18
_FEWEST_PROGRAMS = 4


def coarsened(blocks: Blocks, programs: int) -> Blocks:
    """Gives each program more rows, since the interpreter's time goes by programs and not by elements."""
    factor = min(programs // _FEWEST_PROGRAMS, _LARGEST_TILE // blocks.elements)
    return replace(blocks, rows=blocks.rows << max(factor.bit_length() - 1, 0))


def run(function: TritonFunction, variant: Variant, programs: int, words: Sequence[int]) -> None:
    """Runs `programs` programs of a kernel. `words` are its pointers and then its sizes."""
    types = [tl.str_to_ty(f"*{triton_type(dtype)}", None) for dtype in function.pointer_types]
    pointers = [_tensor(numpy.array([word], numpy.uint64), kind) for word, kind in zip(words, types, strict=False)]
    sizes = [_tensor(numpy.array([word], numpy.int64), tl.int64) for word in words[len(types) :]]
    names = {"jit": lambda plain: plain, "tl": _Language(), "libdevice": _Library(), "range": _range, "language": tl}
    stand_ins: dict[str, Any] = {"cast_impl": _cast, "create_fma": _fma, "create_splat": _splat}
    with (
        language_lock,
        defined(function, names) as kernel,
        mock.patch.multiple(interpreter.interpreter_builder, options=_OPTIONS, **stand_ins),
        numpy.errstate(all="ignore"),
    ):
        executor = interpreter.GridExecutor(kernel, list(inspect.signature(kernel).parameters), (programs,))
        executor(*pointers, *sizes, **variant.constants(tl.int32, tl.int64))


def _tensor(data: Any, element: Any, *, is_block: bool = False) -> Any:
    handle = interpreter.TensorHandle(data, element)
    return tl.tensor(handle, tl.block_type(element, list(data.shape)) if is_block else element)


def _like(model: Any, data: Any) -> Any:
    return _tensor(data, model.dtype, is_block=model.type.is_block())


def _range(*limits: Any) -> Iterator[int]:
    return iter(range(*(each.handle.data.item() if isinstance(each, tl.tensor) else int(each) for each in limits)))


def _cast(source: Any, result: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16:
        return interpreter.TensorHandle((source.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)
    if result.scalar == tl.bfloat16:
        rounded = torch.from_numpy(numpy.array(source.data)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    return _Builder.cast_impl(interpreter.interpreter_builder, source, result)


def _fma(a: Any, b: Any, c: Any) -> Any:
    exact = a.data.astype(numpy.longdouble) * b.data + c.data
    return interpreter.TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)


def _splat(block_type: Any, scalar: Any) -> Any:
    """Broadcasts a scalar, and keeps a bool a bool.

    A comparison's result carries the type of its operands, which the interpreter would convert it to.
    """
    if scalar.data.dtype == numpy.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _Builder.create_splat(interpreter.interpreter_builder, block_type, scalar)


class _Library:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._apply, getattr(torch, "round" if name == "nearbyint" else name))

    @staticmethod
    def _apply(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
        values = function(*(torch.from_numpy(numpy.array(each.handle.data, numpy.float64)) for each in operands))
        model = max(operands, key=lambda each: each.type.is_block())
        return _like(model, values.numpy().astype(model.handle.data.dtype))


class _Language:
    """`triton.language`, with reductions and scans that call their combining function on whole slices."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tl, name)

    @staticmethod
    def reduce(tile: Any, axis: int | None, combine: Callable[..., Any], keep_dims: bool = False) -> Any:
        data = tile.handle.data.reshape(1, -1) if axis is None else tile.handle.data
        while data.shape[1] > 1:
            data = combine(*(_like(tile, half) for half in numpy.split(data, 2, axis=1))).handle.data
        return _like(tile, data) if keep_dims else _tensor(data.reshape(1), tile.dtype)

    @staticmethod
    def associative_scan(tile: Any, _axis: int, combine: Callable[..., Any]) -> Any:
        data = numpy.array(tile.handle.data)
        step = 1
        while step < data.shape[1]:
            data[:, step:] = combine(*(_lanes(tile, part) for part in (data[:, :-step], data[:, step:]))).handle.data
            step *= 2
        return _like(tile, data)


def _lanes(tile: Any, data: Any) -> Any:
    """Wraps a slice of a tile. It is typed as a scalar, because a block's length must be a power of two."""
    return _tensor(data, tile.dtype)
