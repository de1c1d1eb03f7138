"""Where a piece of IR came from."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Origin:
    """An ATen op, and the user's line that called it."""

    op: str
    file: str = ""
    line: int = 0

    @property
    def short_name(self) -> str:
        """The op without its namespace and overload, as in a kernel's name."""
        return (self.op.split(".")[1] if "." in self.op else self.op).strip("_")

    def __str__(self) -> str:
        return f"{self.op} at {self.file}:{self.line}" if self.file else self.op


def merge_origins(*groups: tuple[Origin, ...]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for group in groups for origin in group))
