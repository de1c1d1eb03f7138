"""Emits the steps that list positions."""

from fusewright.cpu import dtypes
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.compaction import BLOCK, Compaction, Expansion, Listing
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import BOOL, I8, I64, Value
from fusewright.llvm.target import Target

_FLAGS_PER_WORD = 64
_LANES_PER_STORE = 8


def emit_listing(name: str, listing: Listing, target: Target) -> Function:
    frame = KernelFrame(name, listing, target)
    if isinstance(listing, Compaction):
        _compact(frame, listing)
    else:
        _expand(frame, listing)
    return frame.finish()


def _start_of(frame: KernelFrame, vector: Strided) -> Value:
    offset = frame.values.index(vector.offset)
    return frame.values.pointers[vector.buffer].advance(dtypes.memory_type(vector.dtype), offset)


def _compact(frame: KernelFrame, compaction: Compaction) -> None:
    """Each thread takes whole blocks, and turns 64 flags at a time into the bits of a word."""
    builder = frame.builder
    values = frame.values
    flags, ends, positions = (
        _start_of(frame, each) for each in (compaction.flags, compaction.ends, compaction.positions)
    )
    length = values.index(compaction.flags.numel)
    room = values.index(compaction.positions.numel)
    blocks = values.index(compaction.ends.numel)

    def end_of(block: Value) -> Value:
        return builder.min(builder.max(builder.load(I64, ends.advance(I64, block)), 0), room)

    with builder.loop(*frame.share(blocks)) as block:
        place = builder.variable(builder.select(block > 0, end_of(builder.max(block - 1, 0)), 0))
        limit = end_of(block)

        def append_set_bits(word: Value, first: Value) -> None:
            bits = builder.variable(word)
            stop = builder.min(place.value + builder.intrinsic("ctpop", word), limit)
            with builder.loop(place.value, stop) as at:
                lowest = builder.call("llvm.cttz.i64", I64, bits.value, builder.constant(BOOL, True))
                builder.store(first + lowest, positions.advance(I64, at))
                bits.value = bits.value & (bits.value - 1)
            place.value = stop

        stop = builder.min((block + 1) * BLOCK, length)
        whole = stop & -_FLAGS_PER_WORD
        with builder.loop(block * BLOCK, whole, _FLAGS_PER_WORD) as first:
            run = builder.load(I8.times(_FLAGS_PER_WORD), flags.advance(I8, first))
            append_set_bits(run.ne(0).bitcast(I64), first)
        with builder.when(block.eq(blocks - 1)):
            last_word = builder.variable(builder.integer(0))
            with builder.loop(whole, stop) as at:
                is_set = builder.load(I8, flags.advance(I8, at)).ne(0)
                last_word.value = last_word.value | (is_set.to(I64) << (at - whole))
            append_set_bits(last_word.value, whole)
            with builder.loop(limit, room) as at:
                builder.store(builder.integer(0), positions.advance(I64, at))


def _expand(frame: KernelFrame, expansion: Expansion) -> None:
    """Each thread fills a range of the positions, from the run in which that begins."""
    builder = frame.builder
    ends, positions = (_start_of(frame, each) for each in (expansion.ends, expansion.positions))
    element = dtypes.memory_type(expansion.positions.dtype)
    runs = frame.values.index(expansion.ends.numel)
    first, stop = frame.share(frame.values.index(expansion.positions.numel))

    low, high = builder.variable(builder.integer(0)), builder.variable(runs)
    with builder.when(runs > 0), builder.repeat(lambda: low.value < high.value):
        middle = (low.value + high.value) >> 1
        is_before = builder.load(I64, ends.advance(I64, middle)) <= first
        low.value = builder.select(is_before, middle + 1, low.value)
        high.value = builder.select(is_before, high.value, middle)

    run = low
    place = builder.variable(first)

    def has_more() -> Value:
        return (run.value < runs) & (place.value < stop)

    with builder.when(has_more()), builder.repeat(has_more):
        end = builder.min(builder.max(builder.load(I64, ends.advance(I64, run.value)), place.value), stop)
        number = run.value.to(element)
        # Whole vectors may reach into later runs, which overwrite them. So a short run costs no branch on its length.
        has_room = end + _LANES_PER_STORE <= stop
        with builder.when(has_room), builder.repeat(lambda: place.value < end):
            builder.store(number.splat(_LANES_PER_STORE), positions.advance(element, place.value))
            place.value = place.value + _LANES_PER_STORE
        with builder.when(~has_room, rarely=True), builder.loop(place.value, end) as at:
            builder.store(number, positions.advance(element, at))
        place.value = end
        run.value = run.value + 1
