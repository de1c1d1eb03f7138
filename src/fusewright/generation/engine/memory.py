"""Gives texts their blocks and states, and keeps those of ended texts for as long as nobody needs the room.

What is shared is copied before it is written. This only lists the copies, which the next step makes first.
"""

import dataclasses

from fusewright.generation.contract import BLOCK
from fusewright.generation.engine.blocks import Allocator, Prefixes
from fusewright.generation.engine.texts import Text, blocks_for

Copies = list[tuple[int, int]]  # from, to


class Memory:
    def __init__(self, blocks: int, states: int) -> None:
        """`states` is 0 for a model without recurrent layers."""
        self._blocks = Allocator(blocks)
        self._states = Allocator(states) if states else None
        self._prefixes = Prefixes(self._blocks)
        # A state cannot be wound back to a common start, so a model that has one keeps whole texts, the oldest first.
        self._ended: list[Text] = []
        self.block_copies: Copies = []
        self.state_copies: Copies = []

    @property
    def can_wind_back(self) -> bool:
        return self._states is None

    def make_room(self, text: Text, length: int) -> bool:
        """Has a text own all that it must write to, to hold `length` tokens. If that is not free, it takes nothing."""
        if text.is_placed:
            return self._owns_its_room(text, length) or self._grow(text, length)
        self._start_from_earlier_text(text)
        self.hold(text)
        if self._grow(text, length):
            return True
        self.release(text)
        return False

    def fork(self, text: Text) -> Text:
        other = dataclasses.replace(text, tokens=text.tokens.copy(), blocks=text.blocks.copy())
        if text.is_placed:
            self.hold(other)
        return other

    def remember(self, text: Text, *, has_ended: bool) -> None:
        """Lets later texts start from what this one has read. Keys that depend on a source are of no use to them."""
        if text.source is not None or not text.is_placed or not text.read:
            return
        length = min(text.read, len(text.tokens))
        if self.can_wind_back:
            # The text would have to copy a block that it is still filling.
            self._prefixes.remember(text.tokens[: length if has_ended else length - length % BLOCK], text.blocks)
        elif has_ended:
            kept = Text(None, 0, text.tokens[:length], read=length, blocks=text.blocks.copy(), state=text.state)
            self.hold(kept)
            self._ended.append(kept)

    def release(self, text: Text) -> None:
        """Takes all of a text's memory. If it goes on, it is read again."""
        if not text.is_placed:
            return
        self._blocks.release(text.blocks)
        if self._states is not None and text.state is not None:
            self._states.release([text.state])
        if (source := text.source) is not None:
            source.holders -= 1
            if not source.holders:
                self._blocks.release(source.blocks)
                source.blocks = []
                source.is_done = False
        text.is_placed = False
        text.blocks = []
        text.state = None
        text.read = 0

    def hold(self, text: Text) -> None:
        """Counts a text among the holders of all that it names."""
        text.is_placed = True
        self._blocks.hold(text.blocks)
        if self._states is not None and text.state is not None:
            self._states.hold([text.state])
        if text.source is not None:
            text.source.holders += 1

    def _start_from_earlier_text(self, text: Text) -> None:
        """The last token is always read, since its logits are wanted."""
        if text.source is not None:
            return
        start = text.tokens[:-1]
        if self.can_wind_back:
            text.read, text.blocks = self._prefixes.longest_start(start)
        elif starts := [each for each in self._ended if each.tokens == start[: each.read]]:
            longest = max(starts, key=lambda each: each.read)
            text.read = longest.read
            text.blocks = longest.blocks.copy()
            text.state = longest.state

    def _owns_its_room(self, text: Text, length: int) -> bool:
        """A quick test for most steps of decoding, which stay within a block."""
        at = text.read // BLOCK
        is_within = at < len(text.blocks) and length <= (at + 1) * BLOCK
        return is_within and not self._blocks.is_shared(text.blocks[at]) and not self._needs_state(text)

    def _grow(self, text: Text, length: int) -> bool:
        while not self._has_room(text, length):
            if not self._forget_one():
                return False
        blocks = self._blocks
        for at in self._shared_blocks(text, length):
            shared = text.blocks[at]
            text.blocks[at] = blocks.take()
            blocks.release([shared])
            if at * BLOCK < text.read:
                self.block_copies.append((shared, text.blocks[at]))
        text.blocks += [blocks.take() for _ in range(len(text.blocks), blocks_for(length))]
        if text.source is not None and not text.source.blocks:
            text.source.blocks = [blocks.take() for _ in range(blocks_for(len(text.source.mask)))]
        if self._states is not None and self._needs_state(text):
            own = self._states.take()
            if text.state is not None:
                self._states.release([text.state])
                self.state_copies.append((text.state, own))
            text.state = own
        return True

    def _shared_blocks(self, text: Text, length: int) -> list[int]:
        """The places in its table of those that it is about to write to."""
        written = range(text.read // BLOCK, min(blocks_for(length), len(text.blocks)))
        return [at for at in written if self._blocks.is_shared(text.blocks[at])]

    def _needs_state(self, text: Text) -> bool:
        return self._states is not None and (text.state is None or self._states.is_shared(text.state))

    def _has_room(self, text: Text, length: int) -> bool:
        needed = max(blocks_for(length) - len(text.blocks), 0) + len(self._shared_blocks(text, length))
        if text.source is not None and not text.source.blocks:
            needed += blocks_for(len(text.source.mask))
        lacks_state = self._states is not None and self._needs_state(text) and not self._states.free
        return needed <= self._blocks.free and not lacks_state

    def _forget_one(self) -> bool:
        if not self._ended:
            return self._prefixes.forget_one()
        self.release(self._ended.pop(0))
        return True
