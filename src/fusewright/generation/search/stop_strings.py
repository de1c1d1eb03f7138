"""Finds stop strings at the end of a text, with the meaning that they have in transformers.

A text stops when one of the strings ends within its last token. It may begin in earlier ones, the prompt's too.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fusewright.support.errors import ArgumentError

# A tokenizer drops the space before a text's first word, so each token is spelt out after this text.
_LEAD = "abcdef"
# Byte-level BPE writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + at): byte for at, byte in enumerate(_HIDDEN)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9a-fA-F]{2})>")
# What an id that the tokenizer lacks spells. No UTF-8 text has this byte.
_NO_TEXT = b"\xff"


class StopStrings:
    """Matches on bytes, since a token may hold part of a character. Spells only the tokens that it meets."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        if not all(
            hasattr(tokenizer, each) for each in ("tokenize", "convert_ids_to_tokens", "convert_tokens_to_string")
        ):
            raise ArgumentError(
                f"stop_strings needs the model's tokenizer as tokenizer=, but got {type(tokenizer).__name__}"
            )
        self._strings = [each.encode() for each in strings]
        self._tokenizer = tokenizer
        self._lead = tokenizer.tokenize(_LEAD)
        self._decoders = _decoders_of(tokenizer)
        self._spellings: dict[int, bytes] = {}
        self.reach = max(map(len, self._strings))  # the most tokens that a match may span

    def is_met(self, tokens: Sequence[int]) -> bool:
        """Whether a text that ends in these tokens is to stop."""
        last = self._spelling(tokens[-1])
        if not any(each[-1] in last for each in self._strings):
            return False
        text = b"".join(map(self._spelling, tokens))
        before = len(text) - len(last)
        return any(each in text[max(before + 1 - len(each), 0) :] for each in self._strings)

    def _spelling(self, token: int) -> bytes:
        if token not in self._spellings:
            self._spellings[token] = self._spelt(token)
        return self._spellings[token]

    def _spelt(self, token: int) -> bytes:
        try:
            name = self._tokenizer.convert_ids_to_tokens(token)
        except (IndexError, KeyError, OverflowError):  # an output layer may be wider than the tokenizer
            name = None
        if name is None:
            return _NO_TEXT
        if "ByteFallback" in self._decoders:
            if byte := _FALLBACK_BYTE.fullmatch(name):
                return bytes.fromhex(byte[1])
        elif "ByteLevel" in self._decoders and all(each in _BYTE_OF for each in name):
            return bytes(_BYTE_OF[each] for each in name)
        text: str = self._tokenizer.convert_tokens_to_string([*self._lead, name])
        return text.partition(_LEAD)[2].encode()


def _decoders_of(tokenizer: Any) -> set[str]:
    """The kinds of the steps by which a tokenizer turns tokens into text, where it tells."""

    def kinds(step: dict[str, Any]) -> Iterator[str]:
        yield step["type"]
        for each in step.get("decoders", ()):
            yield from kinds(each)

    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    return set() if decoder is None else set(kinds(json.loads(decoder.__getstate__())))
