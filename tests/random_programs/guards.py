"""Runs every compiled graph a second time, with an inaccessible page on each side of all that its kernels touch.

The reference interpreter makes that run. Each launch works on copies of its buffers and on scratch that end at a guard
page, and then again on ones that start at one. Inputs are read-only, fresh memory is poisoned, and the work is cut
into another number of shares each time. The outcome must equal that of the ordinary run bit for bit.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
from unittest import mock

import torch

from fusewright import pipeline
from fusewright.host import interpreter
from fusewright.host.ir import Allocate, Launch
from fusewright.runtime import library, threads

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_POISON = 0xFF  # a NaN in every float type
_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Fenced:
    """Poisoned memory between two inaccessible pages, touching the one after it or the one before."""

    def __init__(self, nbytes, *, at_end):
        self._length = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._map = mmap.mmap(-1, self._length + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._map)) + mmap.PAGESIZE
        for fence in (self._start - mmap.PAGESIZE, self._start + self._length):
            assert _mprotect(fence, mmap.PAGESIZE, _NO_ACCESS) == 0
        self.nbytes, self.address = nbytes, self._start + at_end * (self._length - nbytes)
        ctypes.memset(self.address, _POISON, nbytes)

    def make_read_only(self):
        assert _mprotect(self._start, self._length, mmap.PROT_READ) == 0

    def contents(self):
        return ctypes.string_at(self.address, self.nbytes)


def _run_fenced(kernel, words, sizes, written, scratch_bytes, shares, at_end):
    """The kernel's status, and what it left in each place that it may write."""
    places = {}
    for address, nbytes in zip(words, sizes, strict=False):
        places[address] = max(places.get(address, 0), nbytes)
    copies = {address: Fenced(nbytes, at_end=at_end) for address, nbytes in places.items()}
    for address, copy in copies.items():
        ctypes.memmove(copy.address, address, copy.nbytes)
        if address not in written:
            copy.make_read_only()
    moved = [copies[address].address for address in words[: len(sizes)]]
    arguments, status = (ctypes.c_int64 * len(words))(*moved, *words[len(sizes) :]), 0
    for share in reversed(range(shares)):
        scratch = Fenced(scratch_bytes, at_end=at_end)
        status |= _KERNEL(kernel)(arguments, scratch.address, share, shares)
    return status, {address: copies[address].contents() for address in written}


def _launch(call, instruction):
    sizes = [call.size(buffer.nbytes) for buffer in instruction.inputs + instruction.outputs]
    scratch_bytes = call.size(instruction.kernel.scratch_bytes)
    shares = 1 if instruction.kernel.work == 0 else 2 + sum(sizes) % 5

    def fenced(kernel, words, *_):
        written = set(words[len(instruction.inputs) : len(sizes)])
        run = functools.partial(_run_fenced, kernel, words, sizes, written, scratch_bytes)
        status, results = run(shares=1, at_end=True)
        assert run(shares=shares, at_end=False) == (status, results), "the number of threads matters"
        for address, contents in results.items():
            ctypes.memmove(address, contents, len(contents))
        return status

    with mock.patch.object(threads, "launch", fenced):
        call.launch(instruction)


def _allocate(call, instruction):
    call.allocate(instruction)
    if instruction.replaces is None:
        ctypes.memset(call.argument(instruction.buffer).data_ptr(), _POISON, call.size(instruction.buffer.nbytes))


def _copy(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())


def _doubled(load, compilation, **options):
    code, load_library = collections.ChainMap(), library.load

    def remember(*arguments):
        code.maps.append(load_library(*arguments))
        return code.maps[-1]

    with mock.patch.object(library, "load", remember):
        ordinary = load(compilation, **options)
    reference = interpreter.Interpreter(compilation.host, code)

    def run(arguments):
        inputs, copies = list(arguments), list(map(_copy, arguments))
        with mock.patch.dict(interpreter._HANDLERS, {Launch: _launch, Allocate: _allocate}):
            expected = reference(list(copies))
        outputs = ordinary(arguments)
        for got, wanted in zip([*outputs, *inputs], [*expected, *copies], strict=True):
            if isinstance(got, torch.Tensor) and not torch.equal(got, wanted):
                torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg="guarded run: {}".format)
        return outputs

    return run


@contextlib.contextmanager
def guarded():
    """Applies to the graphs that are compiled meanwhile."""
    with mock.patch.object(pipeline, "load", functools.partial(_doubled, pipeline.load)):
        yield
