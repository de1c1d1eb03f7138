"""Runs every compiled graph a second time, with an inaccessible page on each side of all that its kernels touch.

The reference interpreter makes that run. Each launch works on copies of its buffers and on scratch that end at a guard
page, and then again on ones that start at one. Inputs are read-only, fresh memory is poisoned, and the work is cut
into another number of shares each time. The outcome must equal that of the ordinary run bit for bit.
"""

import contextlib
import ctypes
import functools
import mmap
from unittest import mock

import torch
from differences import why_not_close
from helpers import extent

from fusewright.host.ir import Allocate, Launch
from fusewright.ir.handle import MOST_SPANS, signs_of_runs
from fusewright.runtime import interpreter, threads
from fusewright.runtime.cpython.program import NativeProgram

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


def _run_fenced(kernel, words, sizes, written, scratch_bytes, shares_scratch, shares, at_end):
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
    common, status = Fenced(scratch_bytes * shares, at_end=at_end) if shares_scratch else None, 0
    for sign in signs_of_runs(shares_scratch):
        arguments = (ctypes.c_int64 * (len(words) + 1))(*moved, *words[len(sizes) :], sign * scratch_bytes)
        for share in reversed(range(shares)):
            scratch = common or Fenced(scratch_bytes, at_end=at_end)
            status |= _KERNEL(kernel)(
                arguments, scratch.address + share * scratch_bytes * shares_scratch, share, shares
            )
    return status, {address: copies[address].contents() for address in written}


def _check_spans(kernel, words, sizes, shares):
    """Waiting threads load from the spans that a kernel lists, so those must lie within its inputs."""
    for share in range(shares):
        spans = (ctypes.c_int64 * (2 * MOST_SPANS))()
        count = _KERNEL(kernel)((ctypes.c_int64 * (len(words) + 1))(*words), ctypes.addressof(spans), share, -shares)
        for start, stop in zip(spans[: 2 * count : 2], spans[1 : 2 * count : 2], strict=True):
            assert any(at <= start <= stop <= at + nbytes for at, nbytes in zip(words, sizes, strict=False))


def _launch(call, instruction):
    sizes = [extent(call, buffer) for buffer in instruction.inputs + instruction.outputs]
    scratch_bytes = call.size(instruction.kernel.scratch_bytes)
    shares = 1 if instruction.kernel.work == 0 else 2 + sum(sizes) % 5

    def fenced(kernel, words, *_):
        if instruction.kernel.lists_spans:
            _check_spans(kernel, words, sizes[: len(instruction.inputs)], shares)
        written = set(words[len(instruction.inputs) : len(sizes)])
        run = functools.partial(
            _run_fenced, kernel, words, sizes, written, scratch_bytes, instruction.kernel.shares_scratch
        )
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
        ctypes.memset(call.argument(instruction.buffer).data_ptr(), _POISON, extent(call, instruction.buffer))


def _copy(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())


def _outcome(function, *arguments):
    try:
        return function(*arguments), None
    except AssertionError:
        raise
    except Exception as error:
        return None, error


def _beside_reference(reference, inputs, bound, run, was_passed_on=lambda: False):
    """What `run` returns or raises, once the interpreter has done the same on copies of its inputs."""
    originals = [*inputs, *bound]
    copies = list(map(_copy, originals))
    outputs, error = _outcome(run)
    if not was_passed_on():
        expected, expected_error = _outcome(reference, list(copies))
        assert type(error) is type(expected_error), f"the guarded run raises {expected_error!r}, not {error!r}"
        if error is None:
            results = outputs if isinstance(outputs, list | tuple) else [outputs]
            for got, wanted in zip([*results, *originals], [*expected, *copies], strict=True):
                if isinstance(got, torch.Tensor):
                    assert not (why := why_not_close(got, wanted, 0)), f"the guarded run differs: {why}"
    if error is not None:
        raise error
    return outputs


def _doubling_methods():
    """All native code is made and entered through these: the backend's, a Program's, and that of an archive."""
    construct, boxed, positional = NativeProgram.__init__, NativeProgram.boxed, NativeProgram.positional

    def __init__(self, program, *args, trusts_layouts, **kwargs):
        construct(self, program, *args, trusts_layouts=trusts_layouts, **kwargs)
        self.reference = interpreter.Interpreter(program, self.kernels, trusts_layouts=trusts_layouts)

    def doubled_boxed(self, bound=(), *args):
        run = boxed(self, bound, *args)
        return lambda inputs, *rest: _beside_reference(self.reference, inputs, bound, lambda: run(inputs, *rest))

    def doubled_positional(self, bound, threads, form, otherwise):
        def call(*inputs, **named):
            passed_on = mock.Mock(side_effect=otherwise)
            run = functools.partial(positional(self, bound, threads, form, passed_on), *inputs, **named)
            return _beside_reference(self.reference, inputs, bound, run, lambda: passed_on.called)

        return call

    return {"__init__": __init__, "boxed": doubled_boxed, "positional": doubled_positional}


@contextlib.contextmanager
def guarded():
    """Applies to the graphs that are compiled or loaded, and then called, meanwhile, and to the folding of weights."""
    with (
        mock.patch.multiple(NativeProgram, **_doubling_methods()),
        mock.patch.dict(interpreter._HANDLERS, {Launch: _launch, Allocate: _allocate}),
    ):
        yield
