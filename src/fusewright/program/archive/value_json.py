"""Operators and their arguments as JSON. Anything but a plain value is an object with one key, which gives its kind."""

import base64
import functools
import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fusewright.program.archive import stored_tensors
from fusewright.support import torch_private
from fusewright.support.errors import ArchiveError

_ARITHMETIC = (
    "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_ lshift rshift getitem"
)
_SYMBOLIC = "sym_not sym_int sym_float sym_ite sym_max sym_min sym_sqrt sym_sum"
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
# Writes or reads a part of a value. It returns NotImplemented for a part that is not its own.
Extension = Callable[[Any], Any]


@functools.cache
def _functions() -> dict[str, Any]:
    """All that a file can have called, apart from operators."""
    known = {f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()}
    known |= {f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log2", "pow")}
    known |= {f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split()}
    return known | {"round": round} | torch_private.traced_functions()


def encode(value: Any, extension: Extension = lambda _: NotImplemented) -> Any:
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if (extended := extension(value)) is not NotImplemented:
        return extended
    match value:
        case list():
            return [encode(each, extension) for each in value]
        case tuple():
            return {"tuple": [encode(each, extension) for each in value]}
        case dict():
            return {"dict": [encode([*item], extension) for item in value.items()]}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step], extension)}
        case float():
            return {"float": repr(float(value))}
        case complex():
            return {"complex": repr(value)}
        case torch.device():
            return {"device": str(value)}
        case torch.Tensor():
            return _encode_tensor(value)
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch_private.OpOverload):
        return {"op": str(value)}
    if isinstance(value, torch_private.HigherOrderOperator):
        return {"op": f"{value.namespace}.{value.name()}"}
    for name, function in _functions().items():
        if function is value:
            return {"function": name}
    raise ArchiveError(f"cannot save a program that uses {value!r}: an archive has no form for {type(value).__name__}")


def _encode_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    def text(stored: torch.Tensor) -> str:
        return base64.b64encode(stored_tensors.to_bytes({"value": stored})).decode()

    stored = stored_tensors.storable(tensor)
    device = str(tensor.device)
    if stored.dtype == tensor.dtype and tensor.is_contiguous():
        return {"tensor": [text(stored), device]}
    memory = stored_tensors.storable(stored_tensors.memory_under(tensor))
    return {"strided": [text(memory), device, encode(tensor.dtype), list(tensor.shape), list(tensor.stride())]}


def _decode_tensor(text: str, device: str) -> torch.Tensor:
    if torch.device(device).type == "meta":
        raise ValueError("a constant on the meta device has no data")
    return stored_tensors.from_bytes(base64.b64decode(text))["value"].to(device)


def _decode_strided(text: str, device: str, dtype: torch.dtype, sizes: list[int], strides: list[int]) -> torch.Tensor:
    # Detached, since tracing would try to make a view anew from its base, which has another dtype.
    return stored_tensors.restored(_decode_tensor(text, device), dtype).as_strided(sizes, strides).detach()


def decode(data: Any, extension: Extension = lambda _: NotImplemented) -> Any:
    if isinstance(data, list):
        return [decode(each, extension) for each in data]
    if not isinstance(data, dict):
        return data
    if (extended := extension(data)) is not NotImplemented:
        return extended
    ((kind, content),) = data.items()
    return _DECODERS[kind](decode(content, extension))


def _named(name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), _NAMED):
        raise ValueError(f"torch.{name} is not a dtype, layout or memory format")
    return found


def _operator(name: str) -> Any:
    if name.startswith("higher_order."):
        # These exist only once the module that defines them is imported.
        for module in torch_private.HIGHER_ORDER_MODULES:
            importlib.import_module(module)
    # A longer path could lead out of `torch.ops`, to any object in the process.
    if name.count(".") > 2:
        raise ValueError(f"{name!r} is not the name of an operator")
    try:
        found = operator.attrgetter(name)(torch.ops)
    except (AttributeError, RuntimeError):
        found = None
    if not isinstance(found, torch_private.OpOverload | torch_private.HigherOrderOperator):
        raise ArchiveError(f"the program uses the operator {name}; import whatever defines it before loading")
    return found


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "dict": dict,
    "slice": lambda parts: slice(*parts),
    "float": float,
    "complex": complex,
    "device": torch.device,
    "tensor": lambda parts: _decode_tensor(*parts),
    "strided": lambda parts: _decode_strided(*parts),
    "torch": _named,
    "op": _operator,
    "function": lambda name: _functions()[name],
}
