"""The user's source lines around some origins."""

import linecache
import os
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from fusewright.ir.origin import Origin
from fusewright.report.wording import ops_by_line


@dataclass(frozen=True)
class SourceLine:
    """One line of the user's source, with the ops that came from it.

    `text` is None if the line cannot be read, and `ops` is empty if it is only context.
    """

    number: int
    text: str | None
    ops: list[str]
    follows_gap: bool


@dataclass(frozen=True)
class Excerpt:
    file: str
    lines: list[SourceLine]


def excerpts(origins: Iterable[Origin], context: int) -> list[Excerpt]:
    return [Excerpt(file, _lines(_read(file), ops, context)) for file, ops in ops_by_line(origins).items()]


def _read(file: str) -> dict[int, str]:
    # `linecache` knows notebook cells, and what a file held when it was traced. A pipe or a device could block.
    if file not in linecache.cache and not os.path.isfile(file):
        return {}
    return {number: text.rstrip() for number, text in enumerate(linecache.getlines(file), 1)}


def _lines(source: dict[int, str], ops: dict[int, list[str]], context: int) -> list[SourceLine]:
    shown = set(ops)
    for number in ops.keys() & source.keys():
        for direction in (-1, 1):
            # Context ends at a blank line: what lies beyond is about something else.
            for distance in range(1, context + 1):
                near = number + direction * distance
                if not source.get(near):
                    break
                shown.add(near)
    numbers = sorted(shown)
    texts = textwrap.dedent("\n".join(source.get(number, "") for number in numbers)).split("\n")
    return [
        SourceLine(number, text if number in source else None, ops.get(number, []), number - previous > 1)
        for number, previous, text in zip(numbers, numbers[:1] + numbers, texts, strict=False)
    ]
