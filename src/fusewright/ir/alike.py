"""Does a piece of work once for all IR that is the same but for its buffers, as the layers of a model are.

The first time, the work is done. After that its result is copied, with the new buffers in the place of the old:

    given                    result
    x, y                     t = exp(x[i]); y = t[i] + 1         computed
    a, b                     u = exp(a[i]); b = u[i] + 1         copied: x -> a, y -> b, and a new u for t

A copy shares its loop variables, and so all its indices, with the original. Each step binds its own variables, so that
changes no meaning, and later passes can tell that two steps are alike by comparing indices as they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any, TypeVar

import torch

from fusewright.ir import expr
from fusewright.ir.algebra.index import Symbolic, Var
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call

Result = TypeVar("Result")

_COMPARED_BY_VALUE = (int, str, type(None), Enum, Origin, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unique(Exception):
    """Some part is not known to mean the same under other buffers, so the work is done each time."""


class OnceForAlike:
    """Remembers the results of one kind of work."""

    def __init__(self) -> None:
        self._originals: dict[Hashable, _Original] = {}

    def result(self, given: object, work: Callable[[], Result], *, name: str = "") -> Result:
        """The result of `work`, which must depend on nothing but `given`, and not on the names of its buffers.

        It must use no buffers but those of `given` and new ones. The name of a new one may start with that of a given
        one, or with `name`, and a dot. Its copy is then named to match.
        """
        form = _Form()
        try:
            key = form.of(given)
        except _Unique:
            return work()
        buffers = list(form.buffers)
        names = [name, *(buffer.name for buffer in buffers)]
        if (original := self._originals.get(key)) is None:
            result = work()
            self._originals[key] = _Original(result, buffers, names)
            return result
        if original.recipe is None:
            return work()
        return original.recipe.copy(buffers, names)  # type: ignore[no-any-return]


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    """The fields of a dataclass of the IR. A call may define symbols, and an opaque value equals only itself."""
    if not dataclasses.is_dataclass(kind) or issubclass(kind, Call | Opaque):
        raise _Unique
    return tuple(field.name for field in dataclasses.fields(kind))


def _require_no_lookups(index: Symbolic) -> None:
    """Indices are shared as they are, so none may hide a load of a buffer."""
    if expr.lookup_values(index.extent if isinstance(index, Var) else index):
        raise _Unique


class _Form:
    """Describes IR with each buffer as its type and its number in order of appearance, so aliasing is kept."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._nodes: dict[Expr, int] = {}

    def of(self, part: Any) -> Hashable:
        kind: Any = type(part)
        if kind is Expr:
            return self._of_expr(part)
        if kind is Buffer:
            return self._of_buffer(part)
        if kind is Strided:
            return kind, self._of_buffer(part.buffer), part.sizes, part.strides, part.offset
        if isinstance(part, _COMPARED_BY_VALUE):
            return kind, part
        if isinstance(part, list | tuple):
            return kind, *map(self.of, part)
        if isinstance(part, dict):
            return kind, *map(self.of, part.items())
        if isinstance(part, float):
            return kind, repr(part)  # which tells 0.0 from -0.0
        if isinstance(part, Symbolic):
            _require_no_lookups(part)
            return part
        return kind, *[self.of(getattr(part, name)) for name in _field_names(kind)]

    def _of_buffer(self, buffer: Buffer) -> Hashable:
        if buffer in self.buffers:
            return Buffer, self.buffers[buffer]
        self.buffers[buffer] = len(self.buffers)
        return Buffer, buffer.dtype, buffer.sizes, buffer.strides, buffer.device, buffer.rounding

    def _of_expr(self, node: Expr) -> Hashable:
        if node in self._nodes:
            return Expr, self._nodes[node]
        self._nodes[node] = len(self._nodes)
        if node.args:
            return node.op, node.dtype, *map(self._of_expr, node.args)
        if node.children:
            raise _Unique
        return node if node.buffer is None else (node.op, self._of_buffer(node.buffer), node.index)


@dataclasses.dataclass
class _Original:
    result: object
    buffers: list[Buffer]
    names: list[str]

    @functools.cached_property
    def recipe(self) -> "_Recipe | None":
        """How to copy the result, or None if it cannot be. Most work is never repeated, so this waits until asked."""
        try:
            return _Recipe(self)
        except _Unique:
            return None


class _Recipe:
    """A straight-line program that copies a result. It rebuilds only the parts that hold a buffer.

    It works on a list of slots. The first have the given buffers, and the next their names.
    """

    def __init__(self, original: _Original) -> None:
        self._slots: list[Any] = [*original.buffers, *original.names]
        self._slot_of = {id(buffer): slot for slot, buffer in enumerate(original.buffers)}
        self._name_slots: dict[str, int] = {}
        for slot, name in enumerate(original.names, len(original.buffers)):
            self._name_slots.setdefault(name, slot)
        self._changing = set(range(len(self._slots)))
        self._program: list[tuple[int, Callable[..., object], list[int]]] = []
        self._result = self._add(original.result)

    def copy(self, buffers: list[Buffer], names: list[str]) -> Any:
        slots = [*buffers, *names, *self._slots[len(buffers) + len(names) :]]
        for slot, make, operands in self._program:
            slots[slot] = make(*[slots[each] for each in operands])
        return slots[self._result]

    def _add(self, part: Any) -> int:
        """The slot in which a copy of `part` will be."""
        if id(part) not in self._slot_of:
            make, operands = self._taken_apart(part)
            slot = self._slot_of[id(part)] = len(self._slots)
            self._slots.append(part)  # which also keeps its id from being used again
            if isinstance(part, Buffer) or not self._changing.isdisjoint(operands):
                self._changing.add(slot)
                self._program.append((slot, make, operands))
        return self._slot_of[id(part)]

    def _taken_apart(self, part: Any) -> tuple[Callable[..., object], list[int]]:
        """A function that makes such a part, and the slots of its arguments."""
        if isinstance(part, Buffer):
            return self._new_buffer(part)
        if isinstance(part, Expr):
            if part.children and not part.args:
                raise _Unique
            if part.buffer is not None:
                return part.in_buffer, [self._add(part.buffer)]
            return part.with_args, [*map(self._add, part.args)]
        if isinstance(part, Symbolic):
            _require_no_lookups(part)
        if isinstance(part, (*_COMPARED_BY_VALUE, float, Symbolic)):
            return lambda: part, []
        if type(part) is tuple:
            return lambda *items: items, [*map(self._add, part)]
        kind: Any = type(part)
        names = _field_names(kind)
        fields = [self._add(getattr(part, name)) for name in names]
        return lambda *values: kind(**dict(zip(names, values, strict=True))), fields

    def _new_buffer(self, buffer: Buffer) -> tuple[Callable[..., object], list[int]]:
        facts = {name: getattr(buffer, name) for name in _field_names(Buffer) if name != "name"}
        stem = buffer.name.rpartition(".")[0]
        while stem and stem not in self._name_slots:
            stem = stem.rpartition(".")[0]
        if not stem:
            return lambda: Buffer(buffer.name, **facts), []
        suffix = buffer.name.removeprefix(stem)
        return lambda name: Buffer(name + suffix, **facts), [self._name_slots[stem]]
