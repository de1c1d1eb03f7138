"""Turns a scheduled step into the tensors of `contract.py`, and runs it.

Each step flushes the CPU's caches, after which any call into NumPy or PyTorch is slow. So a step with the
sizes of the one before writes into that one's tensors, through plain views of their bytes.
"""

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.contract import BLOCK, LEAST_SIZE, Column, Layout
from fusewright.generation.engine.cache import Cache
from fusewright.generation.engine.scheduler import Piece, Step
from fusewright.generation.engine.texts import Encoding, blocks_for
from fusewright.generation.reads import Logits

# Takes the step's arguments, flattened, and gives a function that runs it on whatever they then hold.
Binder = Callable[[list[Tensor]], Callable[[], Tensor]]


class _Sizes(NamedTuple):
    texts: int
    tokens: int
    length: int
    wanted: int
    sources: list[tuple[Encoding, list[int]]]  # with their blocks
    encodings: list[Encoding]


class _Bound(NamedTuple):
    """A step that is bound to tensors of these sizes, and flat views of those that change."""

    sizes: _Sizes
    run: Callable[[], Tensor]
    tokens: Any
    tables: Any
    mask: Any
    wanted: Any


class Runner:
    """`features` is the dtype of an encoder's inputs, if those are not tokens."""

    def __init__(
        self, bind: Binder, cache: Cache, facts: Mapping[str, Any], features: torch.dtype | None = None
    ) -> None:
        self.cache = cache
        self._bind = bind
        self._is_packed = facts["layout"] == Layout.PACKED
        self._is_single = facts["layout"] == Layout.SINGLE
        self._max_length = max(facts["max_length"], LEAST_SIZE)
        self._vocabulary = facts["vocabulary"]
        self._source = facts["source"]
        self._features = features
        self._nothing_to_encode: list[Tensor] | None = None
        self._latest: _Bound | None = None

    def run(self, step: Step) -> list[Logits]:
        """The logits that each piece wants."""
        if step.block_copies or step.state_copies:
            self.cache.copy(step.block_copies, step.state_copies)
        pieces = step.pieces
        sources = {each.text.source: None for each in pieces if each.text.source is not None}
        tokens, wanted = self._tokens(pieces, [*sources])
        length = max(each.stop for each in pieces)
        if not self._is_single:
            length = min(blocks_for(length) * BLOCK, self._max_length)
        held = [(each, each.blocks) for each in sources]
        sizes = _Sizes(len(pieces), step.tokens, length, len(wanted), held, step.encodings)
        if (bound := self._latest) is None or bound.sizes != sizes:
            bound = self._latest = self._bound_to(sizes)
        bound.tokens[:] = tokens
        bound.wanted[:] = wanted
        _write_texts(pieces, bound)
        logits = bound.run().numpy()
        shares = []
        stop = 0
        for piece in pieces:
            stop += self._rows_of_logits(piece)
            shares.append(logits[stop - piece.wanted : stop])
        return shares

    def _rows_of_logits(self, piece: Piece) -> int:
        return 1 if self.cache.states else piece.wanted

    def _tokens(self, pieces: Sequence[Piece], sources: Sequence[Encoding]) -> tuple[Any, Any]:
        """The columns of each token in turn, and which tokens are wanted."""
        # A model may have more logits than embeddings.
        vocabulary = self._vocabulary
        columns = array.array("q")
        wanted = array.array("q")
        count = 0
        for number, piece in enumerate(pieces):
            text, start, stop, _ = piece
            state = text.state or 0
            source = 0 if text.source is None else sources.index(text.source)
            tokens = (*text.tokens[start:stop], *text.draft[: max(piece.wanted - 1, 0)])
            for place, (token, position, _, is_rescaled) in enumerate(tokens, start):
                columns.extend((token % vocabulary, position, place, number, state, source, is_rescaled))
            count += stop - start
            wanted.extend(range(count - self._rows_of_logits(piece), count))
        return columns, wanted or array.array("q", [count - 1])

    def _bound_to(self, sizes: _Sizes) -> _Bound:
        rows = 1 if self._is_packed else sizes.texts
        texts = max(sizes.texts, LEAST_SIZE)
        tokens = np.zeros((rows, sizes.tokens // rows, len(Column)), np.int64)
        tables = np.zeros((texts, _width_of_tables(sizes.length)), np.int64)
        mask = np.zeros((texts, sizes.length), np.bool_)
        wanted = np.zeros(sizes.wanted, np.int64)
        arguments = [*map(torch.from_numpy, (tokens, tables, mask, wanted)), *self.cache.tensors]
        if self._source is not None:
            arguments += [*self._sources([each for each, _ in sizes.sources]), *self._encoder_inputs(sizes.encodings)]
        tokens_view, tables_view, wanted_view = (each.data.cast("B").cast("q") for each in (tokens, tables, wanted))
        return _Bound(sizes, self._bind(arguments), tokens_view, tables_view, mask.data.cast("B"), wanted_view)

    def _sources(self, sources: Sequence[Encoding]) -> list[Tensor]:
        mask = _padded([each.mask for each in sources], LEAST_SIZE, 1 if self._is_single else LEAST_SIZE, np.bool_)
        tables = _padded([each.blocks for each in sources], LEAST_SIZE, LEAST_SIZE, np.int64)
        return [torch.from_numpy(tables), torch.from_numpy(mask)]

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


def _width_of_tables(length: int) -> int:
    return max(blocks_for(length), LEAST_SIZE)


def _write_texts(pieces: Sequence[Piece], bound: _Bound) -> None:
    """Fills in the tables and the mask."""
    length = bound.sizes.length
    width = _width_of_tables(length)
    for number, (text, _, stop, _) in enumerate(pieces):
        blocks = array.array("q", text.blocks[:width])
        bound.tables[number * width : number * width + len(blocks)] = blocks
        bound.mask[number * length : (number + 1) * length] = (b"\1" * stop).ljust(length, b"\0")
        for place in text.padding:
            if place < stop:
                bound.mask[number * length + place] = False


def _padded(rows: Sequence[Any], least_rows: int, least_columns: int, dtype: type) -> NDArray[Any]:
    table: NDArray[Any] = np.zeros((max(len(rows), least_rows), max(least_columns, *map(len, rows))), dtype)
    for number, row in enumerate(rows):
        table[number, : len(row)] = row
    return table
