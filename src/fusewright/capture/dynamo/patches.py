"""Describes the functions of PyTorch's that tracing will run for a graph, since a program may have replaced any.

Dynamo's graph names `F.multi_head_attention_forward`, but not the `F.softmax` that this calls, nor the `torch.exp` in a
decomposition. So the graph's own functions are followed through the names in their code, and every function that has
an operator's name is looked at too. One that is not PyTorch's may depend on anything, so it has no description.
"""

import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fusewright.support import torch_dispatcher, torch_private

_TORCH_FILES = torch.__path__[0] + os.sep
_LITERALS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.layout, torch.memory_format)
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_CACHED_FUNCTION = type(functools.cache(id))
_PUBLIC_OPERATORS = (torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft)


class Undescribed(Exception):
    """Tracing depends on something that no description would cover."""


def describe_functions(functions: Iterable[Any]) -> str:
    """A digest of these functions of a graph's, of all that they may call, and of what decompositions may."""
    description = _Description()
    for function in functions:
        description.add(function, is_followed=True)
    for namespace in _PUBLIC_OPERATORS:
        for name, value in _operators_in(namespace):
            description.add_name(name, value, is_followed=False)
    # These fill up as modules are imported, so their contents would differ between processes that trace alike.
    unlisted = _Description()
    helpers = (each for module in torch_dispatcher.decomposition_modules() for each in vars(module).values())
    for function in (*helpers, *torch_dispatcher.tracing_kernels()):
        if isinstance(function, types.FunctionType):
            unlisted.add(function, is_followed=False)
    return hashlib.sha256(repr(description.parts).encode()).hexdigest()


def _operators_in(namespace: Any) -> Iterator[tuple[str, Any]]:
    """What is kept under the name of an ATen operator, or of a Python one."""
    names = _operator_names()
    return iter(sorted(item for item in vars(namespace).items() if item[0] in names))


@functools.cache
def _operator_names() -> frozenset[str]:
    arithmetic = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
    others = "neg pos abs invert eq ne lt le gt ge getitem setitem"
    special = [f"__{side}{name}__" for name in arithmetic.split() for side in ("", "r", "i")]
    special += [f"__{name}__" for name in others.split()]
    aten = [name.removeprefix("aten::").partition(".")[0] for name in torch_dispatcher.operator_names()]
    without_prefix = [name.partition("_")[2] for name in aten if name.startswith(("linalg_", "special_", "fft_"))]
    return frozenset([*special, *aten, *without_prefix])


class _Description:
    def __init__(self) -> None:
        self.parts: list[object] = []
        self._followed: set[int] = set()

    def add_name(self, name: str, value: Any, *, is_followed: bool) -> None:
        self.parts.append(name)
        self.add(value, is_followed=is_followed)

    def add(self, value: Any, *, is_followed: bool) -> None:
        if type(value) in _LITERALS:
            self.parts.append(value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value, is_followed=is_followed)
        elif isinstance(value, _CACHED_FUNCTION):
            self.add(value.__wrapped__, is_followed=is_followed)
        elif isinstance(value, (*_BUILTINS, type)):
            home = getattr(value, "__objclass__", value).__module__ or "torch"
            self.parts.append((_known_module(home), value.__qualname__))
        elif isinstance(value, torch_private.OpOverload | torch_private.OpOverloadPacket):
            if not str(value).startswith(("aten.", "prims.")):
                raise Undescribed
            self.parts.append(str(value))
        elif isinstance(value, types.ModuleType):
            self.parts.append(value.__name__)
        elif type(value) in (tuple, list):
            for each in value:
                self.add(each, is_followed=is_followed)
        elif type(value) is dict and all(type(each) in _LITERALS for item in value.items() for each in item):
            self.parts.append(value)
        elif callable(value) and not torch_dispatcher.is_own_callable_object(value):
            raise Undescribed
        else:
            self.parts.append(type(value).__qualname__)

    def _add_function(self, function: types.FunctionType, *, is_followed: bool) -> None:
        # A wrapper has the module of what it wraps, and the globals of the module that it was written in.
        written_in = _known_module(function.__globals__.get("__name__", ""))
        _known_module(function.__module__ or written_in)
        code = function.__code__
        if written_in.startswith("torch") and not code.co_filename.startswith(_TORCH_FILES):
            raise Undescribed
        self.parts.append((written_in, function.__name__, code.co_firstlineno))
        if is_followed and id(function) not in self._followed:
            self._followed.add(id(function))
            self._follow(function, written_in)

    def _follow(self, function: types.FunctionType, written_in: str) -> None:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        self.add([*held, function.__defaults__, sorted((function.__kwdefaults__ or {}).items())], is_followed=True)
        if not torch_dispatcher.computes_in_python(written_in):
            return
        codes = list(_with_nested(function.__code__))
        for code in codes:
            self.parts.append(code.co_code)
            self.add(code.co_consts, is_followed=False)
        # The code does not say which name is an attribute of which, so each is tried on each module and on a tensor.
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        namespaces = [function.__globals__, vars(torch.Tensor)]
        for namespace in namespaces:
            for name in filter(namespace.__contains__, names):
                value = namespace[name]
                if not isinstance(value, types.ModuleType):
                    self.add_name(name, value, is_followed=True)
                elif not any(vars(value) is each for each in namespaces):
                    namespaces.append(vars(value))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _known_module(name: str) -> str:
    package = name.partition(".")[0]
    if package not in ("torch", "numpy", "typing_extensions") and package not in sys.stdlib_module_names:
        raise Undescribed
    return name
