"""Settings as compiled code sees them: each is a run of doubles, and a record has the start and the count of each run.

None is an empty run, a number or a flag a run of one, and tokens are a run of any length. `END_OF_PHRASE` follows each
phrase of a list of them.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusewright.generation.search.settings import Settings
from fusewright.llvm.ssa import F64, I64, PTR, Value

# The settings of the record, in order. A built library follows exactly these.
NAMES = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p"),
)
END_OF_PHRASE = -1
# No text or vocabulary is this large, and sums of such integers do not overflow.
LARGEST = 2.0**60


def run_of(value: Any) -> list[float]:
    """The run of doubles for a value that `Settings` holds."""
    if not isinstance(value, tuple):
        return [] if value is None else [float(value)]
    if value and isinstance(value[0], tuple):
        return [float(token) for phrase in value for token in (*phrase, END_OF_PHRASE)]
    return [float(token) for token in value]


class Packed:
    """Owns a record in this process, which lies at `address`."""

    def __init__(self, settings: Settings) -> None:
        runs = [run_of(getattr(settings, name)) for name in NAMES]
        self._numbers = np.array([number for run in runs for number in run], np.float64)
        sizes = (len(run) * self._numbers.itemsize for run in runs[:-1])
        starts = itertools.accumulate(sizes, initial=self._numbers.ctypes.data)
        self._record = np.array([(start, len(run)) for start, run in zip(starts, runs, strict=True)], np.uint64)
        self.address = self._record.ctypes.data


class Values:
    """Emits reads of the record at `pointer`."""

    def __init__(self, pointer: Value) -> None:
        self._builder = pointer.builder
        self._pointer = pointer

    def count(self, name: str) -> Value:
        return self._builder.load(I64, self._pointer.advance(I64, 2 * NAMES.index(name) + 1))

    def number(self, name: str, at: Value | int = 0) -> Value:
        start = self._builder.load(PTR, self._pointer.advance(I64, 2 * NAMES.index(name)))
        return self._builder.load(F64, start.advance(F64, at))

    def integer(self, name: str, at: Value | int = 0) -> Value:
        return self._builder.min(self.number(name, at), LARGEST).to(I64)

    @contextlib.contextmanager
    def each(self, name: str) -> Iterator[Value]:
        """A loop over the integers of a run."""
        with self._builder.loop(0, self.count(name)) as at:
            yield self.integer(name, at)
