"""The nesting of a program's arguments and results."""

from __future__ import annotations

import collections
import dataclasses
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fusewright.support import torch_private
from fusewright.support.errors import ArchiveError, ArgumentError

Build = Callable[[list[Any]], Any]


class Fields(dict[Any, Any]):
    """Stands in for an object whose class is not at hand. Like one, it answers to attributes and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no {name}, but only {', '.join(map(str, self))}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if is_position else super().__getitem__(key)


# Or else pytrees would take it for a leaf, as they do any subclass of dict.
torch_private.register_pytree_node(
    Fields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda parts, keys: Fields(zip(keys, parts, strict=True)),
)


@dataclass(eq=False)
class Tree:
    """One node of the nesting. An object is a named tuple, a dataclass, or of a class registered with pytrees.

    Unless it `may_import`, its class is looked for only in the modules that the process has imported. A mapping
    `is_ordered` if the model can tell in which order its keys come.
    """

    kind: Literal["leaf", "tuple", "list", "dict", "object"] = "leaf"
    children: Sequence[Tree] = ()
    keys: Sequence[Any] = ()
    class_name: str = ""
    context: Any = None
    _class: type | None = field(default=None, repr=False)
    _build: Build | None = field(default=None, repr=False)
    may_import: bool = True
    is_ordered: bool = False

    def paths(self, root: str) -> Iterator[str]:
        """How each leaf is spelt in Python."""
        if self.kind == "leaf":
            yield root
        for number, child in enumerate(self.children):
            yield from child.paths(self._path(root, number))

    @property
    def is_named_tuple(self) -> bool:
        cls = self._find_class()
        return cls is not None and issubclass(cls, tuple)

    def _find_class(self) -> type | None:
        if self.kind != "object":
            return None
        return self._class or _class_named(self.class_name, may_import=self.may_import)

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
        if self.is_ordered:
            check_order(path, self.keys, list(value))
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
        keys = self.keys
        cls = self._find_class()
        node = torch_private.pytree_nodes.get(cls)
        if node is not None and (self.may_import or _only_names(self.context, {*keys})):
            return lambda parts: node.unflatten_fn(parts, self.context)
        if cls is not None and (self.may_import or _only_holds(cls, keys)):
            if issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(keys):
                return lambda parts: tuple.__new__(cls, parts)
            if dataclasses.is_dataclass(cls) and {each.name for each in dataclasses.fields(cls)} >= {*keys}:
                return lambda parts: _dataclass_of(cls, keys, parts)
        mapping = Fields if self.kind == "object" else dict
        return lambda parts: mapping(zip(keys, parts, strict=True))


def check_order(what: str, expected: Sequence[Any], found: list[Any]) -> None:
    if found != list(expected):
        raise ArgumentError(
            f"the model iterates over {what}, so the keys must come in the example's order, {list(expected)}, "
            f"but got {found}"
        )


def _only_names(context: object, keys: Collection[Any]) -> bool:
    """Whether a pytree context does no more than name fields. Some libraries import and call what a richer one says."""
    if isinstance(context, list | tuple):
        return all(_only_names(each, keys) for each in context)
    if isinstance(context, str):
        return context.isidentifier() or context in keys
    return context is None or isinstance(context, int)


def _only_holds(cls: type, names: Sequence[Any]) -> bool:
    """Whether an object of the class can be given these fields, and be dropped, without any of its code running."""
    if hasattr(cls, "__del__"):
        return False
    if issubclass(cls, tuple):
        return True
    attributes = (type(inspect.getattr_static(cls, str(name), None)) for name in names)
    return all(each is types.MemberDescriptorType or not hasattr(each, "__set__") for each in attributes)


def _dataclass_of(cls: type, names: Sequence[str], parts: Sequence[Any]) -> Any:
    """Makes an instance without `__post_init__`, since the parts are what that already made of them."""
    made: Any = object.__new__(cls)
    for name, part in zip(names, parts, strict=True):
        object.__setattr__(made, name, part)
    return made


def _class_named(name: str, *, may_import: bool) -> type | None:
    module, _, path = name.partition(":")
    try:
        # Importing a package's `__main__` would run it.
        found: Any = importlib.import_module(module) if may_import and "__main__" not in module else sys.modules[module]
        for attribute in path.split("."):
            # A lazy module imports whatever it is asked for in the usual way.
            found = getattr(found, attribute) if may_import else inspect.getattr_static(found, attribute)
    except Exception:
        return None
    return found if issubclass(type(found), type) else None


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
    """How a value nests. Its leaves are appended to `leaves`."""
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
