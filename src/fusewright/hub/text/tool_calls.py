"""Separates an answer's tool calls from its text, as it is written.

Once calls have begun, a grammar keeps them to their format. So they need only be cut into names and arguments.
"""

import re
import secrets
from collections.abc import Callable, Sequence

from fusewright.hub.text.events import ToolCallDelta
from fusewright.hub.text.stops import Scanner
from fusewright.hub.text.tool_formats import ID, ID_PATTERN, ToolFormat
from fusewright.hub.text.vocabulary import any_of


class CallReader:
    """Reads one answer, which may call the functions with these `names`.

    With `at_start`, calls can only begin the answer. `begin` is given their text so far, and can deny that it is one.
    """

    def __init__(self, form: ToolFormat, names: Sequence[str], begin: Callable[[str], bool], *, at_start: bool) -> None:
        self.calls = 0
        self.has_begun = False
        self._form = form
        self._begin = begin
        self._signs = [form.marker] if form.marker else [form.opening + each + form.middle for each in names]
        self._scanner = None if at_start or form.marker is None else Scanner(self._signs)
        self._may_begin = True
        self._head = f"({any_of(names)}){_pattern_of(form.middle)}"
        self._unread = ""
        self._arguments: _JsonObject | None = None

    def feed(self, part: str) -> tuple[str, Sequence[ToolCallDelta]]:
        """The text that is now known to be no call, and what the calls have gained."""
        text = ""
        if not self.has_begun:
            text, rest = self._find_start(part)
            if rest is None:
                return text, ()
            if not self._begin(rest):
                return text + rest, ()
            self.has_begun = True
            part = rest
        self._unread += part
        return text, self._read_calls()

    def flush(self) -> str:
        """The text that was held back, since it might have begun a call."""
        if self.has_begun:
            return ""
        return self._unread if self._scanner is None else self._scanner.flush()

    def _find_start(self, part: str) -> tuple[str, str | None]:
        if self._scanner is not None:
            return self._scanner.feed(part)
        text = self._unread + part
        start = text.lstrip()
        is_found = self._may_begin and start.startswith(tuple(self._signs))
        self._may_begin = self._may_begin and not is_found and any(each.startswith(start) for each in self._signs)
        self._unread = text if self._may_begin else ""
        return ("", start) if is_found else ("" if self._may_begin else text, None)

    def _read_calls(self) -> list[ToolCallDelta]:
        deltas = []
        while self._unread:
            if self._arguments is not None:
                length = self._arguments.read(self._unread)
                deltas.append(ToolCallDelta(self.calls - 1, self._unread[:length]))
                self._unread = self._unread[length:]
                self._arguments = None if self._arguments.is_whole else self._arguments
                continue
            lead = self._form.separator if self.calls else self._form.opening
            if lead is None or (head := re.match(_pattern_of(lead) + self._head, self._unread)) is None:
                break
            deltas.append(ToolCallDelta(self.calls, "", f"call_{secrets.token_hex(12)}", head[1]))
            self.calls += 1
            self._unread = self._unread[head.end() :]
            self._arguments = _JsonObject()
        return deltas


def _pattern_of(part: str) -> str:
    return ID_PATTERN.join(map(re.escape, part.split(ID)))


class _JsonObject:
    """Finds the end of a valid object."""

    def __init__(self) -> None:
        self.is_whole = False
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def read(self, text: str) -> int:
        """How many of these next characters belong to it."""
        for at, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.is_whole = True
                    return at + 1
        return len(text)
