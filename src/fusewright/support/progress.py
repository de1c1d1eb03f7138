"""A progress bar for long steps, which shows only on a terminal."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str) -> Iterable[Item]:
    # Imported late, because a server that only loads programs should not wait for it.
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)
