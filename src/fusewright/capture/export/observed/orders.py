"""Finds the dicts among a model's arguments in which it can tell the order of the keys.

The model is traced again, with each dict reversed and made to notice iteration. One that is never iterated over is
free. So are the others, if every order is traced and gives the same graph.
"""

import collections
import contextlib
import dis
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusewright.capture.export.equivalence import same_graph
from fusewright.capture.export.export import Call, Trace, export, signature_of
from fusewright.support import torch_private

# A dict is known by the positions that lead to it in the pair of `args` and `kwargs`.
Path = tuple[int, ...]
KEYWORDS: Path = (1,)
_ITERATING = ("__iter__", "__reversed__", "keys", "values", "items", "popitem", "copy", "__repr__", "__or__")
# Every order is traced only while that makes no more nodes than this in all.
_MOST_NODES = 2000


def _noticing(base: Any) -> type:
    """A kind of dict that calls its own `notice` when its order may show."""

    def wrapped(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            vars(self).get("notice", bool)()
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type(base.__name__, (base,), {name: wrapped(name) for name in _ITERATING})


_NOTICING = {base: _noticing(base) for base in (dict, collections.OrderedDict)}


def _rebuilt(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The value with each mapping in it changed, from the inside out."""
    parts, spec = torch_private.tree_flatten(value, is_leaf=lambda each: each is not value)
    if spec.is_leaf():
        return value
    value = spec.unflatten([_rebuilt(part, change, (*path, at)) for at, part in enumerate(parts)])
    return change(path, value) if isinstance(value, Mapping) else value


def _only_looks_up_keywords(model: Any) -> bool:
    """Whether its code uses `**kwargs` only as `kwargs["name"]`, or by `get` and `pop`. That dict cannot be watched."""
    is_module = isinstance(model, torch.nn.Module)
    code = getattr(model.forward if is_module else model, "__code__", None)
    if code is None or not code.co_flags & inspect.CO_VARKEYWORDS or (is_module and torch_private.has_hooks(model)):
        return False
    name = inspect.getargs(code).varkw
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        is_variable = "FAST" in step.opname or step.opcode in dis.hasfree
        if is_variable and name in (step.argval if isinstance(step.argval, tuple) else [step.argval]):
            first, second = [*steps[at + 1 : at + 3], step, step][:2]
            is_subscript = first.opname == "LOAD_CONST" and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]")
            is_lookup = first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval in ("get", "pop")
            if step.opname not in ("LOAD_FAST", "LOAD_FAST_BORROW") or not (is_subscript or is_lookup):
                return False
    return "locals" not in code.co_names


def _free_keys(trace: Trace) -> dict[Path, list[Any]]:
    """The keys whose order a call may change, for each mapping that has several."""
    request = trace.request
    found: dict[Path, list[Any]] = {}

    def note(path: Path, mapping: Any) -> Any:
        found[path] = list(mapping)
        return mapping

    args, kwargs = request.nest(request.args) if request.nest else (request.args, request.kwargs)
    _rebuilt((tuple(args), dict(kwargs)), note)
    named = signature_of(request.model).parameters
    found[KEYWORDS] = [key for key in kwargs if key not in named or named[key].kind is inspect.Parameter.VAR_KEYWORD]
    if _only_looks_up_keywords(request.model):
        del found[KEYWORDS]
    return {path: keys for path, keys in found.items() if len(keys) > 1}


def _is_same_in(trace: Trace, orders: Mapping[Path, Sequence[Any]], iterated: set[Path] | None = None) -> bool:
    """Whether these orders give the same graph. The dicts that are iterated over are added to `iterated`."""

    def reordered(path: Path, mapping: Any) -> Any:
        if path not in orders:
            return mapping
        items = [(key, mapping[key]) for key in dict.fromkeys([*orders[path], *mapping])]
        if iterated is not None and (path == KEYWORDS or type(mapping) not in _NOTICING):
            iterated.add(path)
        elif iterated is not None:
            watched = _NOTICING[type(mapping)](items)
            watched.notice = lambda: iterated.add(path)
            return watched
        mapping.clear()
        mapping.update(items)
        return mapping

    def rearrange(call: Call) -> Any:
        return _rebuilt((tuple(call[0]), dict(call[1])), reordered)

    with contextlib.suppress(Exception):
        return same_graph(trace, export(replace(trace.request, rearrange=rearrange)))
    return False


def _other_orders(keys: Mapping[Path, Sequence[Any]]) -> Iterator[dict[Path, Sequence[Any]]]:
    every = itertools.product(*map(itertools.permutations, keys.values()))
    return (dict(zip(keys, orders, strict=True)) for orders in itertools.islice(every, 1, None))


def ordered_mappings(trace: Trace) -> dict[Path, list[Any]]:
    """The keys of each mapping whose order must be the example's. For `KEYWORDS` they are those of `**kwargs`."""
    keys = _free_keys(trace)
    if not keys:
        return {}
    iterated: set[Path] = set()
    is_same = _is_same_in(trace, {path: each[::-1] for path, each in keys.items()}, iterated)
    suspects = {path: keys[path] for path in iterated}
    if not is_same:
        # With the suspects left alone, the others may still be free. If not, the model tells our dicts from plain ones.
        others = {path: each[::-1] for path, each in keys.items() if path not in iterated}
        newly: set[Path] = set()
        if others and (not _is_same_in(trace, others, newly) or newly):
            suspects = keys
    orders = math.prod(math.factorial(min(len(each), 20)) for each in suspects.values())
    is_cheap = orders == 2 or orders * len(trace.program.graph.nodes) <= _MOST_NODES
    if is_cheap and all(_is_same_in(trace, each) for each in _other_orders(suspects)):
        return {}
    return suspects
