"""Emits the reading and writing of a pool's pages, and the two kernels that only move tokens."""

import math
from collections.abc import Callable

import torch

from fusewright.cpu import dtypes
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.math.rounding import round_to_even
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.paged import BLOCK, PagedGather, PagedStore, Section
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import F32, I8, I32, I64, U32, Value

_MAGNITUDE_BITS = 0x7FFFFFFF
_LANES_OF_A_MAXIMUM = 64


def address(frame: KernelFrame, view: Strided, *coordinates: Value | int) -> Value:
    """Of an element. Coordinates that are left out at the end are 0."""
    index = frame.values.index
    offset = sum(
        (index(stride) * at for stride, at in zip(view.strides, coordinates, strict=False)), index(view.offset)
    )
    return frame.values.pointers[view.buffer].advance(dtypes.memory_type(view.dtype), offset)


def load_index(frame: KernelFrame, view: Strided, coordinates: list[Value], largest: Value) -> Value:
    """An integer from data, clamped to lie from 0 to `largest`."""
    builder = frame.builder
    return builder.max(builder.min(builder.load(I64, address(frame, view, *coordinates)), largest), 0)


def load_floats(start: Value, dtype: torch.dtype, offset: Value | int, lanes: int) -> Value:
    """Adjacent elements as float32. Codes are not yet scaled."""
    stored = dtypes.memory_type(dtype)
    value = dtypes.from_memory(start.builder.load(stored.times(lanes), start.advance(stored, offset)), dtype)
    return value.to(F32) if dtype.is_floating_point else value.to(I32).to(F32)


def each_piece(builder: Builder, width: int, lanes: int, emit: Callable[[Value, int], None]) -> None:
    """Calls `emit(start, count)` along a row, for `lanes` at a time and then for smaller powers of two."""
    done = width - width % lanes
    if done:
        with builder.loop(0, done, lanes) as start:
            emit(start, lanes)
    while done < width:
        count = 1 << (width - done).bit_length() - 1
        emit(builder.integer(done), count)
        done += count


def _store_floats(value: Value, start: Value, dtype: torch.dtype, offset: Value, stride: int = 1) -> None:
    element = dtypes.memory_type(dtype)
    stored = dtypes.to_memory(dtypes.cast(value, torch.float32, dtype), dtype)
    if stride == 1:
        value.builder.store(stored, start.advance(element, offset))
        return
    first = start.advance(element, offset * stride)
    for lane in range(value.type.lanes):
        value.builder.store(stored.lane(lane), first.advance(element, lane * stride))


def _row_of(page: Value, section: Section, place: Value) -> tuple[Value, int]:
    """Where a token's elements start, and their stride."""
    element = dtypes.memory_type(section.dtype)
    elements = page.advance(I8, section.elements)
    if section.is_transposed:
        return elements.advance(element, place), BLOCK
    return elements.advance(element, place * section.width), 1


def _scale_of(page: Value, section: Section, place: Value) -> Value:
    return page.advance(I8, section.start).advance(F32, place)


def emit_store(frame: KernelFrame, store: PagedStore) -> Function:
    """Each page belongs to one thread, so no two write one cache line, and tokens with one slot keep their order."""
    builder = frame.builder
    index = frame.values.index
    blocks, heads, _ = map(index, store.pool.sizes)
    with builder.loop(0, index(store.slots.sizes[0])) as token:
        slot = builder.load(I64, address(frame, store.slots, token))
        block = slot >> BLOCK.bit_length() - 1
        with builder.when((block >= 0) & (block < blocks)), builder.loop(0, heads) as head:
            owner = (block * heads + head).to(U32) % frame.threads.to(U32)
            with builder.when(owner.to(I64).eq(frame.thread)):
                page = address(frame, store.pool, block, head)
                for section, new in ((store.layout.keys, store.keys), (store.layout.values, store.values)):
                    _write_row(page, section, slot & BLOCK - 1, address(frame, new, token, head), new.dtype)
    return frame.finish()


def _write_row(page: Value, section: Section, place: Value, source: Value, dtype: torch.dtype) -> None:
    builder = page.builder
    row, stride = _row_of(page, section, place)
    if section.has_scales:
        largest_code = torch.iinfo(section.dtype).max
        scale = _largest_magnitude(source, dtype, section.width) / largest_code
        builder.store(builder.select(scale < math.inf, scale, math.nan), _scale_of(page, section, place))

    def write(start: Value, count: int) -> None:
        value = load_floats(source, dtype, start, count)
        if section.has_scales:
            quotient = builder.select((scale > 0) & (scale < math.inf), value / scale, 0)
            value = round_to_even(builder.max(builder.min(quotient, largest_code), -largest_code))
        _store_floats(value, row, section.dtype, start, stride)

    each_piece(builder, section.width, BLOCK, write)


def _largest_magnitude(source: Value, dtype: torch.dtype, width: int) -> Value:
    """Of a row. As integers the bits of magnitudes are in order, with NaN last."""
    builder = source.builder
    largest = builder.variable(builder.constant(I32, 0))

    def include(start: Value, count: int) -> None:
        bits = load_floats(source, dtype, start, count).bitcast(I32) & _MAGNITUDE_BITS
        largest.value = builder.max(builder.fold(bits, builder.max), largest.value)

    each_piece(builder, width, _LANES_OF_A_MAXIMUM, include)
    return largest.value.bitcast(F32)


def emit_gather(frame: KernelFrame, gather: PagedGather) -> Function:
    builder = frame.builder
    index = frame.values.index
    blocks, heads, _ = map(index, gather.pool.sizes)
    with builder.loop(*frame.share(index(gather.slots.sizes[0]))) as token, builder.loop(0, heads) as head:
        slot = load_index(frame, gather.slots, [token], blocks * BLOCK - 1)
        page = address(frame, gather.pool, slot // BLOCK, head)
        for section, copy in ((gather.layout.keys, gather.keys), (gather.layout.values, gather.values)):
            _read_row(page, section, slot % BLOCK, address(frame, copy, token, head), copy.dtype)
    return frame.finish()


def _read_row(page: Value, section: Section, place: Value, into: Value, dtype: torch.dtype) -> None:
    builder = page.builder
    row, stride = _row_of(page, section, place)
    scale = builder.load(F32, _scale_of(page, section, place)) if section.has_scales else None

    def read(start: Value, count: int) -> None:
        value = load_floats(row, section.dtype, start * stride, count)
        _store_floats(value if scale is None else value * scale, into, dtype, start)

    each_piece(builder, section.width, BLOCK if stride == 1 else 1, read)
