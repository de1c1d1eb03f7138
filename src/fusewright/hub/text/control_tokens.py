"""Tokenises a rendered chat so that only its template can write a control token, such as the end of a turn.

Which characters came from users is found by rendering twice. The second time, the first sign of each control token,
such as `<`, has a stand-in all through their texts. So a token stays text even if the template joins it from
pieces. A chat in which nobody typed one gets the tokenizer's own tokens.
"""

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fusewright.hub.errors import RequestError
from fusewright.hub.text.vocabulary import Vocabulary, any_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A stand-in for a letter would also change the roles and keys that a template looks for.
_SIGN = re.compile(r"[^\w\s]")
_PRIVATE_USE = range(0xF0000, 0x10FFFE)


class ControlTokens:
    """The special tokens, and the other added ones that the `template` spells, as Qwen's does `<tool_response>`."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        self._names = {
            token: name
            for token, name in vocabulary.added.items()
            if name.strip() and (token in vocabulary.special or (name in template and _SIGN.search(name)))
        }
        self._openers = sorted({(_SIGN.search(each) or each)[0] for each in self._names.values()})
        self._any = re.compile(any_of(self._names.values()))

    def encode(self, render: Callable[[Any], str], given: Any, most: int) -> list[int]:
        """The tokens of `render(given)`, in which each string of `given` is a user's."""
        strings = "\0".join(_strings_in(given))
        text = render(given)
        encoding = self._vocabulary.encode(text, most, "messages")
        masked = text
        if any(each in strings for each in self._openers):
            stand_ins = self._stand_ins(strings + text)
            masked = render(_translated(given, str.maketrans("".join(self._openers), stand_ins)))
            unmasked = masked.translate(str.maketrans(stand_ins, "".join(self._openers)))
            # They differ if the template looks into the texts, as one does that drops the reasoning of earlier turns.
            if unmasked != text and not self._gains_tokens(text, masked, strings):
                masked = text
            elif unmasked != text:
                text = unmasked
                encoding = self._vocabulary.encode(text, most, "messages")
        return self._without_typed(encoding.ids, encoding.offsets, text, masked)

    def _stand_ins(self, text: str) -> str:
        used = set(text)
        free = (each for each in map(chr, _PRIVATE_USE) if each not in used)
        stand_ins = "".join(itertools.islice(free, len(self._openers)))
        if len(stand_ins) < len(self._openers):
            raise RequestError("messages holds nearly every character for private use", "messages")
        return stand_ins

    def _gains_tokens(self, text: str, masked: str, strings: str) -> bool:
        """Whether users' texts may have put a control token into the text."""
        counts = collections.Counter(self._any.findall(text))
        typed = set(self._any.findall(strings))
        special = {self._names.get(each) for each in self._vocabulary.special}
        return bool(counts - collections.Counter(self._any.findall(masked)) or typed & special & counts.keys())

    def _without_typed(
        self, tokens: Sequence[int], offsets: Sequence[tuple[int, int]], text: str, masked: str
    ) -> list[int]:
        """Tokenises again, as plain text, each stretch between the template's tokens that has one of a user's."""
        result: list[int] = []
        first = 0  # the stretch's first token
        start = 0  # and its first character
        is_typed = False
        for at in [at for at, token in enumerate(tokens) if token in self._names]:
            begin, end = offsets[at]
            # A normaliser can also make a control token, of wide or upper-case letters.
            if self._names[tokens[at]] not in masked[begin:end]:
                is_typed = True
                continue
            result += self._as_text(text[start:begin]) if is_typed else tokens[first:at]
            result.append(tokens[at])
            first = at + 1
            start = end
            is_typed = False
        return [*result, *(self._as_text(text[start:]) if is_typed else tokens[first:])]

    def _as_text(self, text: str) -> list[int]:
        encoding = self._plain.encode(text, add_special_tokens=False)
        tokens = []
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # A unigram model has its special tokens among its pieces too. The unknown token is not its own text.
            if token in self._names and len(self._names[token]) > 1 and self._is_spelt(token, text[begin:end]):
                tokens += [each.id for letter in self._names[token] for each in self._plain.model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    def _is_spelt(self, token: int, text: str) -> bool:
        normaliser = self._plain.normalizer
        return self._names[token] in (text if normaliser is None else normaliser.normalize_str(text))

    @functools.cached_property
    def _plain(self) -> "Tokenizer":
        """A tokenizer that knows no control tokens, for stretches within a text."""
        tokenizer = self._vocabulary.tokenizer
        state = json.loads(tokenizer.to_str().replace('"prepend_scheme":"first"', '"prepend_scheme":"never"'))
        for added in state["added_tokens"]:
            added["special"] = added["id"] in self._names
        plain: Tokenizer = type(tokenizer).from_str(json.dumps(state))
        plain.encode_special_tokens = True
        return plain


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in itertools.chain(value, value.values() if isinstance(value, Mapping) else ()):
            yield from _strings_in(each)


def _translated(value: Any, table: Mapping[int, int]) -> Any:
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, Mapping):
        return {_translated(key, table): _translated(each, table) for key, each in value.items()}
    return [_translated(each, table) for each in value] if isinstance(value, list) else value
