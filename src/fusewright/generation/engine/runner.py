"""Turns a scheduled step into the tensors of `contract.py`, and runs it.

Each step flushes the CPU's caches, so it pays to do little here.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.contract import BLOCK, LEAST_SIZE, Layout
from fusewright.generation.engine.cache import Cache
from fusewright.generation.engine.scheduler import Piece, Step
from fusewright.generation.engine.texts import Encoding
from fusewright.generation.reads import Logits

# Takes the step's arguments, flattened, and gives its logits.
StepFunction = Callable[[list[Tensor]], Tensor]


class Runner:
    """`features` is the dtype of an encoder's inputs, if those are not tokens."""

    def __init__(
        self, function: StepFunction, cache: Cache, facts: Mapping[str, Any], features: torch.dtype | None = None
    ) -> None:
        self.cache = cache
        self._function = function
        self._is_packed = facts["layout"] == Layout.PACKED
        self._least_length = 1 if facts["layout"] == Layout.SINGLE else LEAST_SIZE
        self._vocabulary = facts["vocabulary"]
        self._source = facts["source"]
        self._features = features
        self._nothing_to_encode: list[Tensor] | None = None

    def run(self, step: Step) -> list[Logits]:
        """The logits that each piece wants."""
        if step.block_copies or step.state_copies:
            self.cache.copy(step.block_copies, step.state_copies)
        logits = self._function(self.arguments(step)).numpy()
        stops = itertools.accumulate(map(self._rows_of_logits, step.pieces))
        return [logits[stop - piece.wanted : stop] for piece, stop in zip(step.pieces, stops, strict=True)]

    def _rows_of_logits(self, piece: Piece) -> int:
        return 1 if self.cache.states else piece.wanted

    def arguments(self, step: Step) -> list[Tensor]:
        sources = list(dict.fromkeys(each.text.source for each in step.pieces if each.text.source is not None))
        tables = _tables([each.text.blocks for each in step.pieces])
        arrays = [*self._tokens(step, sources), tables, self._mask(step)]
        tokens, wanted, tables_tensor, mask = map(torch.from_numpy, arrays)
        own = [tokens, tables_tensor, mask, wanted, *self.cache.tensors]
        return own if self._source is None else [*own, *self._sources(sources), *self._encoder_inputs(step.encodings)]

    def _tokens(self, step: Step, sources: Sequence[Encoding]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens with their columns, and which of them are wanted."""
        # A model may have more logits than embeddings.
        vocabulary = self._vocabulary
        rows: list[tuple[int, ...]] = []
        wanted: list[int] = []
        for number, piece in enumerate(step.pieces):
            text, start, stop, count = piece
            state = text.state or 0
            source = 0 if text.source is None else sources.index(text.source)
            tokens = (*text.tokens[start:stop], *text.draft[: max(count - 1, 0)])
            for place, (token, position, _, is_rescaled) in enumerate(tokens, start):
                rows.append((token % vocabulary, position, place, number, state, source, is_rescaled))
            wanted += range(len(rows) - self._rows_of_logits(piece), len(rows))
        table = np.array(rows, np.int64).reshape(1 if self._is_packed else len(step.pieces), -1, len(rows[0]))
        return table, np.array(wanted or [len(rows) - 1], np.int64)

    def _mask(self, step: Step) -> NDArray[np.bool_]:
        length = max(self._least_length, *(each.stop for each in step.pieces))
        mask = np.zeros((max(len(step.pieces), LEAST_SIZE), length), np.bool_)
        for number, (text, _, stop, _) in enumerate(step.pieces):
            mask[number, :stop] = True
            if text.padding:
                mask[number, [each for each in text.padding if each < stop]] = False
        return mask

    def _sources(self, sources: Sequence[Encoding]) -> list[Tensor]:
        mask = _padded([each.mask for each in sources], LEAST_SIZE, self._least_length, np.bool_)
        return [torch.from_numpy(_tables([each.blocks for each in sources])), torch.from_numpy(mask)]

    def _encoder_inputs(self, new: Sequence[Encoding]) -> list[Tensor]:
        if not new:
            self._nothing_to_encode = self._nothing_to_encode or self._made_up_inputs()
            return self._nothing_to_encode
        mask = _padded([each.mask for each in new], 1, LEAST_SIZE, np.bool_)
        if self._features is None:
            inputs = torch.from_numpy(_padded([each.inputs.numpy() for each in new], 1, LEAST_SIZE, np.int64))
        else:
            inputs = torch.stack([each.inputs for each in new]).to(self._features).contiguous()
        parts = []
        for number, each in enumerate(new):
            places = np.arange(len(each.mask))
            slots = np.array(each.blocks)[places // BLOCK] * BLOCK + places % BLOCK
            parts.append(np.stack([number * mask.shape[1] + places, slots], 1))
        kept = np.concatenate(parts, dtype=np.int64)
        return [inputs, torch.from_numpy(mask), torch.from_numpy(kept if len(kept) > 1 else kept.repeat(2, 0))]

    def _made_up_inputs(self) -> list[Tensor]:
        shape = self._source.get("shape", [LEAST_SIZE])
        return [
            torch.zeros(1, *shape, dtype=self._features or torch.int64, device="cpu"),
            torch.zeros(1, self._source.get("results", LEAST_SIZE), dtype=torch.bool, device="cpu"),
            torch.zeros(1, 2, dtype=torch.int64, device="cpu"),
        ]


def _tables(blocks: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    return _padded(blocks, LEAST_SIZE, LEAST_SIZE, np.int64)


def _padded(rows: Sequence[Any], least_rows: int, least_columns: int, dtype: type) -> NDArray[Any]:
    table: NDArray[Any] = np.zeros((max(len(rows), least_rows), max(least_columns, *map(len, rows))), dtype)
    for number, row in enumerate(rows):
        table[number, : len(row)] = row
    return table
