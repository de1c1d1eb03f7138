"""Runs the searches of any number of threads as one batch.

A call that is alone runs its own steps, since each hand-over between threads would cost it a few percent. Calls that
overlap hand their searches to a worker thread. So no Ctrl-C falls on work that calls share.
A caller's own code, be it a streamer or a logits processor, always runs on that caller's thread.
A search that is started, as a server's are, has no thread that waits for it, and runs wholly on the worker.
"""

import functools
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from fusewright.generation.engine.batch import Batch
from fusewright.generation.engine.requests import Relay, Request
from fusewright.generation.engine.runner import Runner
from fusewright.generation.reads import Search
from fusewright.serving.instance import plain_inference

# For so many seconds a step waits for callers that are choosing their tokens, lest each get only every other step.
_PATIENCE = 0.002
# For so many seconds a call waits for the cache of an older one that is in its caller's code, which may await it.
_LONGEST_WAIT_FOR_ROOM = 1.0


class _Worker:
    """A thread that starts when it is first needed, and ends with its owner. Each new one would get a new heap."""

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        self._thread: threading.Thread | None = None
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, job: Callable[[], None]) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=_run_jobs, args=(self._jobs,), name="fusewright", daemon=True)
            self._thread.start()
        self._jobs.put(job)


def _run_jobs(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # or it would keep its engine alive
    jobs.put(None)  # a start that was interrupted may have left a second thread


class Engine:
    _all: ClassVar["weakref.WeakSet[Engine]"] = weakref.WeakSet()

    def __init__(self, runner: Runner, facts: Mapping[str, Any]) -> None:
        self._runner = runner
        self._facts = facts
        self._ages = itertools.count()
        self._start_afresh()
        self._all.add(self)

    def _start_afresh(self) -> None:
        self._joining = threading.Lock()  # guards the next two
        self._calls: set[Request] = set()
        self._is_working = False  # whether the worker has the batch
        self._worker = _Worker()
        self._inbox = queue.SimpleQueue[Request]()  # those that have new reads, or are over
        self._stepping = threading.Lock()  # held by a caller while it has the batch
        self._batch: Batch | None = None
        # These are the worker's own: the requests that it was handed, and until when it waits for some of them.
        self._served: set[Request] = set()
        self._awaited: dict[Request, float] = {}

    @classmethod
    def forget_other_threads(cls) -> None:
        """A forked child has none of them."""
        for engine in cls._all:
            engine._worker = _Worker()
            if engine._calls or engine._is_working:
                engine._start_afresh()

    def run(self, make_search: Callable[[Any], Search[Any]], streamer: Any, *, runs_user_code: bool) -> Any:
        """Runs the search that `make_search(streamer)` gives, and returns its result."""
        request = Request(self._facts, next(self._ages), runs_user_code=runs_user_code)
        is_relayed = streamer is not None and not runs_user_code
        request.search = make_search(Relay(streamer, request.errands) if is_relayed else streamer)
        try:
            self._see_through(request)
        finally:
            self._leave(request)  # again, in case a Ctrl-C fell on the first time
        request.run_errands()
        return request.outcome()

    def start(self, search: Search[Any], on_end: Callable[[Any, Exception | None], None]) -> Callable[[], None]:
        """Hands a search to the worker, and returns a function that cancels it. Neither waits.

        The worker calls `on_end` once, with the result and the error. A search that was cancelled has neither.
        """
        request = Request(self._facts, next(self._ages), runs_user_code=False, on_end=on_end)
        request.search = search
        self._post(request)
        return functools.partial(self._cancel, request)

    def _cancel(self, request: Request) -> None:
        if not request.is_over:
            request.is_over = True
            self._post(request)

    def _see_through(self, request: Request) -> None:
        try:
            with self._joining:
                self._calls.add(request)
            with plain_inference():
                request.advance()
                self._run_alone(request)
                self._run_with_others(request)
        finally:
            self._leave(request)

    def _run_alone(self, request: Request) -> None:
        """Returns once the request is over, or is no longer alone."""

        def step(batch: Batch) -> None:
            batch.submit(request)
            if batch.has_work:
                batch.step()

        while not request.is_over:
            request.run_errands()
            if not self._if_alone(step):
                return
            if not request.unanswered and not request.is_over:
                request.advance()

    @property
    def _has_company(self) -> bool:
        return self._is_working or len(self._calls) > 1

    def _if_alone(self, work: Callable[[Batch], None]) -> bool:
        """Works on the batch on a caller's thread, unless others have a part in it."""
        if self._has_company:
            return False
        with self._stepping:
            if self._has_company:
                return False
            batch = self._batch or Batch(self._runner, self._facts)
            # If a Ctrl-C leaves it half changed, the next call starts with a new one.
            self._batch = None
            work(batch)
            self._batch = batch
        return True

    def _run_with_others(self, request: Request) -> None:
        if not request.is_over:
            self._post(request)
        while not request.is_over:
            request.errands.get()()

    def _leave(self, request: Request) -> None:
        """Frees a request's place, which takes at most the rest of a step."""
        request.is_over = True
        if not request.has_left and not self._if_alone(lambda batch: batch.end(request)):
            self._post(request)
            request.dismissals.get()
        request.has_left = True
        with self._joining:
            self._calls.discard(request)

    def _post(self, request: Request) -> None:
        with self._joining:
            self._inbox.put(request)
            if not self._is_working:
                self._worker.run(functools.partial(self._work, torch.get_num_threads()))
                self._is_working = True

    def _work(self, threads: int) -> None:
        # Each thread has a setting of its own, and this one outlives the caller's changes.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with plain_inference():
            while self._is_needed():
                with self._stepping:
                    pass  # a caller that was alone has ended its step, and now knows that it has company
                try:
                    self._batch = self._batch or Batch(self._runner, self._facts)
                    self._take_turn(self._batch)
                except Exception as error:
                    self._give_up(error)

    def _is_needed(self) -> bool:
        with self._joining:
            self._is_working = bool(self._served) or not self._inbox.empty()
            return self._is_working

    def _take_turn(self, batch: Batch) -> None:
        while (request := self._next_posted(batch)) is not None:
            self._receive(batch, request)
        if not self._served or not batch.has_work:
            return
        if (answered := batch.step(insists=False)) is None:
            try:
                self._receive(batch, self._inbox.get(timeout=_LONGEST_WAIT_FOR_ROOM))
            except queue.Empty:
                answered = batch.step()
        for request in answered or ():
            # One that was alone until now has yet to hand itself over.
            if request in self._served:
                self._attend_to(batch, request)

    def _receive(self, batch: Batch, request: Request) -> None:
        self._served.add(request)
        self._awaited.pop(request, None)
        self._attend_to(batch, request)

    def _next_posted(self, batch: Batch) -> Request | None:
        if not self._inbox.empty() or (self._served and not batch.has_work):
            return self._inbox.get()
        patience = max(self._awaited.values(), default=0) - time.monotonic()
        try:
            return self._inbox.get(timeout=patience) if patience > 0 else None
        except queue.Empty:
            return None

    def _attend_to(self, batch: Batch, request: Request) -> None:
        if not request.is_over and request.reads is None and not request.unanswered:
            if request.runs_user_code:
                self._awaited[request] = time.monotonic() + _PATIENCE
                request.errands.put(functools.partial(self._advance_for_worker, request))
                return
            request.advance()
        if request.is_over:
            batch.end(request)
            self._dismiss(request)
        else:
            batch.submit(request)

    def _advance_for_worker(self, request: Request) -> None:
        request.advance()
        if not request.is_over:
            self._post(request)

    def _dismiss(self, request: Request) -> None:
        self._served.discard(request)
        self._awaited.pop(request, None)
        request.has_left = True
        request.dismissals.put(None)
        request.errands.put(lambda: None)  # wakes its caller
        request.report_end()

    def _give_up(self, error: Exception) -> None:
        """Hands a failure that is no one request's, such as a lack of memory for the cache, to all who wait."""
        self._batch = None
        with self._joining:
            waiting = {*self._calls, *self._served}
            while not self._inbox.empty():
                waiting.add(self._inbox.get())
        for request in waiting:
            if not request.is_over:
                request.fail(error)
            self._dismiss(request)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Engine.forget_other_threads)
