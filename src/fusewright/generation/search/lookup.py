"""Prompt lookup: guesses that a text will go on as it did the last time that it ended in the same tokens.

A step checks a draft of such guesses for much less than a step each, but a wrong guess is wasted. So a draft goes on
only while all of it is likely enough to be kept. A guess is the likelier the longer the match that it comes from. How
likely is learnt as the call goes, at no cost: each new token shows whether the guess was right, drafted or not.
"""

from collections.abc import Sequence

# The lengths of the endings that are looked up, the longest first.
_ENDINGS = (4, 2, 1)
# How often a guess is right, by the length of its match, in a small chat model's answers. The last is for all longer.
_PRIOR = (0.0, 0.15, 0.4, 0.6, 0.7, 0.8, 0.8, 0.8, 0.85, 0.85, 0.85, 0.85, 0.95)
_LONGEST_MATCH = len(_PRIOR) - 1
_PRIOR_WEIGHT = 16.0  # in guesses
_MEMORY = 0.98  # what remains of a guess's weight after each later one of its length
# A token is drafted if it is kept at least this often. Checking it costs 0.1 to 0.15 of a step.
_LEAST_CHANCE = 0.25
LONGEST_DRAFT = 16
# Stands between a source and its decoder's text, and equals no token.
_GAP = -1


class Lookup:
    """Follows one text, with a constant amount of work for each token. `source` has an encoder's tokens."""

    def __init__(self, prompt: Sequence[int], source: Sequence[int] = ()) -> None:
        text = [_GAP, *source, _GAP, *prompt[:-1]]
        self._text = text
        # For each ending, the place of the token that last came after it.
        self._places: dict[tuple[int, ...], int] = {}
        for size in _ENDINGS:
            endings = zip(*(text[at:] for at in range(size)), strict=False)
            self._places.update(zip(endings, range(size, len(text) + 1), strict=False))
        self._place = 0  # of the guess
        self._match = 0  # how many tokens before that place equal the text's last ones
        self._right = [chance * _PRIOR_WEIGHT for chance in _PRIOR]
        self._tried = [_PRIOR_WEIGHT] * len(_PRIOR)
        self.add(prompt[-1])

    def add(self, token: int) -> None:
        """Takes in the text's next token."""
        text = self._text
        text.append(token)
        if match := self._match:
            is_right = text[self._place] == token
            self._right[match] = self._right[match] * _MEMORY + is_right
            self._tried[match] = self._tried[match] * _MEMORY + 1
            self._place += 1
            self._match = min(match + 1, _LONGEST_MATCH) if is_right else 0
        for size in _ENDINGS:
            ending = tuple(text[-size:])
            if size > self._match and (place := self._places.get(ending)):
                self._place = place
                self._match = self._match_at(place)
            self._places[ending] = len(text)

    def draft(self, most: int) -> list[int]:
        """The guesses that are worth checking, up to `most` of them."""
        text = self._text
        draft: list[int] = []
        match = self._match
        chance = 1.0
        for place in range(self._place, self._place + most):
            chance *= self._right[match] / self._tried[match]
            if chance < _LEAST_CHANCE:
                break
            # A text that repeats itself runs on into the draft.
            token = text[place] if place < len(text) else draft[place - len(text)]
            if token == _GAP:
                break
            draft.append(token)
            match = min(match + 1, _LONGEST_MATCH)
        return draft

    def _match_at(self, place: int) -> int:
        text = self._text
        match = 1
        while match < min(place, _LONGEST_MATCH) and text[place - 1 - match] == text[-1 - match]:
            match += 1
        return match
