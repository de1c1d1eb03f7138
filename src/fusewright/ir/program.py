"""A lowered graph: definitions of buffers, and the calls left to ATen, in program order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NoReturn, Self, TypeAlias

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Var
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.ir.origin import Origin
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.ir.routines.compaction import Listing
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.paged import Paged
from fusewright.ir.routines.selection import Selection
from fusewright.ir.safety.checks import SizeCheck

Value: TypeAlias = Buffer | Opaque


@dataclass(frozen=True, eq=False)
class Definition:
    """A loop nest: `for axes: buffer[index] = value`, or with `combine`, the reduction of `value` over `reduced`.

    Unless it is an update, it gives every element of its buffer the only value that it ever has, and
    `index` counts through the buffer in the order of `axes`. An update overwrites part or all of a
    buffer that already has values.

    A rounded buffer takes all the values along `reduced`, as records that start at `index`.
    """

    buffer: Buffer
    axes: tuple[Var, ...]
    index: Index
    value: Expr
    origins: tuple[Origin, ...]
    combine: Combine | None = None
    reduced: tuple[Var, ...] = ()
    is_update: bool = False

    @property
    def is_elementwise(self) -> bool:
        """Whether each value is stored as an element of its own, and is neither reduced nor rounded with others."""
        return self.combine is None and self.buffer.rounding is None

    @property
    def last_index(self) -> Index:
        """The last element that one point of `axes` writes."""
        if self.buffer.rounding is None:
            return self.index
        return self.index + self.buffer.rounding.words_in_records(arith.points(self.reduced)) - 1

    @functools.cached_property
    def loads(self) -> tuple[tuple[Buffer, Index], ...]:
        return tuple(expr.loads([self.value, *expr.lookup_values(self.index)]))

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(buffer for buffer, _ in self.loads))

    @property
    def writes(self) -> list[Value]:
        return [self.buffer]

    def rewritten(self, rewriter: Rewriter) -> Self:
        return replace(self, index=rewriter.index(self.index), value=rewriter.expr(self.value))


@dataclass(frozen=True, slots=True)
class Binding:
    """Learns a symbol from a run-time value: an integer itself, or a tensor's size or stride."""

    symbol: Symbol
    value: Value
    size_of: int | None = None
    stride_of: int | None = None


def leaves(tree: object) -> Iterator[object]:
    """The leaves of nested lists, tuples and dicts."""
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(change: Callable[[object], object], tree: object) -> object:
    if isinstance(tree, dict):
        return {key: map_leaves(change, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [map_leaves(change, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return change(tree)


def values_in(tree: object) -> list[Value]:
    found = (leaf.buffer if isinstance(leaf, Strided) else leaf for leaf in leaves(tree))
    return list(dict.fromkeys(leaf for leaf in found if isinstance(leaf, Buffer | Opaque)))


class Marker(Enum):
    """Takes the place of the function in a call that becomes a host instruction of its own."""

    START = auto()
    FOR = auto()
    WHILE = auto()
    IF = auto()
    LOAD = auto()

    def __call__(self, *_: object) -> NoReturn:
        raise TypeError(f"{self} stands for a host instruction, and cannot be called")


@dataclass(frozen=True, eq=False)
class Call:
    """A call of ATen or Python. Arguments nest views, opaque values, indices and constants.

    `results` has the shape of what the call returns, with None for parts that are dropped.
    """

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    results: object
    origin: Origin
    reason: str | None  # why it is not generated code; None for bookkeeping that computes nothing
    bindings: tuple[Binding, ...] = ()
    mutates: tuple[Value, ...] = ()
    may_keep_arguments: bool = False
    writes_into_results: bool = False

    def with_views(self, change: Callable[[Strided], Strided]) -> Call:
        def changed(tree: object) -> object:
            return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Strided) else leaf, tree)

        kwargs = {name: changed(argument) for name, argument in self.kwargs.items()}
        return replace(self, args=tuple(map(changed, self.args)), kwargs=kwargs)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin,)

    @property
    def reads(self) -> list[Value]:
        return values_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[Value]:
        return [*values_in(self.results), *self.mutates]


Step: TypeAlias = Definition | Contraction | Attention | AttentionBackward | Selection | Listing | Paged | Call


def updated_by(step: Step) -> list[Value]:
    """The values that a step changes after they were defined."""
    if isinstance(step, Call):
        return list(step.mutates)
    return step.writes if getattr(step, "is_update", False) else []


def is_pointwise(step: Step | None) -> bool:
    """Whether each point of a step stores one value of its own, in any order."""
    return type(step) is Definition and step.is_elementwise


@dataclass(frozen=True)
class LoopProgram:
    inputs: tuple[Value, ...]
    bindings: tuple[Binding, ...]
    steps: tuple[Step, ...]
    outputs: tuple[object, ...]
    constants: dict[Value, object] = field(default_factory=dict)
    checks: tuple[SizeCheck, ...] = ()  # each is tested as soon as its symbols are known
