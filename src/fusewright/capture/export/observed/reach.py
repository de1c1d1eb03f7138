"""Finds all the Python state that a model can reach: through its attributes, and through the code that it runs."""

import contextlib
import dis
import functools
import gc
import inspect
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from fusewright.capture.export.observed.holders import (
    CONTENTS,
    SEQUENCES,
    Attributes,
    Cells,
    Contents,
    Globals,
    Holder,
    Items,
    ModuleAttributes,
    Named,
)
from fusewright.capture.export.observed.randomness import GENERATORS, Randomness
from fusewright.support import torch_private

_MODULE_TABLES = ("_buffers", "_parameters", "_modules")
_MODULE_BOOKKEEPING = {*vars(torch.nn.Module())} - {*_MODULE_TABLES}
_LIBRARIES = {"torch", "fusewright", "numpy", "sympy", "mpmath", *sys.stdlib_module_names} - {"__main__"}
_MEMOISED = type(functools.cache(len))

Found = list[tuple[str, Any]]


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1024)
def _assigned(code: types.CodeType, kind: str) -> frozenset[str]:
    """The variables of a kind, "GLOBAL" or "DEREF", that the code or a function inside it assigns to."""
    writes = f"STORE_{kind}", f"DELETE_{kind}"
    inner = (each for each in _with_nested(code) if any(dis.opmap[name] in each.co_code[::2] for name in writes))
    return frozenset(step.argval for each in inner for step in dis.get_instructions(each) if step.opname in writes)


