"""What became of a weight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightReport:
    """`format` is a dtype's name for a weight that stayed as it was. `error` is the norm of its change over its own."""

    name: str
    format: str
    bytes: int
    error: float
    reason: str | None = None  # why it is wider than was asked for

    def __str__(self) -> str:
        return f"{self.name}: {self.format}, {self.bytes:,} bytes, error {self.error:.2%}"
