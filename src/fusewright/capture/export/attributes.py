"""What a model keeps in Python objects. Export drops assignments to it, and lets some updates reach the real thing."""

import contextlib
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from fusewright.support import torch_private

_ABSENT = object()
_MODULE_TABLES = ("_buffers", "_parameters", "_modules")
_MODULE_BOOKKEEPING = {*vars(torch.nn.Module())} - {*_MODULE_TABLES}
Holder = dict[Any, Any] | list[Any]


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)


def _entries(holder: Holder) -> dict[Any, Any]:
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


def _named_by(function: Any) -> dict[str, Any]:
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            named[name] = cell.cell_contents
    return named


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in {"torch", "fusewright", *sys.stdlib_module_names} - {"__main__"}


class Attributes:
    """The attributes, dicts and lists that can be reached from a model, as they are now."""

    def __init__(self, model: object) -> None:
        self._holders: list[tuple[str, Holder, Holder, bool]] = []
        self._tensors: list[torch.Tensor] = []
        seen, pending = set[int](), [("self" if isinstance(model, torch.nn.Module) else "", model)]
        while pending:
            path, value = pending.pop()
            if isinstance(value, torch.Tensor):
                self._tensors.append(value)
            elif not isinstance(value, str | int | float | None) and id(value) not in seen:
                seen.add(id(value))
                pending += self._visit(path, value)

    def _visit(self, path: str, value: Any) -> list[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, dict | list):
            self._holders.append((f"{path}[{{!r}}]", value, _shallow_copy(value), False))
            return [(f"{path}[{key!r}]", each) for key, each in _entries(value).items()]
        if issubclass(kind, tuple):
            return [(f"{path}[{at}]", each) for at, each in enumerate(value)]
        if inspect.ismethod(value):
            return [("self", value.__self__)]
        if kind is functools.partial:
            return [(path, each) for each in (value.func, *value.args, *value.keywords.values())]
        if inspect.isfunction(value):
            # What the functions in a module's attributes name is mostly library code.
            return [] if "." in path or _is_library(value.__module__) else list(_named_by(value).items())
        is_module = issubclass(kind, torch.nn.Module)
        is_object = kind is SimpleNamespace or not (issubclass(kind, type | type(sys)) or _is_library(kind.__module__))
        if not (is_module or is_object) or not isinstance(own := getattr(value, "__dict__", None), dict):
            return []
        tables = [own, *(own[name] for name in _MODULE_TABLES if is_module and isinstance(own.get(name), dict))]
        self._holders += [(f"{path or 'self'}.{{}}", table, dict(table), is_module) for table in tables]
        skipped = {*_MODULE_BOOKKEEPING, *_MODULE_TABLES} if is_module else ()
        named = [(name, each) for table in tables for name, each in table.items() if name not in skipped]
        return [(f"{path or 'self'}.{name}", each) for name, each in named]

    def _changed(self) -> Iterator[tuple[str, Holder, Holder, list[tuple[Any, Any, Any]]]]:
        """Whatever has nothing to do with modules or tensors is left alone: another thread may be changing it."""
        for form, holder, original, is_module in self._holders:
            old, new = _entries(original), _entries(holder)
            pairs = ((key, old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new)
            changes = [(key, before, after) for key, before, after in pairs if before is not after]
            if changes and (is_module or any(True for _ in tensors_in([*old.values(), *new.values()]))):
                yield form, holder, original, changes

    def write_in_place(self, read: Collection[int], results: list[Any], arguments: Sequence[Any]) -> list[str]:
        """Turns assignments to tensors that were `read` into updates of them. Names the changes that are not such."""
        changes = [
            (form.replace("{!r}", repr(key)).replace("{}", str(key)), before, after)
            for form, _, _, found in self._changed()
            for key, before, after in found
        ]
        read = {*read, *map(id, tensors_in([results, [after for *_, after in changes]]))}
        holders, updates, lost = Counter(map(id, self._tensors)), list[tuple[Any, Any]](), list[str]()
        for name, before, after in changes:
            for old, new in _paired(before, after):
                if id(old) in read and holders[id(old)] == 1 and _fits(old, new):
                    updates.append((old, new.clone()))
                else:
                    lost.append(name)
        for at, result in enumerate(results if updates else ()):
            # It may be a view of a value that is about to be overwritten.
            if isinstance(result, torch.Tensor) and not any(result is each for each in arguments):
                results[at] = result.clone()
        for old, new in updates:
            old.copy_(new)
        return list(dict.fromkeys(lost))

    def restore(self) -> None:
        for _, holder, original, _ in self._changed():
            if isinstance(holder, list):
                holder[:] = original
                continue
            for key in holder.keys() - original:
                del holder[key]
            holder.update(original)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes assignments, and updates of any tensor but a parameter."""
        distinct = {id(each): each for each in self._tensors if type(each) is torch.Tensor and not each.is_inference()}
        saved = [(each, torch_private.version(each), each.detach().clone()) for each in distinct.values()]
        try:
            yield
        finally:
            self.restore()
            with torch.no_grad():
                for tensor, version, values in saved:
                    if tensor.shape == values.shape and _has_changed(tensor, version, values):
                        tensor.copy_(values)


def _has_changed(tensor: torch.Tensor, version: int, values: torch.Tensor) -> bool:
    """PyTorch does not count batch norm's update of its statistics, which are plain vectors."""
    if torch_private.version(tensor) != version:
        return True
    is_plain = tensor.layout == torch.strided and tensor.stride() == (1,) and not tensor.is_meta
    return is_plain and tensor.is_floating_point() and tensor.itemsize > 1 and not torch.equal(tensor, values)


def _shallow_copy(holder: Holder) -> Holder:
    return dict(holder) if isinstance(holder, dict) else list(holder)


def _paired(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _paired(*pair)
    elif old is not new:
        yield old, new


def _fits(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or isinstance(old, torch.nn.Parameter):
        return False
    # By their text, since comparing symbolic sizes would add a guard.
    return (str(old.shape), old.dtype, old.device) == (str(new.shape), new.dtype, new.device)
