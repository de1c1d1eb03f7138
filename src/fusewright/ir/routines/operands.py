"""The formats of a contraction's right operand: how its memory holds the numbers that are multiplied.

| Format          | Memory holds                                             | Chosen by                        |
|-----------------|----------------------------------------------------------|----------------------------------|
| `Plain`         | The elements, perhaps in a narrower dtype that is exact  | Default, or `fusion/narrow.py`   |
| `Reinterpreted` | Narrow terms that already lie side by side as words      | `fusion/narrow.py`               |
| `Decoded`       | A byte for each element, and the graph's own parameters  | `fusion/decoding.py`             |
| `RoundedOnce`   | The elements, and beside them their codes in int16       | `cpu/prepared_weights.py`        |
| `Transformed`   | The elements, and beside them their Winograd transform   | `cpu/prepared_weights.py`        |
| `Quantised`     | Panels of codes, and a scale for each group of them      | `lowering/quantised_products.py` |

Passes ask a format what it reads. Only the printer and the kernels need to know which one it is.
"""

from dataclasses import dataclass
from typing import ClassVar

from fusewright.ir import expr
from fusewright.ir.algebra.index import Index, Var, hint, product
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.routines.quantised import WeightFormat
from fusewright.ir.routines.views import Shapes, ViewChange


class OperandFormat:
    """What passes ask of a format. Each method takes the operand's view, and by default answers for a plain one."""

    # Products that are equal in this and in their shapes get equal schedules, which lets them share a launch.
    schedule_kind: ClassVar[str] = ""
    comes_packed: ClassVar[bool] = False  # in the order that kernels read, so that `freeze` has nothing to do

    @property
    def parameters(self) -> list[Buffer]:
        """What a kernel reads besides the operand's own memory, such as scales."""
        return []

    def memory(self, view: Strided) -> Buffer:
        return view.buffer

    def shapes(self, view: Strided, shape: tuple[Index, ...]) -> Shapes:
        """The views that a kernel reads to walk `shape`, each with the sizes that it must have."""
        return [(view, shape)]

    def nbytes(self, view: Strided) -> Index:
        moving = [size for size, stride in zip(view.sizes, view.strides, strict=True) if stride != 0]
        return product(moving) * view.dtype.itemsize

    def with_views(self, change: ViewChange) -> "OperandFormat":
        """The format with other views, if it has any of buffers that a pass may replace."""
        return self


@dataclass(frozen=True)
class Plain(OperandFormat):
    """The view's own elements. If their dtype is narrower than the sums', a kernel widens them as it reads."""


@dataclass(frozen=True)
class Reinterpreted(OperandFormat):
    """The view is of words, and its buffer only stands for the bytes of `source`, an input of narrower terms."""

    source: Buffer

    def memory(self, view: Strided) -> Buffer:
        return self.source


@dataclass(frozen=True)
class Decoded(OperandFormat):
    """The view is of bytes, and each element is a `value` of its `code`. Only a frozen weight has this format.

    The value's other loads use only the `axes`: the batch, the tap and the column.
    """

    schedule_kind = "decoded"

    value: Expr
    code: Expr
    axes: tuple[Var, Var, Var]

    @property
    def parameters(self) -> list[Buffer]:
        return [buffer for buffer, _ in expr.loads([self.value]) if buffer is not self.code.buffer]


@dataclass(frozen=True)
class RoundedOnce(OperandFormat):
    """The view's own elements, and besides those their packed `codes` in int16."""

    schedule_kind = "rounded once"

    codes: Buffer

    @property
    def parameters(self) -> list[Buffer]:
        return [self.codes]


@dataclass(frozen=True)
class Transformed(OperandFormat):
    """The view's own elements, and packed `weights` that are transformed for this stride and square."""

    schedule_kind = "transformed"

    weights: Buffer
    stride: int
    square: int

    @property
    def parameters(self) -> list[Buffer]:
        return [self.weights]


@dataclass(frozen=True)
class Quantised(OperandFormat):
    """Some whole panels of a quantised weight. The view gives only the shape, in which the depth counts groups."""

    comes_packed = True

    weights: WeightFormat
    codes: Strided
    scales: Strided

    @property
    def parameters(self) -> list[Buffer]:
        return [self.scales.buffer]

    def memory(self, view: Strided) -> Buffer:
        return self.codes.buffer

    def shapes(self, view: Strided, shape: tuple[Index, ...]) -> Shapes:
        # A weight's sizes are static.
        columns = hint(shape[1])
        groups = hint(product(shape[2:]))
        return [
            (self.codes, self.weights.code_sizes(columns, groups)),
            (self.scales, self.weights.scale_sizes(columns, groups)),
        ]

    def nbytes(self, view: Strided) -> Index:
        return self.codes.numel


PLAIN = Plain()
