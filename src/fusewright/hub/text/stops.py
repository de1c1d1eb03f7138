"""Finds strings in a text that comes in parts, and lets through only what cannot belong to one."""

from collections.abc import Sequence


class Scanner:
    """Stops at the string that ends first, however the text is cut into parts."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._firsts = frozenset(each[0] for each in strings)
        self._longest = max(map(len, strings), default=0)
        self._held = ""

    def feed(self, part: str) -> tuple[str, str | None]:
        """The text that is now free, and once a string is found, all from the start of that."""
        text = self._held + part
        if self._firsts.isdisjoint(text):
            return text, None
        found = [(at + len(each), at) for each in self._strings if (at := text.find(each)) >= 0]
        if found:
            _, start = min(found)
            self._held = ""
            return text[:start], text[start:]
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        start = next((at for at in starts if text[at] in self._firsts and self._could_begin(text[at:])), len(text))
        self._held = text[start:]
        return text[:start], None

    def flush(self) -> str:
        """What was held back, now that no more will come."""
        held = self._held
        self._held = ""
        return held

    def _could_begin(self, text: str) -> bool:
        return any(each.startswith(text) for each in self._strings)
