"""The contract between a compiled step and whoever calls it: the engine, or a built library.

    step(tokens, tables, mask, wanted, cache, states[, sources]) -> logits

    tokens   int64 [rows, count, column]   the new tokens of some texts, with the columns of `Column`
    tables   int64 [texts, blocks]         the blocks that hold each text's keys and values, in order
    mask     bool  [texts, length]         True at each place of a text that is not padding, the new ones included
    wanted   int64 [logits]                the tokens whose logits are wanted, counted through `rows` and `count`; with
                                           `states`, exactly the last of each row
    cache    tensors [block, ...]          updated in place; they may start with any bytes
    states   tensors [slot, ...]           of recurrent layers, likewise; a token at place 0 starts from zeros
    sources                                only for an encoder-decoder; see `Sources`
    logits   float32 [logits, word]

Only `rows`, `count`, `logits` and the sizes that `Sources` names may be 1. Other sizes are padded to `LEAST_SIZE`, with
zeros, since each size that can be 1 costs further traces. Nothing reads the part of a table beyond its text's end.
"""

import enum
from typing import NamedTuple

from torch import Tensor

from fusewright.ir.routines import paged

BLOCK = paged.BLOCK  # tokens
LEAST_SIZE = 2
MOST_TEXTS = 256  # in one step
FIRST_CACHE_ARGUMENT = 4  # among the flattened ones


class Column(enum.IntEnum):
    TOKEN = 0
    POSITION = 1  # transformers' position id, which does not count padding
    PLACE = 2  # its index in its text
    TEXT = 3  # its row of `tables` and `mask`
    STATE = 4  # its text's slot in `states`
    SOURCE = 5  # its row of `Sources.tables` and `Sources.mask`
    IS_RESCALED = 6  # whether it takes LongRoPE's frequencies for long texts


class Layout(enum.StrEnum):
    """How the texts of one step lie in `tokens`. Each model gets the first that it allows."""

    PACKED = "packed"  # one row, in which any number of tokens of each text follow one another
    ROWS = "rows"  # a row for each text, since recurrent layers run along a row
    # One text. The model computes attention by itself, on a copy of the keys, so `length` is exactly the text's.
    # It may be 1, and so may that of `Sources.mask`.
    SINGLE = "single"


class Sources(NamedTuple):
    """The encoder's part of a step. A source's keys and values lie in blocks of `cache`, as a text's do.

    The step first encodes `inputs`, and stores the results that `kept` lists. With a `kept` of one row it encodes
    nothing and reads neither `inputs` nor `input_mask`. So a single result is listed twice.
    """

    tables: Tensor  # int64 [sources, blocks]
    mask: Tensor  # bool [sources, length]
    inputs: Tensor  # int64 [new, tokens] padded on the right, or floats [new, *features]; `new` may be 1
    input_mask: Tensor  # bool [new, results]; an encoder of tokens has a result for each
    kept: Tensor  # int64 [kept, 2]: a result, counted through `input_mask`, and its `block * BLOCK + place in block`
