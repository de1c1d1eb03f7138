"""Cuts paged attention into tasks, and shares them among threads by their cost.

A *strip* is a few consecutive tokens of one text. A task is a strip, one head of the keys, and one part of the blocks.
One token has few of those. So where threads would be left over, the heads of queries that share keys are sliced too.
"""

from collections.abc import Callable
from typing import NamedTuple

from fusewright.cpu.attention.pages import load_index
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra.index import hint
from fusewright.ir.routines.paged import PagedAttention
from fusewright.llvm.ssa import BOOL, Value

# Reading a key and its value from memory takes as long as multiplying them by so many queries.
_QUERIES_THAT_COST_AS_MUCH_AS_A_READ = 4
_KEYS_THAT_COST_AS_MUCH_AS_A_TASK = 32


class Strip(NamedTuple):
    first_token: Value
    tokens: Value
    text: Value
    start: Value  # the first place that any of its tokens sees
    stop: Value


class Task(NamedTuple):
    strip: Strip
    head: Value
    part: Value
    first_query_head: Value
    query_heads: Value | int

    @property
    def rows(self) -> Value:
        return self.strip.tokens * self.query_heads


def each_task(frame: KernelFrame, attention: PagedAttention, most_tokens: int, emit: Callable[[Task], None]) -> None:
    """Emits this thread's tasks. Those of one head and part are consecutive, since they read the same pages."""
    builder = frame.builder
    heads = hint(attention.pool.sizes[1])
    group = hint(attention.query.sizes[1]) // heads
    parts = hint(attention.result.sizes[2])

    def cost(strip: Strip) -> Value:
        keys = strip.stop - strip.start + _KEYS_THAT_COST_AS_MUCH_AS_A_TASK
        return keys * (strip.tokens * group + _QUERIES_THAT_COST_AS_MUCH_AS_A_READ)

    total = builder.variable(builder.integer(0))

    def count(strip: Strip) -> None:
        total.value = total.value + cost(strip)

    _each_strip(frame, attention, most_tokens, count)
    is_sliced = attention.is_one_token and group > 1
    slices = builder.max(builder.min(frame.threads // (heads * parts), group), 1) if is_sliced else 1

    def task(strip: Strip, number: Value) -> Task:
        whole = number // slices
        head = whole // parts
        start, stop = (group * (number % slices + at) // slices for at in (0, 1))
        return Task(strip, head, whole % parts, head * group + start, stop - start if is_sliced else group)

    first, stop = frame.share(total.value * (heads * parts * slices))
    with builder.loop(0, heads * parts * slices) as number:
        before = builder.variable(total.value * number)

        def run_if_own(strip: Strip) -> None:
            middle = before.value + (cost(strip) >> 1)
            before.value = before.value + cost(strip)
            with builder.when((first <= middle) & (middle < stop)):
                emit(task(strip, number))

        with builder.when((before.value < stop) & (first < before.value + total.value)):
            _each_strip(frame, attention, most_tokens, run_if_own)


def _each_strip(frame: KernelFrame, attention: PagedAttention, most_tokens: int, emit: Callable[[Strip], None]) -> None:
    builder = frame.builder
    index = frame.values.index
    tokens = index(attention.query.sizes[0])
    length = index(attention.length)

    def text_of(token: Value) -> Value:
        return load_index(frame, attention.texts, [token], index(attention.tables.sizes[0] - 1))

    token = builder.variable(builder.integer(0))
    with builder.repeat(lambda: token.value < tokens):
        first = token.value
        text = text_of(first)
        start = builder.variable(length)
        stop = builder.variable(builder.integer(0))
        goes_on = builder.variable(builder.constant(BOOL, True))
        with builder.repeat(lambda: goes_on.value):
            start.value = builder.min(start.value, load_index(frame, attention.starts, [token.value], length))
            stop.value = builder.max(stop.value, load_index(frame, attention.stops, [token.value], length))
            token.value = token.value + 1
            has_room = token.value < builder.min(first + most_tokens, tokens)
            goes_on.value = has_room & text_of(builder.min(token.value, tokens - 1)).eq(text)
        emit(Strip(first, token.value - first, text, builder.min(start.value, stop.value), stop.value))
