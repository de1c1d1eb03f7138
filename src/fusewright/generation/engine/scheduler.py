"""Decides which tokens of which texts each step reads. It holds no tensors.

Texts that decode go first, and prompts fill what is left of a chunk, so no prompt stalls them for longer than that.
When the cache is full, new texts wait, and one that must grow takes the memory of younger ones, which are read again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewright.generation.contract import MOST_TEXTS, Layout
from fusewright.generation.engine.memory import Copies, Memory
from fusewright.generation.engine.texts import Encoding, Text

# The texts of a step share so many tokens of drafts. In a full batch a guess is no longer cheap.
_DRAFT_TOKENS = 24


class Piece(NamedTuple):
    """The tokens `start:stop` of a text and its draft. The logits of the last `wanted` are wanted."""

    text: Text
    start: int
    stop: int
    wanted: int


@dataclass
class Step:
    """First the copies are made in order, then the sources are encoded, and then the pieces are read."""

    pieces: list[Piece] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)
    block_copies: Copies = field(default_factory=list)
    state_copies: Copies = field(default_factory=list)
    tokens: int = 0


class Scheduler:
    def __init__(self, memory: Memory, layout: Layout, chunk: int, reads_drafts: bool = True) -> None:
        self._memory = memory
        self._layout = layout
        self._chunk = chunk
        self._reads_drafts = reads_drafts and memory.can_wind_back
        # These are ordered sets. A text is pending from when it gets tokens until its logits are known.
        self._texts: dict[Text, None] = {}
        self._pending: dict[Text, None] = {}
        self._steps = 0
        self._has_read_prompt = False

    @property
    def has_work(self) -> bool:
        return bool(self._pending)

    def submit(self, text: Text) -> None:
        """Takes a text that is new, or has new tokens."""
        self._texts[text] = None
        self._pending[text] = None
        # Or the source would be let go with the texts of the round before, and be encoded again.
        if not text.is_placed and text.source is not None and text.source.is_done:
            self._memory.hold(text)

    def fork(self, text: Text) -> Text:
        return self._memory.fork(text)

    def end(self, text: Text, *, remembers: bool = True) -> None:
        if remembers:
            self._memory.remember(text, has_ended=True)
        self._memory.release(text)
        self._texts.pop(text, None)
        self._pending.pop(text, None)

    def start_again(self, text: Text) -> None:
        """Forgets what has been read of a text."""
        self._memory.release(text)

    def next_step(self, only: Iterable[Text] | None = None, *, insists: bool = True) -> Step:
        """A step of some pending texts, or of `only` these. Unless it `insists`, it may find no room for any."""
        pending = sorted(self._pending if only is None else only, key=lambda text: text.age)
        oldest = pending[0]
        step = self._fill(self._candidates(pending))
        while not step.pieces and not (step := self._fill([oldest])).pieces:
            victim = max((each for each in self._placed() if each is not oldest), key=lambda each: each.age)
            if victim.age < oldest.age and not insists:
                break
            self._preempt(victim)
        memory = self._memory
        step.block_copies, memory.block_copies = memory.block_copies, []
        step.state_copies, memory.state_copies = memory.state_copies, []
        return step

    def finish(self, step: Step) -> None:
        """Takes note that a step has run."""
        self._steps += 1
        self._has_read_prompt = any(each.stop - each.start > each.wanted or not each.start for each in step.pieces)
        for encoding in step.encodings:
            encoding.is_done = True
        for text, start, stop, wanted in step.pieces:
            text.read = stop
            text.last_step = self._steps
            if wanted:
                text.draft = text.draft[: wanted - 1]
                del self._pending[text]
            # A prompt is offered at once, since others with the same instructions may be waiting.
            if wanted and stop - start > wanted:
                self._memory.remember(text, has_ended=False)

    def _decodes(self, text: Text) -> bool:
        return text.is_placed and min(text.unread, self._chunk) == 1

    def _candidates(self, pending: Sequence[Text]) -> list[Text]:
        """The texts that may share the next step, in the order in which they are served."""
        decoding = [each for each in pending if self._decodes(each)]
        reading = [each for each in pending if not self._decodes(each)]
        if self._layout is Layout.PACKED and len(decoding) < self._chunk:
            return decoding + reading
        # Not all can share a step, so prompts take turns with the texts that decode, and those with each other.
        if self._layout is Layout.SINGLE or len(decoding) > MOST_TEXTS:
            decoding.sort(key=lambda text: text.last_step)
        return decoding + reading if self._has_read_prompt else reading + decoding

    def _fill(self, candidates: Sequence[Text]) -> Step:
        step = Step()
        longest_draft = max(_DRAFT_TOKENS // len(candidates), 1) if self._reads_drafts else 0
        admits = True
        for text in candidates:
            if not self._has_place(step, text) or not (text.is_placed or admits) or not self._can_encode(step, text):
                continue
            if not self._make_room(step, text):
                # Nor may a later one overtake it, or short prompts could starve a long one.
                admits = False
                continue
            if text.source is not None and not text.source.is_done and text.source not in step.encodings:
                step.encodings.append(text.source)
            self._add(step, text, longest_draft)
        return step

    def _has_place(self, step: Step, text: Text) -> bool:
        if not step.pieces:
            return True
        if self._layout is Layout.SINGLE or len(step.pieces) == MOST_TEXTS:
            return False
        if self._layout is Layout.ROWS:
            return step.tokens == len(step.pieces) and self._decodes(text)
        return step.tokens < self._chunk

    def _can_encode(self, step: Step, text: Text) -> bool:
        """An encoder cannot read a source in chunks, but it takes no second one that would pass a chunk."""
        source = text.source
        if source is None or source.is_done or not step.encodings or source in step.encodings:
            return True
        return sum(len(each.mask) for each in (*step.encodings, source)) <= self._chunk

    def _make_room(self, step: Step, text: Text) -> bool:
        while not self._memory.make_room(text, len(text.tokens)):
            if not text.is_placed:
                return False
            in_step = {each.text for each in step.pieces}
            younger = [each for each in self._placed() if each.age > text.age and each not in in_step]
            if not younger:
                return False
            self._preempt(max(younger, key=lambda each: each.age))
        return True

    def _add(self, step: Step, text: Text, longest_draft: int) -> None:
        room = self._chunk - step.tokens if self._layout is Layout.PACKED else self._chunk
        stop = min(len(text.tokens), text.read + room)
        wanted = int(stop == len(text.tokens))
        guesses = min(len(text.draft), longest_draft, room - (stop - text.read))
        if guesses and self._memory.make_room(text, stop + guesses):
            stop += guesses
            wanted += guesses
        step.pieces.append(Piece(text, text.read, stop, wanted))
        step.tokens += stop - text.read

    def _placed(self) -> Iterable[Text]:
        return (each for each in self._texts if each.is_placed)

    def _preempt(self, text: Text) -> None:
        self._memory.remember(text, has_ended=True)
        self._memory.release(text)
