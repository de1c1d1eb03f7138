"""The running batch: it has the scheduler choose each step, runs that, and hands the logits to the texts."""

from collections.abc import Mapping
from typing import Any

from fusewright.generation.contract import Layout
from fusewright.generation.engine.memory import Memory
from fusewright.generation.engine.requests import Request
from fusewright.generation.engine.runner import Runner
from fusewright.generation.engine.scheduler import Scheduler, Step


class Batch:
    """It is for one thread at a time. A new one takes the cache to be empty."""

    def __init__(self, runner: Runner, facts: Mapping[str, Any]) -> None:
        self._runner = runner
        memory = Memory(runner.cache.blocks, runner.cache.states)
        self._scheduler = Scheduler(memory, Layout(facts["layout"]), facts["chunk"], facts.get("reads_drafts", True))
        self._requests: set[Request] = set()

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def submit(self, request: Request) -> None:
        """Takes the request's new reads, if it has any."""
        if request.reads is not None:
            self._requests.add(request)
            request.submit(self._scheduler)

    def end(self, request: Request) -> None:
        if request in self._requests:
            self._requests.remove(request)
            request.end(self._scheduler)

    def step(self, *, insists: bool = True) -> list[Request] | None:
        """Runs a step, and returns the requests that now have all their logits, or have failed.

        Unless it `insists`, it returns None rather than take the memory of an older request.
        """
        step = self._scheduler.next_step(insists=insists)
        return self._run(step) if step.pieces else None

    def _run(self, step: Step) -> list[Request]:
        try:
            logits = self._runner.run(step)
        except Exception as error:
            return self._find_culprit(step, error)
        self._scheduler.finish(step)
        answered = []
        for (text, _, _, wanted), own in zip(step.pieces, logits, strict=True):
            if wanted:
                text.logits = own
                text.request.unanswered -= 1
                if not text.request.unanswered:
                    answered.append(text.request)
        return answered

    def _find_culprit(self, step: Step, error: Exception) -> list[Request]:
        """Reads each request of a step that failed by itself, so that only one that fails alone gets an error."""
        requests = list(dict.fromkeys(each.text.request for each in step.pieces))
        if len(requests) == 1:
            (request,) = requests
            for text in request.texts:
                self._scheduler.start_again(text)
            self.end(request)
            request.fail(error)
            return requests
        for piece in step.pieces:
            self._scheduler.start_again(piece.text)
        for request in requests:
            while unanswered := [each for each in request.texts if each.logits is None]:
                self._run(self._scheduler.next_step(unanswered))
        return requests
