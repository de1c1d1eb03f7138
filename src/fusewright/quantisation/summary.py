"""What became of a weight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightReport:
    """One line of `report.weights`. `format` is a dtype's name for a weight that stayed as it was.

    `error` is the largest relative error of its layer's results, on the inputs that `compile` tried.
    """

    name: str
    format: str
    bytes: int
    error: float
    reason: str | None = None  # why it is wider than was asked for

    def __str__(self) -> str:
        facts = f"{self.name}: {self.format}, {self.bytes:,} bytes, error {self.error:.2%}"
        return f"{facts} (kept wide: {self.reason})" if self.reason else facts
