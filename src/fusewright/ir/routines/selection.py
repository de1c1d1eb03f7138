"""The step behind `topk` and `sort`."""

from dataclasses import dataclass

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, product
from fusewright.ir.buffer import Strided
from fusewright.ir.handle import WORK_PER_THREAD
from fusewright.ir.origin import Origin
from fusewright.ir.routines.views import OnViews, Shapes

_WORK_PER_ELEMENT = 64


@dataclass(frozen=True, eq=False)
class Selection(OnViews):
    """For each row of `source`, the `positions` of its first few elements in order. NaN counts as the greatest.

    A sort, unlike a `topk`, takes them all. Equal ones keep their order if the row is at least `stable_from` long.
    """

    READ = ("source",)
    WRITTEN = ("positions",)

    positions: Strided
    source: Strided
    origins: tuple[Origin, ...]
    descending: bool
    is_topk: bool = False
    is_sorted: bool = True
    stable_from: int | None = None

    @property
    def shapes(self) -> Shapes:
        *rows, length = self.source.sizes
        wanted = self.positions.sizes[-1]
        return [(self.source, self.source.sizes), (self.positions, (*rows, arith.minimum(wanted, length)))]

    @property
    def work(self) -> Index:
        return product(self.source.sizes[:-1]) * arith.minimum(
            self.source.sizes[-1] * _WORK_PER_ELEMENT, WORK_PER_THREAD
        )
