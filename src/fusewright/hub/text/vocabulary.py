"""A model's tokenizer, as text generation needs it: prompts within a limit, and the bytes of each token."""

import codecs
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from fusewright.hub.errors import checked_text, context_error
from fusewright.hub.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a byte as itself if it is visible, and the others as the characters from 256 on.
_VISIBLE_BYTES = (*range(33, 127), *range(161, 173), *range(174, 256))
_OTHER_BYTES = sorted(set(range(256)).difference(_VISIBLE_BYTES))
_BYTE_OF = {chr(each): each for each in _VISIBLE_BYTES} | {chr(256 + at): each for at, each in enumerate(_OTHER_BYTES)}
# Ordinary text has about 4 characters to a token.
_CHARACTERS_PER_TOKEN = 8
# Cutting a text changes no more than its last few tokens.
_TOKENS_AT_A_CUT = 64


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of some texts, which matches nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Vocabulary:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.tokenizer = load_tokenizer(files)
        added = self.tokenizer.get_added_tokens_decoder()
        self.added = {token: each.content for token, each in added.items()}
        self.special = frozenset(token for token, each in added.items() if each.special)
        decoder = repr(self.tokenizer.decoder)
        self._is_byte_level = "ByteLevel(" in decoder
        self._has_byte_tokens = "ByteFallback(" in decoder
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, most: int, param: str, *, adds_special: bool = False) -> "Encoding":
        """The tokens of a text. One that is far longer than `most` is refused before all of it is read."""
        checked_text(text, param)
        size = most * _CHARACTERS_PER_TOKEN
        while True:
            # Unlike `encode`, this lets go of the GIL, which the running batch needs.
            (encoding,) = self.tokenizer.encode_batch([text[:size]], add_special_tokens=adds_special)
            if size >= len(text):
                return encoding
            if len(encoding) > most + _TOKENS_AT_A_CUT:
                raise context_error(f"the model takes at most {most} tokens, and {param} has more", param)
            size *= 2

    def piece(self, token: int, previous: int | None) -> bytes:
        """The bytes that a token adds to a text, in which it follows `previous` or else comes first."""
        if (known := self._pieces.get(token)) is not None:
            return known
        name = self.tokenizer.id_to_token(token)
        if name is None:  # many models have more logits than tokens
            return b""
        if self._is_byte_level:
            is_mapped = all(each in _BYTE_OF for each in name)
            self._pieces[token] = bytes(map(_BYTE_OF.__getitem__, name)) if is_mapped else name.encode()
            return self._pieces[token]
        byte = _BYTE_TOKEN.fullmatch(name) if self._has_byte_tokens else None
        # A text's first space is dropped, even if it is such a byte.
        if byte and (previous is not None or byte[1] != "20"):
            return bytes.fromhex(byte[1])
        before = [] if previous is None else [previous]
        start = len(self.tokenizer.decode(before, skip_special_tokens=False))
        text: str = self.tokenizer.decode([*before, token], skip_special_tokens=False)
        return text[start:].encode()


class Detokeniser:
    """Turns tokens into text one by one, and holds back a character until all of its bytes have come.

    Special tokens have no text, but for those that are `shown`.
    """

    def __init__(self, vocabulary: Vocabulary, shown: Collection[int] = ()) -> None:
        self.previous: int | None = None  # the latest token that has text
        self.hidden = vocabulary.special.difference(shown) if shown else vocabulary.special
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        if token in self.hidden:
            return ""
        piece = self._vocabulary.piece(token, self.previous)
        if piece or self._vocabulary.tokenizer.id_to_token(token) is not None:
            self.previous = token
        return self._decoder.decode(piece)

    def finish(self) -> str:
        """A replacement character, if the text ends within a character."""
        return self._decoder.decode(b"", final=True)
