"""Emits a compaction. Each thread takes whole blocks, and turns 64 flags at a time into the bits of a word."""

from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.compaction import BLOCK, Compaction
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import BOOL, I8, I64, Type, Value
from fusewright.llvm.target import Target

_FLAGS_PER_WORD = 64


def emit_compaction(name: str, compaction: Compaction, target: Target) -> Function:
    frame = KernelFrame(name, compaction, target)
    builder = frame.builder
    values = frame.values

    def start_of(vector: Strided, element: Type) -> Value:
        return values.pointers[vector.buffer].advance(element, values.index(vector.offset))

    flags = start_of(compaction.flags, I8)
    ends = start_of(compaction.ends, I64)
    positions = start_of(compaction.positions, I64)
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
    return frame.finish()
