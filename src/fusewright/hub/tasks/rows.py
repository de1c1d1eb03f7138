"""Turns texts into rows of tokens, as transformers' tokenizers do when they truncate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fusewright.hub.errors import RequestError, TooLargeError
from fusewright.hub.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding

Text = str | tuple[str, str]  # a pair is read as one row
# Of one text in a request. All of it is tokenised, however little is read, and other requests wait meanwhile.
_MOST_CHARACTERS = 200_000
# An encoding takes some hundred bytes for each token until it is cut, and a long query comes again with each document.
_CHARACTERS_AT_ONCE = 1 << 20


class Row(NamedTuple):
    ids: Sequence[int]
    type_ids: Sequence[int]
    prompt_length: int = 0  # how many of the first tokens pooling leaves out


def listed(inputs: Any, param: str) -> list[Any]:
    """The inputs of a call that takes one text or several."""
    if isinstance(inputs, str):
        return [inputs]
    if isinstance(inputs, bytes | Mapping) or not isinstance(inputs, Iterable):
        raise RequestError(f"{param} must be a text or a list of them, not {type(inputs).__name__}", param)
    return list(inputs)


def check_sizes(sizes: Sequence[int], param: str) -> None:
    """Refuses a request that is to share a batch with others, given the length of each of its texts."""
    if not sizes:
        raise RequestError(f"{param} must not be empty", param)
    if (longest := max(sizes)) > _MOST_CHARACTERS:
        raise TooLargeError(f"{param} has a text of {longest:,} characters; the limit is {_MOST_CHARACTERS:,}", param)


class RowMaker:
    """A tokenizer that gives at most `max_length` tokens, special ones included.

    It truncates by itself, because `tokenizers` also makes every combination of what is cut from the two of a pair.
    """

    def __init__(self, files: Mapping[str, bytes], max_length: int, side: str) -> None:
        self.tokenizer = load_tokenizer(files)
        self._max_length = max_length
        self._side = side
        if side not in ("left", "right") or self._room(is_pair=False) < 1:
            raise ValueError(f"texts cannot be cut on the {side} to {max_length} tokens")

    def rows(self, texts: Sequence[Text]) -> list[Row]:
        encodings = self._encodings(part for each in texts for part in ((each,) if isinstance(each, str) else each))
        groups = ([next(encodings) for _ in range(1 if isinstance(each, str) else 2)] for each in texts)
        return [Row(each.ids, each.type_ids) for each in map(self._joined, groups)]

    def windows(self, text: str) -> list["Encoding"]:
        """All of a text, in pieces that fit, with each token's place in it."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        encoding.truncate(self._room(is_pair=False))
        first = self.tokenizer.post_process(encoding)
        return [first, *first.overflowing]

    def _encodings(self, texts: Iterable[str]) -> Iterator["Encoding"]:
        batch: list[str] = []
        size = 0
        for text in texts:
            batch.append(text)
            size += len(text)
            if size >= _CHARACTERS_AT_ONCE:
                yield from self.tokenizer.encode_batch_fast(batch, add_special_tokens=False)
                batch = []
                size = 0
        yield from self.tokenizer.encode_batch_fast(batch, add_special_tokens=False)

    def _room(self, *, is_pair: bool) -> int:
        return self._max_length - int(self.tokenizer.num_special_tokens_to_add(is_pair))

    def _joined(self, parts: Sequence["Encoding"]) -> "Encoding":
        room = self._room(is_pair=len(parts) == 2)
        # The longer of two gives way first, and gets the odd token.
        for at, part in enumerate(sorted(parts, key=len)):
            kept = room // (len(parts) - at)
            if len(part) > kept:
                # A part holds on to what was last cut from it, so the last cut is of one token.
                part.truncate(kept + 1, direction=self._side)
                part.truncate(kept, direction=self._side)
            room -= len(part)
        joined: Encoding = self.tokenizer.post_process(parts[0], parts[1] if len(parts) == 2 else None)
        return joined
