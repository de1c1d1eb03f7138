"""Machine-code loops that do nothing but read, copy or multiply-add."""

import ctypes
import functools
import itertools

import llvmlite.binding as llvm

from fusewright.llvm.assemble import object_code, target_machine
from fusewright.llvm.builder import CACHE_LINE, Builder, module_text
from fusewright.llvm.ssa import F32, I8, I64, PTR
from fusewright.llvm.target import host_target

PREFETCH_BYTES = 1024
# Every loop is `void loop(source, destination, count)`. ctypes releases the GIL around it.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_library_numbers = itertools.count()


@functools.cache
def _jit():
    return llvm.create_lljit_compiler(target_machine(host_target()), use_jit_link=True)


def _begin():
    builder = Builder(host_target(), "loop", [PTR, PTR, I64], None)
    return builder, F32.times(builder.target.lanes(32)), *builder.parameters


def _link(builder):
    code = object_code(module_text([builder.finish()]), builder.target)
    linker = llvm.JITLibraryBuilder().add_object_img(code).export_symbol("loop")
    library = linker.link(_jit(), f"peak_loop_{next(_library_numbers)}")
    loop = _SIGNATURE(library["loop"])
    loop.library = library  # The code is unmapped when the library goes.
    return loop


def _line_of_each_stream(builder, position, stream_bytes, streams):
    """Byte offsets of the vectors in one cache line of each stream, a list per stream."""
    within = range(0, CACHE_LINE, builder.target.vector_bits // 8)
    return [[stream_bytes * stream + position + offset for offset in within] for stream in range(streams)]


def _keep_alive(builder, totals, destination):
    builder.store(sum((total.value for total in totals[1:]), totals[0].value), destination)


def read_loop(streams, prefetch):
    """Sums `count` bytes as several streams, since one alone may not keep enough misses in flight."""
    builder, vector, source, destination, count = _begin()
    totals = [builder.variable(builder.constant(vector, 0)) for _ in range(streams)]
    stream_bytes = count // streams
    with builder.loop(0, stream_bytes, CACHE_LINE) as position:
        lines = _line_of_each_stream(builder, position, stream_bytes, streams)
        for total, line in zip(totals, lines, strict=True):
            if prefetch:
                builder.prefetch(source.advance(I8, line[0]), PREFETCH_BYTES)
            first, *rest = (builder.load(vector, source.advance(I8, offset)) for offset in line)
            total.value = total.value + sum(rest, first)
    _keep_alive(builder, totals, destination)
    return _link(builder)


def copy_loop(streams, non_temporal):
    """Copies `count` bytes. A non-temporal store saves reading the line that it overwrites."""
    builder, vector, source, destination, count = _begin()
    store = builder.stream if non_temporal else builder.store
    stream_bytes = count // streams
    with builder.loop(0, stream_bytes, CACHE_LINE) as position:
        for line in _line_of_each_stream(builder, position, stream_bytes, streams):
            for offset in line:
                store(builder.load(vector, source.advance(I8, offset)), destination.advance(I8, offset))
    return _link(builder)


def fma_loop(chains):
    """Runs `count` steps of `chains` independent full-width multiply-adds."""
    builder, vector, source, destination, count = _begin()
    # Values loaded from different places cannot be merged or folded by the compiler.
    left, right, *starts = (
        builder.load(vector, source.advance(F32, number * vector.lanes)) for number in range(chains + 2)
    )
    totals = [builder.variable(start) for start in starts]
    with builder.loop(0, count):
        for total in totals:
            total.value = builder.fma(left, right, total.value)
    _keep_alive(builder, totals, destination)
    return _link(builder)