def _is_importing(frame: types.FrameType | None) -> bool:
    """Whether the model has begun an import, whose work is no state of the model's and cannot be undone."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("fusewright."):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


class Reach:
    """Each holder and each tensor is handed to a callback as it is found, before the model can have changed it.

    A variable gets a holder if the code assigns to it, or if it is among the `also_held`.
    """

    def __init__(
        self,
        on_holder: Callable[[Holder], None],
        on_tensor: Callable[[torch.Tensor], None],
        also_held: Collection[str] = (),
    ) -> None:
        self._also_held = frozenset(also_held)
        self._on_holder = on_holder
        self._on_tensor = on_tensor
        self._seen: dict[object, object] = {}  # by id, with the object kept so that its id stays its own
        self._ran: set[types.CodeType] = set()
        self._defined_meanwhile: set[types.CodeType] = set()
        self.mentioned: set[object] = (
            set()
        )  # the names and constants in the code that ran, and the ids of its variables
        self.randomness = Randomness(_is_library)
        self.iterators: dict[str, object] = {}  # by path
        self.memoised: list[Any] = []

    def add(self, path: str, root: Any) -> None:
        pending = [(path, root)]
        while pending:
            path, value = pending.pop()
            if isinstance(value, torch.Tensor):
                self._on_tensor(value)
            elif not isinstance(value, str | int | float | None) and self._is_new(id(value), value):
                pending += self._visit(path, value)

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _hold(self, holder: Holder) -> Found:
        self._on_holder(holder)
        return [(holder.name_of(key), value) for key, value in holder.original.items()]

    def _visit(self, path: str, value: Any) -> Found:
        kind = type(value)
        if issubclass(kind, dict):
            # The code that Dynamo writes for a `torch.cond` closes over all the globals, and adds to them.
            return [] if "__builtins__" in value else self._hold(Holder(path, value, is_own=False))
        if issubclass(kind, SEQUENCES):
            return self._hold(Items(path, value, is_own=False))
        if issubclass(kind, tuple):
            return [(f"{path}[{at}]", each) for at, each in enumerate(value)]
        if issubclass(kind, CONTENTS):
            # What cannot be written need not be copied, and a mapped file may be far too large for that.
            is_fixed = isinstance(value, np.memmap) or (isinstance(value, np.ndarray) and not value.flags.writeable)
            if not is_fixed:
                self._hold(Contents(path, value, is_own=False))
            return [(path, each) for each in value] if isinstance(value, set) else []
        if issubclass(kind, GENERATORS):
            self.randomness.add(value)
        elif issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
            self.iterators[path] = value
        elif kind is _MEMOISED:
            self.memoised.append(value)
        elif inspect.ismethod(value) or kind is types.BuiltinMethodType or kind is type(np.random.rand):
            return [("self", getattr(value, "__self__", None))]
        elif kind is functools.partial:
            return [(path, each) for each in (value.func, *value.args, *value.keywords.values())]
        elif inspect.isfunction(value):
            return [] if _is_library(value.__module__) else self._visit_function(path, value)
        elif not issubclass(kind, type | types.ModuleType):
            return self._visit_object(path or "self", value)
        return []

    def _visit_function(self, path: str, function: types.FunctionType) -> Found:
        """What its code names is found only if it runs."""
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.mentioned.update(map(id, defaults))
        found = [(f"a default of {function.__name__}", each) for each in defaults]
        found += self._hold(Attributes(path or function.__name__, function.__dict__, is_own=True))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        assigned = _assigned(function.__code__, "DEREF") | self._also_held
        new = {name: cell for name, cell in cells.items() if name in assigned and self._is_new(id(cell), cell)}
        variables = self._hold(Cells(new))
        return found + [(name, value) for name, value in variables if self._is_new((name, id(value)), value)]

    def _visit_object(self, path: str, value: Any) -> Found:
        kind = type(value)
        is_module = issubclass(kind, torch.nn.Module)
        if not (is_module or kind is types.SimpleNamespace) and _is_library(kind.__module__):
            return []
        found: Found = []
        members = (name for cls in kind.__mro__ if "__slots__" in vars(cls) for name in vars(cls))
        if slots := [name for name in members if inspect.ismemberdescriptor(inspect.getattr_static(kind, name))]:
            found += self._hold(Named(path, value, slots))
        if not isinstance(own := getattr(value, "__dict__", None), dict):
            return found
        tables = [own, *(own[name] for name in _MODULE_TABLES if is_module and isinstance(own.get(name), dict))]
        skipped = {f"{path}.{name}" for name in (*_MODULE_BOOKKEEPING, *_MODULE_TABLES) if is_module}
        holder = ModuleAttributes if is_module else Attributes
        for table in tables:
            found += [each for each in self._hold(holder(path, table, is_own=is_module)) if each[0] not in skipped]
        return found

    @contextlib.contextmanager
    def following_calls(self) -> Iterator[None]:
        """Looks at each function as it starts. No walk from the model could tell which ones will run."""
        debugger = sys.gettrace()
        enter = torch.compiler.disable(self._enter)
        note_random = torch.compiler.disable(self.randomness.note_call)

        def on_call(frame: types.FrameType, event: Any, argument: object) -> Any:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package == "random":
                note_random(frame)
            elif package not in _LIBRARIES and (frame.f_code not in self._ran or frame.f_code.co_freevars):
                enter(frame)
            if debugger is None:
                return None
            own_tracer = debugger(frame, event, argument)
            sys.settrace(on_call)  # coverage.py has just put itself back
            return own_tracer

        # Dynamo traces the bodies of `torch.cond`, and would take this for one of their functions.
        torch_private.skip_code(on_call.__code__)
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)

    def _enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if _is_importing(frame):
            return
        # The variables of a function that the model has just defined end with the call.
        if code.co_freevars and code not in self._defined_meanwhile:
            self._add_closure(frame)
        if code in self._ran:
            return
        self._ran.add(code)
        self._defined_meanwhile.update(each for each in _with_nested(code) if each is not code)
        self.mentioned.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
        variables = frame.f_globals
        held = _assigned(code, "GLOBAL") | self._also_held.intersection(code.co_names)
        self._hold(Globals(variables, [name for name in held if self._is_new((id(variables), name), variables)]))
        for name in code.co_names:
            if name in variables and self._is_new((id(variables), name, "value"), variables):
                self.mentioned.add(id(variables[name]))
                self.add(name, variables[name])
            self._add_members(name, variables.get(name), code)
        if code.co_argcount and "." in code.co_qualname:
            receiver = frame.f_locals.get(code.co_varnames[0])
            for cls in (receiver if isinstance(receiver, type) else type(receiver)).__mro__:
                self._add_members(cls.__name__, cls, code)
        if not {"random", "numpy.random"}.isdisjoint(code.co_names):
            self._add_members("random", random, code)

    def _add_closure(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code not in self._ran and not (_assigned(code, "DEREF") | self._also_held).isdisjoint(code.co_freevars):
            # A frame does not lead to its function, which has the cells.
            for function in filter(inspect.isfunction, gc.get_referrers(code)):
                self.add("", function)
        variables = frame.f_locals
        for name in code.co_freevars:
            if (value := variables.get(name)) is not None and self._is_new((name, id(value)), value):
                self.mentioned.add(id(value))
                self.add(name, value)
            self._add_members(name, value, code)

    def _add_members(self, path: str, owner: object, code: types.CodeType) -> None:
        """Holds those attributes of a class or Python module that the code names."""
        if owner is random or owner is np.random:
            self.add("random", (random.getstate, np.random.get_state))
        elif issubclass(type(owner), type | types.ModuleType):
            module = owner.__module__ if isinstance(owner, type) else vars(owner).get("__name__")
            if not _is_library(module):
                names = [name for name in (*code.co_names, code.co_name) if self._is_new((id(owner), name), owner)]
                for name, value in self._hold(Named(path, owner, names)):
                    self.mentioned.add(id(value))
                    self.add(name, value)


@contextlib.contextmanager
def not_following() -> Iterator[None]:
    """Surrounds PyTorch's own work on an op, which is nearly all of a trace's calls."""
    following = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(following)
