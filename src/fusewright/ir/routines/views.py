"""What the steps whose operands are whole views have in common."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import ClassVar, Self

from fusewright.ir.algebra.index import Index, Symbol, symbols
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.expr import Expr

ViewChange = Callable[[Strided], Strided]
# Each operand of a step, with the sizes that the other operands imply for it.
Shapes = list[tuple[Strided, tuple[Index, ...]]]


def buffers_of(views: Iterable[Strided | None]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(view.buffer for view in views if view is not None))


def symbols_of(views: Iterable[Strided | None], others: Iterable[Index] = ()) -> tuple[Symbol, ...]:
    indices = [index for view in views if view is not None for index in (*view.sizes, *view.strides, view.offset)]
    used = {symbol for index in (*indices, *others) for symbol in symbols(index)}
    return tuple(sorted(used, key=lambda symbol: symbol.rank))


class OnViews:
    """A step that is a kernel as it stands. Its operands are the fields that `READ` and `WRITTEN` name."""

    READ: ClassVar[tuple[str, ...]]
    WRITTEN: ClassVar[tuple[str, ...]]

    @property
    def views(self) -> dict[str, Strided]:
        return {name: getattr(self, name) for name in self.WRITTEN + self.READ if getattr(self, name) is not None}

    @property
    def written_views(self) -> dict[str, Strided]:
        """What the kernel writes, even if it has no task to run."""
        return {name: view for name, view in self.views.items() if name in self.WRITTEN}

    @property
    def written_elements(self) -> Index:
        """With none, the kernel returns at once."""
        return sum(view.numel for view in self.written_views.values())

    @property
    def expressions(self) -> list[Expr]:
        """The expressions that it evaluates besides reading its views."""
        return []

    @property
    def may_be_empty(self) -> bool:
        """Whether its kernel takes operands that have no elements."""
        return False

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return buffers_of(getattr(self, name) for name in self.READ)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return buffers_of(getattr(self, name) for name in self.WRITTEN)

    @property
    def reads(self) -> list[Buffer | Opaque]:
        return list(self.inputs)

    @property
    def writes(self) -> list[Buffer | Opaque]:
        return list(self.outputs)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_of(self.views.values())

    def with_views(self, change: ViewChange) -> Self:
        changed = {name: change(view) for name, view in self.views.items() if name in self.READ}
        return replace(self, **changed)  # type: ignore[type-var]

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        return False
