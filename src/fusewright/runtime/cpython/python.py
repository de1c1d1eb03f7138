"""Emits the making and calling of Python objects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusewright.host.emit.records import Record
from fusewright.ir.algebra.index import Index, Symbolic
from fusewright.ir.program import leaves
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BOOL, I64, PTR, Value


def _dictionary(keys: Sequence[object], values: Sequence[object]) -> dict[object, object]:
    return dict(zip(keys, values, strict=True))


class PythonObjects:
    """Emits code that makes, calls and releases Python objects.

    Every object that the code makes is put in a slot at once, so that the entry point frees it after an error.
    """

    def __init__(
        self, builder: Builder, bound: Value, slots: Value, taken: int, size: Callable[[Index], Value]
    ) -> None:
        self._builder = builder
        self._bound = Record(bound)
        self._slots = Record(slots)
        self._size = size
        self.bound: list[object] = []
        self.slot_count = taken
        self._numbers: dict[object, int] = {}
        self._free: list[int] = []
        self._temporary: list[int] = []

    def require(self, condition: Value) -> None:
        """Gives up, with Python's error set, unless the condition holds."""
        with self._builder.when(~condition, rarely=True):
            self._builder.leave(self._builder.constant(PTR, 0))

    def bound_object(self, number: int) -> Value:
        return self._bound.address(number)

    def constant(self, value: object) -> Value:
        # By repr, because 1, 1.0 and True are equal.
        is_data = all(isinstance(leaf, int | float | str) for leaf in leaves(value))
        key = repr(value) if is_data else id(value)
        if key not in self._numbers:
            self._numbers[key] = len(self.bound)
            self.bound.append(value)
        return self.bound_object(self._numbers[key])

    def in_slot(self, slot: int) -> Value:
        return self._slots.address(slot)

    def new_slot(self) -> int:
        if self._free:
            return self._free.pop()
        self.slot_count += 1
        return self.slot_count - 1

    def put(self, slot: int, value: Value) -> None:
        """Makes a slot refer to an object, in place of any other."""
        self._builder.call_void("Py_IncRef", value)
        self._builder.call_void("Py_DecRef", self.in_slot(slot))
        self._slots[slot] = value

    def release(self, slot: int) -> None:
        self._builder.call_void("Py_DecRef", self.in_slot(slot))
        self._slots[slot] = 0
        self._free.append(slot)

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Releases, at its end, the objects that were made inside it."""
        outer = self._temporary
        self._temporary = []
        yield
        for slot in self._temporary:
            self.release(slot)
        self._temporary = outer

    def made_by(self, function: str, *arguments: Value) -> Value:
        """The new reference that a C function returns, as a temporary."""
        made = self._builder.call(function, PTR, *arguments)
        self.require(made.ne(0))
        slot = self.new_slot()
        self._temporary.append(slot)
        self._slots[slot] = made
        return made

    def call(self, function: object, *arguments: object, keywords: dict[str, object] | None = None) -> Value:
        named = self.build(keywords) if keywords else self._builder.constant(PTR, 0)
        return self.made_by("PyObject_Call", self.constant(function), self.build(arguments), named)

    def integer_from(self, function: object, first: Value, second: object) -> Value:
        place = self._builder.stack(I64, 1)
        operands = self.constant(function), first, self.constant(second), place
        self.require(self._builder.call("integer_from", BOOL, *operands))
        return self._builder.load(I64, place)

    def build(self, tree: object, *, is_fresh: bool = False) -> Value:
        """An object from a tree of objects, integer values, indices and constants."""
        builder = self._builder
        if isinstance(tree, Symbolic):
            tree = self._size(tree)
        if isinstance(tree, Value):
            return tree if tree.type == PTR else self.made_by("PyLong_FromLongLong", tree)
        # Whoever receives a list may change it, and so must get a new one.
        is_fixed = not is_fresh and not any(isinstance(leaf, Value | Symbolic) for leaf in leaves(tree))
        if is_fixed or not isinstance(tree, list | tuple | dict):
            return self.constant(tree)
        if isinstance(tree, dict):
            return self.call(_dictionary, tuple(tree), tuple(tree.values()))
        are_integers = all(type(each) is int or isinstance(each, Symbolic) for each in tree)
        items = [self._size(each) if are_integers else self.build(each, is_fresh=is_fresh) for each in tree]
        words = Record.on_stack(builder, items).pointer
        helper = "new_list" if isinstance(tree, list) else "new_tuple"
        return self.made_by(helper, builder.integer(len(items)), words, builder.constant(BOOL, are_integers))
