"""The places in which Python keeps values, behind one interface: what they hold, and how to put that back."""

import collections
import contextlib
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

ABSENT: Any = object()


class Holder:
    """A dict, with the `original` entries that it was found with. If it `is_own`, no other thread changes it."""

    def __init__(self, path: str, owner: Any, *, is_own: bool) -> None:
        self.path = path
        self.owner = owner
        self.is_own = is_own
        self.original = self.entries()

    def entries(self) -> dict[Any, Any]:
        # A subclass may make a new value at each look-up, as transformers' table of activations does.
        return dict(dict.items(self.owner))

    def name_of(self, key: Any) -> str:
        return f"{self.path}[{key!r}]"

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.owner[key]
        else:
            self.owner[key] = value

    def changes(self) -> dict[Any, tuple[Any, Any]]:
        """The old and new value of each entry that is no longer the same object."""
        now = self.entries()
        pairs = {key: (self.original.get(key, ABSENT), now.get(key, ABSENT)) for key in self.original | now}
        return {key: (old, new) for key, (old, new) in pairs.items() if old is not new}

    def restore(self, keys: Collection[Any]) -> None:
        for key in keys:
            self.put(key, self.original.get(key, ABSENT))


class Items(Holder):
    """A list or a deque."""

    def entries(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    def restore(self, keys: Collection[Any]) -> None:
        if len(self.owner) == len(self.original):
            super().restore(keys)
        elif keys:
            self.owner.clear()
            self.owner.extend(self.original.values())


class Contents(Holder):
    """A set, an array or a bytearray, whose one entry is a copy of all that it holds."""

    def entries(self) -> dict[Any, Any]:
        return {None: tuple(self.owner) if isinstance(self.owner, set) else self.owner.copy()}

    def name_of(self, key: Any) -> str:
        return self.path

    def put(self, key: Any, value: Any) -> None:
        if isinstance(self.owner, set):
            self.owner.clear()
            self.owner.update(value)
        else:
            self.owner[... if isinstance(self.owner, np.ndarray) else slice(None)] = value

    def changes(self) -> dict[Any, tuple[Any, Any]]:
        old = self.original[None]
        if isinstance(self.owner, set):
            is_same = {*map(id, old)} == {*map(id, self.owner)}
        else:
            is_same = np.asarray(old).tobytes() == np.asarray(self.owner).tobytes()
        return {} if is_same else {None: (old, self.entries()[None])}


class Attributes(Holder):
    """An object's `__dict__`."""

    def name_of(self, key: Any) -> str:
        return f"{self.path}.{key}"


class ModuleAttributes(Attributes):
    """The `__dict__` of an `nn.Module`, or one of its tables."""


class Named(Attributes):
    """Some attributes of a class or of a Python module, or an object's slots."""

    def __init__(self, path: str, owner: Any, names: Collection[str]) -> None:
        self._names = names
        super().__init__(path, owner, is_own=True)

    def entries(self) -> dict[Any, Any]:
        if isinstance(self.owner, type | types.ModuleType):
            own = vars(self.owner)
            return {name: own[name] for name in self._names if name in own}
        found = {name: getattr(self.owner, name, ABSENT) for name in self._names}
        return {name: value for name, value in found.items() if value is not ABSENT}

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            delattr(self.owner, key)
        else:
            setattr(self.owner, key, value)


class Globals(Holder):
    """The global variables that some code assigns to."""

    def __init__(self, variables: dict[str, Any], names: Collection[str]) -> None:
        self._names = names
        super().__init__("", variables, is_own=True)

    def entries(self) -> dict[Any, Any]:
        return {name: self.owner[name] for name in self._names if name in self.owner}

    def name_of(self, key: Any) -> str:
        return str(key)


class Cells(Holder):
    """The variables that a function closes over, by name."""

    def __init__(self, cells: Mapping[str, types.CellType]) -> None:
        super().__init__("", cells, is_own=True)

    def entries(self) -> dict[Any, Any]:
        found = {}
        for name, cell in self.owner.items():
            with contextlib.suppress(ValueError):  # it is empty
                found[name] = cell.cell_contents
        return found

    def name_of(self, key: Any) -> str:
        return str(key)

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.owner[key].cell_contents
        else:
            self.owner[key].cell_contents = value


SEQUENCES = (list, collections.deque)
CONTENTS = (set, np.ndarray, bytearray)
