"""Merges concurrent requests into one batch, on a thread of its own.

Nothing waits for a batch to fill: what arrives while one runs is the next. A batch takes an input from each request in
turn until it has its share of work, so a small request waits for one input of each other, however many they have.
"""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fusewright.hub.errors import BusyError, TooLargeError
from fusewright.support.errors import FusewrightError

Input = TypeVar("Input")
Result = TypeVar("Result")
Answer = TypeVar("Answer")

_MOST_IN_A_REQUEST = {"inputs": 2048, "characters": 8_000_000}
_MOST_IN_THE_QUEUE = {what: 8 * most for what, most in _MOST_IN_A_REQUEST.items()}
# In characters, which cost nothing to count. It is about a thousand tokens, past which a token gets no cheaper.
_BATCH_SIZE = 4096
# Even an empty text is a row with special tokens.
_SIZE_OF_A_ROW = 16


@dataclass
class _Request:
    inputs: Sequence[Any]
    sizes: Sequence[int]
    finish: Callable[[list[Any]], Any]
    load: collections.Counter[str]
    results: list[Any] = field(default_factory=list)


@dataclass
class _Share:
    """The inputs of one request that are in a batch."""

    request: _Request
    inputs: list[Any] = field(default_factory=list)


_Batch = dict[Future[Any], _Share]


class Merger(Generic[Input, Result]):
    """Runs the inputs of many requests through one function, which gives a result for each, whatever the others are."""

    def __init__(self, run: Callable[[list[Input]], Sequence[Result]]) -> None:
        self._run = run
        self._lock = threading.Lock()
        # Each request until it is answered or cancelled. The first is the one whose turn is next.
        self._requests = collections.OrderedDict[Future[Any], _Request]()
        self._load = collections.Counter[str]()
        self._is_working = False
        self._worker = ThreadPoolExecutor(1, "fusewright-merger")

    def submit(
        self, inputs: Sequence[Input], sizes: Sequence[int], finish: Callable[[list[Result]], Answer], param: str
    ) -> Future[Answer]:
        """Queues a request of one input or more, and returns at once. It can be cancelled until it has its answer.

        `sizes` are those of the inputs in characters, `finish` makes the answer, and `param` is what an error blames.
        """
        load = collections.Counter(inputs=len(inputs), characters=sum(sizes))
        for what, most in _MOST_IN_A_REQUEST.items():
            if load[what] > most:
                raise TooLargeError(f"{param} has {load[what]:,} {what}, and the limit is {most:,}", param)
        future = Future[Answer]()
        future.add_done_callback(self._note_end)
        with self._lock:
            # A request must leave as much room as it takes, so large ones cannot shut out small ones.
            if any(self._load[what] + 2 * load[what] > most for what, most in _MOST_IN_THE_QUEUE.items()):
                raise BusyError("too many inputs are waiting; try again shortly")
            if not self._is_working:
                self._worker.submit(self._work)
                self._is_working = True
            self._requests[future] = _Request(inputs, sizes, finish, load)
            self._load.update(load)
        return future

    def close(self) -> None:
        """Answers what is queued, and ends the thread."""
        self._worker.shutdown()

    def _forget(self, future: Future[Any]) -> None:
        with self._lock:
            if (request := self._requests.pop(future, None)) is not None:
                self._load.subtract(request.load)

    def _note_end(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._forget(future)
            future.set_running_or_notify_cancel()  # without which `concurrent.futures.wait` would go on waiting

    def _work(self) -> None:
        while batch := self._next_batch():
            self._answer(batch)

    def _next_batch(self) -> _Batch:
        batch: _Batch = {}
        room = _BATCH_SIZE
        with self._lock:
            # No batch has more rows than this, so a long queue costs no more than a short one.
            turns = collections.deque(itertools.islice(self._requests, _BATCH_SIZE // _SIZE_OF_A_ROW))
            while turns and room > 0:
                future = turns.popleft()
                share = batch.setdefault(future, _Share(self._requests[future]))
                at = len(share.request.results) + len(share.inputs)
                share.inputs.append(share.request.inputs[at])
                room -= share.request.sizes[at] + _SIZE_OF_A_ROW
                self._requests.move_to_end(future)
                if at + 1 < len(share.request.inputs):
                    turns.append(future)
            self._is_working = bool(batch)
        return batch

    def _answer(self, batch: _Batch) -> None:
        results = _outcome(self._run, [each for share in batch.values() for each in share.inputs])
        if isinstance(results, Exception):
            self._isolate(batch, results)
            return
        remaining = iter(results)
        for future, share in batch.items():
            request = share.request
            request.results.extend(itertools.islice(remaining, len(share.inputs)))
            if len(request.results) == len(request.inputs):
                self._settle(future, _outcome(request.finish, request.results))

    def _isolate(self, batch: _Batch, error: Exception) -> None:
        """Runs each half of a batch that failed, until the request at fault is alone."""
        futures = list(batch)
        if len(futures) == 1:
            self._settle(futures[0], error)
            return
        middle = len(futures) // 2
        for half in (futures[:middle], futures[middle:]):
            self._answer({each: batch[each] for each in half})

    def _settle(self, future: Future[Any], outcome: object) -> None:
        # If it is being cancelled just now, that thread may forget it too late for the next batch.
        self._forget(future)
        with contextlib.suppress(InvalidStateError):
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)


def _outcome(function: Callable[[list[Any]], Answer], argument: list[Any]) -> Answer | Exception:
    """What a function returns or raises. Nothing may end the thread that all requests wait for."""
    try:
        return function(argument)
    except Exception as error:
        return error
    except BaseException as error:  # as which a panic in a tokenizer arrives
        return FusewrightError(f"{type(error).__name__}: {error}")
