"""The passes of beam search over the vocabulary, compiled, since PyTorch's take longer and wake its threads."""

import ctypes
import functools
import math
from ctypes import c_float, c_int64, c_void_p

import numpy as np

from fusewright.cpu.math.exponential import exp_nonpositive
from fusewright.cpu.math.logarithm import log
from fusewright.generation.reads import Logits
from fusewright.generation.search.kernels.rows import LANES, VECTOR, Row
from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import F32, I64, PTR, Value
from fusewright.llvm.target import Target, host_target
from fusewright.runtime.library import cached_object

_NEGLIGIBLE = -100  # a weight below this power of two adds nothing to a sum of at least 1


class Shortlist:
    """The best `count` continuations of the beams that have been offered, best first."""

    def __init__(self, count: int, words: int) -> None:
        self._words = words
        self._sums = np.empty(count, np.float32)
        self._places = np.empty(count, np.int64)
        self._list = self._sums.ctypes.data, self._places.ctypes.data, count
        self._compiled = _compiled()
        self._clear()

    def offer(self, origin: int, score: np.float32, row: Logits, are_logits: bool) -> None:
        """Enters each continuation of a beam. `row` has the logits of the next token, or else its scores."""
        row = self._whole(row)
        self._compiled.offer(row.ctypes.data, self._words, are_logits, score, origin * self._words, *self._list)

    def log_softmax(self, logits: Logits, out: Logits) -> None:
        logits = self._whole(logits)
        assert self._whole(out) is out
        self._compiled.log_softmax(logits.ctypes.data, out.ctypes.data, self._words)

    def take(self) -> tuple[list[np.float32], list[int]]:
        """Empties the list. Gives the sum of each entry, and its place in the beams' rows, counted through them all."""
        entries = list(self._sums), self._places.tolist()
        self._clear()
        return entries

    def _clear(self) -> None:
        self._sums.fill(-math.inf)
        self._places.fill(0)

    def _whole(self, row: Logits) -> Logits:
        assert row.shape == (self._words,)
        return np.ascontiguousarray(row, np.float32)


def _normaliser(logits: Row) -> tuple[Value, Value]:
    """What log-softmax subtracts from each logit: first the highest, and then the log of the sum."""
    builder = logits.pointer.builder
    highest = logits.highest()
    sums = builder.variable(builder.constant(VECTOR, 0))
    for chunk in logits.chunks():
        sums.value = sums.value + exp_nonpositive(logits[chunk] - highest, _NEGLIGIBLE)
    return highest, log(builder.fold(sums.value, Value.__add__))


def _log_softmax(target: Target) -> Function:
    """`void fw_log_softmax(float *logits, float *out, i64 words)`"""
    builder = Builder(target, "fw_log_softmax", [PTR, PTR, I64], None)
    source, destination, words = builder.parameters
    logits = Row(source, words)
    out = Row(destination, words)
    highest, log_sum = _normaliser(logits)
    for chunk in logits.chunks():
        out[chunk] = logits[chunk] - highest - log_sum
    return builder.finish()


def _offer(target: Target) -> Function:
    """Enters a row into a list. Few tokens beat its last entry, so a vector costs little more than one comparison.

    void fw_offer(float *row, i64 words, i64 are_logits, float score, i64 first, float *sums, i64 *places, i64 count)
    """
    builder = Builder(target, "fw_offer", [PTR, I64, I64, F32, I64, PTR, PTR, I64], None)
    pointer, words, are_logits, score, first, sums_pointer, places, count = builder.parameters
    row = Row(pointer, words)
    sums = Row(sums_pointer, count)
    worst = builder.variable(sums[count - 1])
    highest = builder.variable(builder.constant(F32, 0))
    log_sum = builder.variable(builder.constant(F32, 0))
    with builder.when(are_logits.ne(0)):
        with builder.when(score <= worst.value):  # a log-probability can only lower it
            builder.leave()
        highest.value, log_sum.value = _normaliser(row)

    def sum_with(next_score: Value) -> Value:
        return next_score - highest.value - log_sum.value + score

    for chunk in row.chunks():
        has_better = builder.any(sum_with(row[chunk]) > worst.value)
        with builder.when(has_better, rarely=True), builder.loop(chunk.at, builder.min(chunk.at + LANES, words)) as at:
            total = sum_with(row[at])
            with builder.when(total > worst.value):
                _insert(sums, places, total, first + at)
                worst.value = sums[count - 1]
    return builder.finish()


def _insert(sums: Row, places: Value, total: Value, place: Value) -> None:
    """Puts an entry into the list after those that are at least as good, and drops the last."""
    builder = total.builder
    free = builder.variable(sums.count - 1)

    def beats_the_one_before() -> Value:
        return (free.value > 0) & (sums[builder.max(free.value - 1, 0)] < total)

    with builder.when(beats_the_one_before()), builder.repeat(beats_the_one_before):
        before = free.value - 1
        sums[free.value] = sums[before]
        builder.store(builder.load(I64, places.advance(I64, before)), places.advance(I64, free.value))
        free.value = before
    sums[free.value] = total
    builder.store(place, places.advance(I64, free.value))


class _Compiled:
    """The functions keep the GIL, since getting it back can take far longer than they do."""

    def __init__(self, target: Target) -> None:
        functions = [_log_softmax(target), _offer(target)]
        code, _ = cached_object(module_text(functions), target)
        self._library = Library([code], [each.name for each in functions])
        self.log_softmax = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_int64)(self._library["fw_log_softmax"])
        offer = ctypes.PYFUNCTYPE(None, c_void_p, c_int64, c_int64, c_float, c_int64, c_void_p, c_void_p, c_int64)
        self.offer = offer(self._library["fw_offer"])


@functools.cache
def _compiled() -> _Compiled:
    return _Compiled(host_target())
