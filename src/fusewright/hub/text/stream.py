"""A request that has been accepted, as the events that will come of it."""

import logging
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from fusewright.generation.reads import Search
from fusewright.hub.text.events import Event, Failed, Finished

Listener = Callable[[Event], None]
# A search that tells the listener its text as it goes, and returns what it has used.
Writer = Callable[[Listener], Search[Finished]]

_log = logging.getLogger("fusewright.hub")


class Runner(Protocol):
    """Runs searches in the background, as a Generator's engine does."""

    def start(self, search: Search[Any], on_end: Callable[[Any, Exception | None], None]) -> Callable[[], None]: ...


class Stream:
    """Nothing runs until it is started, or iterated over. That can be done once.

    `prompt_tokens` counts the tokens that it will read, where that is known ahead.
    """

    def __init__(self, runner: Runner, writers: Sequence[Writer], prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self._runner = runner
        self._writers = writers
        self._cancels: list[Callable[[], None]] = []
        self._is_cancelled = False
        self._results: list[Finished] = []
        self._listener: Listener | None = None
        self._starting = threading.Lock()

    def start(self, listener: Listener) -> None:
        """Joins the running batch, and returns at once.

        The listener is called on the thread that runs every request's steps, so it must only hand the event on, as
        `loop.call_soon_threadsafe` does. If it raises, the stream is cancelled.
        """
        with self._starting:
            writers = self._writers
            self._writers = ()
            if self._is_cancelled:
                return
            if not writers:
                raise RuntimeError("a stream can be started only once")
            self._listener = listener
            for writer in writers:
                self._cancels.append(self._runner.start(writer(self._tell), self._note_end))

    def cancel(self) -> None:
        """Frees its place in the batch within a step, from any thread and without waiting. It has no last event."""
        with self._starting:
            self._is_cancelled = True
            self._listener = None
            for cancel in self._cancels:
                cancel()
            self._cancels = []

    def __iter__(self) -> Generator[Event, None, None]:
        """Waits for each event up to `Finished`, and raises in place of `Failed`. To leave early is to cancel."""
        events = queue.SimpleQueue[Event]()
        try:
            self.start(events.put)
            while not isinstance(event := events.get(), Finished):
                if isinstance(event, Failed):
                    raise event.error
                yield event
            yield event
        finally:
            self.cancel()

    def _tell(self, event: Event) -> None:
        if (listener := self._listener) is None:
            return
        try:
            listener(event)
        except Exception as error:
            _log.info("a listener raised %s, so its stream is cancelled", type(error).__name__)
            self.cancel()

    def _note_end(self, result: Finished | None, error: Exception | None) -> None:
        if error is not None:
            self._tell(Failed(error))
            self.cancel()
        if result is None:
            return
        self._results.append(result)
        with self._starting:
            is_last = len(self._results) == len(self._cancels)
        if is_last:
            prompt_tokens = sum(each.prompt_tokens for each in self._results)
            completion_tokens = sum(each.completion_tokens for each in self._results)
            self._tell(result._replace(prompt_tokens=prompt_tokens, completion_tokens=completion_tokens))
            self.cancel()  # lets go of the listener and the searches
