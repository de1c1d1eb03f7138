"""Communication between ranks, as calls that become host instructions of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call, Marker

Kind = Literal["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "rotate"]
REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
_WAITS = (".wait_tensor.default", ".wait_tensors.default")


@dataclass(frozen=True, slots=True)
class Collective:
    """An exchange of row-major tensors within the process group named `group`. `rotate` sends to the next rank.

    `option` is a reduction or a root. One that `is_agreed` follows a check that every rank means the same.
    """

    kind: Kind
    group: str
    option: str | int | None = None
    is_agreed: bool = False

    def __str__(self) -> str:
        return self.kind if self.option is None else f"{self.kind}[{self.option}]"


def starting(
    collective: Collective,
    sources: Sequence[Strided],
    targets: Sequence[Buffer],
    origin: Origin,
    splits: Sequence[Sequence[Index]] = (),
) -> Call:
    """A call that fills `targets` from `sources`, or with none, updates them. A target's first use waits for it."""
    views = [target.whole for target in targets]
    if sources:
        return Call(Marker.START, (collective, [*sources], [], [*splits]), {}, [*targets], origin, None)
    return Call(Marker.START, (collective, [], views, [*splits]), {}, None, origin, None, mutates=(*targets,))


def gives_arrivals(step: object) -> bool:
    """Whether what a step writes may still be on its way when the next step begins."""
    return isinstance(step, Call) and (step.function is Marker.START or step.origin.op.endswith(_WAITS))
