"""The nesting of a program's arguments and results."""

from __future__ import annotations

import collections
import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fusewright.support import torch_private
from fusewright.support.errors import ArchiveError, ArgumentError

Build = Callable[[list[Any]], Any]


@dataclass(eq=False)
class Tree:
    """An object is a named tuple, a dataclass, or of a class that is registered with PyTorch's pytrees."""

    kind: Literal["leaf", "tuple", "list", "dict", "object"] = "leaf"
    children: Sequence[Tree] = ()
    keys: Sequence[Any] = ()
    class_name: str = ""
    context: Any = None
    _class: type | None = field(default=None, repr=False)
    _build: Build | None = field(default=None, repr=False)

    def paths(self, root: str) -> Iterator[str]:
        """How each leaf is spelt in Python."""
        if self.kind == "leaf":
            yield root
        for number, child in enumerate(self.children):
            yield from child.paths(self._path(root, number))

    @property
    def is_named_tuple(self) -> bool:
        cls = self._class or _find_class(self.class_name) if self.kind == "object" else None
        return cls is not None and issubclass(cls, tuple)

    def _path(self, root: str, number: int) -> str:
        key = self.keys[number] if self.keys else number
        return f"{root}.{key}" if self.kind == "object" and isinstance(key, str) else f"{root}[{key!r}]"

    def flatten(self, value: Any, path: str, leaves: list[Any]) -> None:
        if self.kind == "leaf":
            leaves.append(value)
            return
        for number, (child, part) in enumerate(zip(self.children, self._parts(value, path), strict=True)):
            if child.kind == "leaf":
                leaves.append(part)
            else:
                child.flatten(part, self._path(path, number), leaves)

    def _parts(self, value: Any, path: str) -> Sequence[Any]:
        if self.kind in ("tuple", "list"):
            if not isinstance(value, tuple | list) or len(value) != len(self.children):
                came = f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
                raise ArgumentError(f"{path} must be a {self.kind} of {len(self.children)} items, but got {came}")
            return value
        if not isinstance(value, Mapping) and self.kind == "object" and (found := _opened(value)) is not None:
            value = dict(zip(found[0].keys, found[1], strict=True))
        if not isinstance(value, Mapping) or len(value) != len(self.keys) or any(key not in value for key in self.keys):
            came = str(list(value)) if isinstance(value, Mapping) else type(value).__name__
            wanted = self.class_name.partition(":")[2] or "dict"
            raise ArgumentError(f"{path} must be a {wanted} with {list(self.keys)}, but got {came}")
        return [value[key] for key in self.keys]

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        # A class is looked up only now, since importing its module may take far longer than loading.
        self._build = self._build or self._builder()
        parts = [child.unflatten(leaves) for child in self.children]
        try:
            return self._build(parts)
        except Exception as error:
            if self._class is not None:
                raise
            raise ArchiveError(
                f"cannot make the archive's {self.class_name} from {list(self.keys)}: {error}"
            ) from error

    def _builder(self) -> Build:
        if self.kind in ("tuple", "list"):
            return tuple if self.kind == "tuple" else list
        keys, context = self.keys, self.context
        cls = self._class or _find_class(self.class_name) if self.kind == "object" else None
        if (node := torch_private.pytree_nodes.get(cls)) is not None:
            return lambda parts: node.unflatten_fn(parts, context)
        if cls is not None and getattr(cls, "_fields", None) == tuple(keys):
            return lambda parts: cls(*parts)
        if (
            cls is not None
            and dataclasses.is_dataclass(cls)
            and {each.name for each in dataclasses.fields(cls)} >= {*keys}
        ):
            return lambda parts: _dataclass_of(cls, keys, parts)
        return lambda parts: dict(zip(keys, parts, strict=True))


def _dataclass_of(cls: type, names: Sequence[str], parts: Sequence[Any]) -> Any:
    """Its fields hold what `__post_init__` already made of them, so that must not run again."""
    made: Any = object.__new__(cls)
    for name, part in zip(names, parts, strict=True):
        object.__setattr__(made, name, part)
    return made


def _find_class(name: str) -> type | None:
    module, _, path = name.partition(":")
    try:
        # Importing a package's `__main__` would run it.
        found: Any = sys.modules[module] if "__main__" in module else importlib.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except Exception:
        return None
    return found if isinstance(found, type) else None


def _node(cls: type, context: Any, count: int) -> Tree:
    """A tree, as yet without children, for what pytrees call a type and its context."""
    if cls in (tuple, list):
        return Tree("tuple" if cls is tuple else "list")
    if cls in (dict, collections.defaultdict):
        return Tree("dict", keys=context if cls is dict else context[1])
    spellings = [context, context[0] if isinstance(context, list) and context else None]
    spellings += [getattr(cls, name, None) for name in ("_fields", "__match_args__")]
    names = (each for each in spellings if isinstance(each, list | tuple) and len(each) == count)
    keys = next((each for each in names if all(isinstance(key, str | int) for key in each)), range(count))
    return Tree("object", (), list(keys), f"{cls.__module__}:{cls.__qualname__}", context, cls)


def _opened(value: Any) -> tuple[Tree, list[Any]] | None:
    """The outermost node of a value and its parts, or None for a leaf."""
    cls = type(value)
    if (node := torch_private.pytree_nodes.get(cls)) is not None:
        parts, context = node.flatten_fn(value)
        return _node(cls, context, len(parts)), list(parts)
    if isinstance(value, tuple):
        return _node(cls if hasattr(cls, "_fields") else tuple, None, len(value)), list(value)
    if dataclasses.is_dataclass(cls):
        names = [each.name for each in dataclasses.fields(cls)]
        return _node(cls, names, len(names)), [getattr(value, name) for name in names]
    return None


def tree_of(value: Any, leaves: list[Any]) -> Tree:
    """Also appends the value's leaves to `leaves`."""
    if (found := _opened(value)) is None:
        leaves.append(value)
        return Tree()
    return dataclasses.replace(found[0], children=[tree_of(part, leaves) for part in found[1]])


def tree_of_spec(spec: Any) -> Tree:
    if spec.is_leaf():
        return Tree()
    children = [tree_of_spec(spec.child(number)) for number in range(spec.num_children)]
    cls, context = (spec.context, None) if spec.type is collections.namedtuple else (spec.type, spec.context)
    return dataclasses.replace(_node(cls, context, len(children)), children=children)
