"""Counts, sizes and places as people read them."""

import os
from collections.abc import Iterable

from fusewright.ir.origin import Origin


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{ending}"


def size_text(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{nbytes} B"


def ops_by_line(origins: Iterable[Origin]) -> dict[str, dict[int, list[str]]]:
    """The distinct ops of each line of each file, with lines in order."""
    files: dict[str, dict[int, list[str]]] = {}
    for origin in dict.fromkeys(origins):
        if origin.file:
            files.setdefault(origin.file, {}).setdefault(origin.line, []).append(origin.op)
    return {file: dict(sorted(lines.items())) for file, lines in files.items()}


def places(origins: Iterable[Origin], separator: str = "; ") -> str:
    """The files and lines of some origins, such as `model.py:3, 7; layers.py:12`."""
    files = ops_by_line(origins).items()
    return separator.join(f"{os.path.basename(file)}:{', '.join(map(str, lines))}" for file, lines in files)
