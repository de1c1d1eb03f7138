"""One call of `generate` inside the engine: its search, and the texts that the search's reads stand for."""

import collections
import queue
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.generation.engine.scheduler import Scheduler
from fusewright.generation.engine.texts import Encoding, Text, prompt_tokens
from fusewright.generation.reads import Continuation, Logits, Prompt, Read, Search, Source


class Request:
    """Only the thread that runs steps calls `submit` and `end`. The caller's thread runs what `errands` has."""

    def __init__(
        self,
        facts: Mapping[str, Any],
        age: int,
        *,
        runs_user_code: bool,
        on_end: Callable[[Any, Exception | None], None] | None = None,
    ) -> None:
        self.runs_user_code = runs_user_code
        self._on_end = on_end
        self.errands = queue.SimpleQueue[Callable[[], object]]()
        self.search: Search[Any]
        self.reads: Sequence[Read] | None = None  # those that are yet to be submitted
        self.texts: list[Text] = []
        self.unanswered = 0
        self.is_over = False
        self.has_left = False
        # Not an Event, whose lock a Ctrl-C can leave held.
        self.dismissals = queue.SimpleQueue[None]()
        self._result: Any = None
        self._error: Exception | None = None
        self._facts = facts
        self._age = age
        self._encodings: dict[Source, Encoding] = {}
        self._is_rescaled = False
        self._positions_of_ended = 0

    def advance(self) -> None:
        """Runs the search up to its next reads, or to its end."""
        logits: list[Logits] = [each.logits for each in self.texts]
        try:
            self.reads = self.search.send(logits) if logits else next(self.search)
        except StopIteration as stop:
            self._result = stop.value
            self.is_over = True
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._error = error
        self.is_over = True

    def outcome(self) -> Any:
        try:
            if self._error is not None:
                raise self._error
            return self._result
        finally:
            self._error = None  # its traceback refers to this request, and to the cache

    def report_end(self) -> None:
        """Tells whoever started the search how it ended, once. What it held goes at once, with no wait for the GC."""
        if (on_end := self._on_end) is None:
            return
        error = self._error
        self._on_end = None
        self._error = None
        self.search.close()
        on_end(self._result, error)

    def run_errands(self) -> None:
        while not self.errands.empty():
            self.errands.get()()

    def submit(self, scheduler: Scheduler) -> None:
        """Turns the search's reads into pending texts, and ends those that it has left."""
        reads = self.reads
        assert reads
        self.reads = None
        before = self.texts
        uses = collections.Counter(each.text for each in reads if isinstance(each, Continuation))
        # A beam that has lost is not worth a place among the prefixes.
        has_forks = len(uses) < uses.total()
        must_reread = self._passes_switch(reads, [text for at, text in enumerate(before) if at not in uses])
        self.texts = []
        for read in reads:
            if isinstance(read, Prompt):
                text = self._new_text(read)
            else:
                uses[read.text] -= 1
                text = scheduler.fork(before[read.text]) if uses[read.text] else before[read.text]
                self._extend(text, read)
            if must_reread:
                scheduler.start_again(text)
                text.tokens = [(*each[:3], True) for each in text.tokens]
            self.texts.append(text)
            scheduler.submit(text)
        for number, text in enumerate(before):
            if number not in uses:
                scheduler.end(text, remembers=not has_forks)
        if self._encodings:
            held = {each.source for each in self.texts}
            self._encodings = {source: each for source, each in self._encodings.items() if each in held}
        self.unanswered = len(self.texts)

    def end(self, scheduler: Scheduler) -> None:
        for text in self.texts:
            scheduler.end(text)
        self.texts = []

    def _passes_switch(self, reads: Sequence[Read], ended: Sequence[Text]) -> bool:
        """Follows LongRoPE, which goes by a call's longest row. True if all must now be read again, as in Phi-3."""
        switch = self._facts["rescales_after"]
        if switch is None:
            return False
        # In transformers, a row that has ended goes on with padding.
        if most := max([self._positions_of_ended, *(each.tokens[-1][1] + 1 for each in ended)]):
            self._positions_of_ended = most + 1
        was_rescaled = self._is_rescaled
        self._is_rescaled = max(self._positions_of_ended, *map(self._positions_after, reads)) > switch
        return self._is_rescaled and not was_rescaled and self._facts["rereads"]

    def _positions_after(self, read: Read) -> int:
        if isinstance(read, Prompt):
            return len(read.tokens) if read.mask is None else sum(read.mask)
        return self.texts[read.text].tokens[-1][1] + 1 + read.accepted + len(read.tokens)

    def _new_text(self, prompt: Prompt) -> Text:
        ids, mask, source = prompt
        # A model that is not told positions counts the padding, so there it must stay.
        if mask is not None and self._facts["takes_positions"] and any(mask):
            first = mask.index(True)
            ids = ids[first:]
            mask = mask[first:]
        padding = [] if mask is None else [at for at, is_real in enumerate(mask) if not is_real]
        tokens = prompt_tokens(ids, mask if padding else None, is_rescaled=self._is_rescaled)
        return Text(self, self._age, tokens, padding, None if source is None else self._encoding_of(source))

    def _encoding_of(self, source: Source) -> Encoding:
        if source not in self._encodings:
            results = self._facts["source"].get("results", len(source.inputs))
            mask = np.ones(results, np.bool_) if source.mask is None else np.array(source.mask, np.bool_)
            self._encodings[source] = Encoding(source.inputs, mask)
        return self._encodings[source]

    def _extend(self, text: Text, read: Continuation) -> None:
        is_rescaled = self._is_rescaled
        text.tokens += text.draft[: read.accepted]
        text.read = min(text.read, len(text.tokens))
        text.tokens += text.following(read.tokens, is_rescaled=is_rescaled)
        text.draft = text.following(read.draft, is_rescaled=is_rescaled) if read.draft else ()
        if (switch := self._facts["rescales_after"]) is not None and not is_rescaled:
            text.draft = [each for each in text.draft if each[1] < switch]
        text.logits = None


class Relay:
    """Stands in for a streamer, whose methods then run on the caller's thread, and keep nobody else waiting."""

    def __init__(self, streamer: Any, errands: queue.SimpleQueue[Callable[[], object]]) -> None:
        self._streamer = streamer
        self._errands = errands

    def put(self, tokens: Any) -> None:
        self._errands.put(lambda: self._streamer.put(tokens))

    def end(self) -> None:
        self._errands.put(self._streamer.end)
