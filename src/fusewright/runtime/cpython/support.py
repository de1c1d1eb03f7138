"""The native code that all host programs share. It is linked once and never unloaded."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from fusewright.host.emit.records import Record
from fusewright.host.emit.sizes import SizeValues
from fusewright.ir.buffer import Buffer
from fusewright.llvm.builder import module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import BOOL, Value
from fusewright.llvm.target import host_target
from fusewright.runtime import arenas, library, threads
from fusewright.runtime.counters import totals
from fusewright.runtime.cpython.abi import Abi, find_abi
from fusewright.runtime.cpython.entries import entry_functions
from fusewright.runtime.cpython.objects import object_functions
from fusewright.runtime.tensors import address_of
from fusewright.support import torch_private
from fusewright.support.errors import SizeError

_FASTCALL_WITH_KEYWORDS = 0x82
_NEW_BUILTIN = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Support:
    """The linked entry points and helpers, with the Python objects that they point to."""

    def __init__(self, abi: Abi) -> None:
        target = host_target()
        self._launcher = threads.launcher()
        functions = [*object_functions(target, abi), *entry_functions(target, abi)]
        self._objects = {
            "tensor_type": torch.Tensor,
            "parameter_type": torch.nn.Parameter,
            "list_type": list,
            "tuple_type": tuple,
            "type_error": TypeError,
            "size_error": SizeError,
            "python_true": True,
            "address_of": address_of,
            "idle_arenas": arenas.idle,
            "profiler_globals": vars(torch.autograd.profiler),
            "profiler_flag": torch_private.PROFILER_FLAG,
        }
        text = module_text(functions)
        imports = threads.c_functions(text) | {name: id(each) for name, each in self._objects.items()}
        imports |= {"totals": ctypes.addressof(totals), "is_forked": ctypes.addressof(threads.is_forked)}
        code, _ = library.cached_object(text, target)
        self._library = Library([code], [function.name for function in functions], imports)
        self._entries = {
            name: _MethodDef(b"fusewright_program", self._library[name], _FASTCALL_WITH_KEYWORDS, None)
            for name in ("positional", "boxed")
        }

    def imports(self, text: str) -> dict[str, int]:
        """What a host program's module needs, apart from its kernels."""
        return threads.c_functions(text) | {
            name: at for name, at in (*self._library.items(), *self._launcher.library.items()) if f"@{name}(" in text
        }

    def builtin(self, entry: str, own: tuple[object, ...]) -> Callable[..., Any]:
        new_builtin = _NEW_BUILTIN(("PyCFunction_NewEx", ctypes.pythonapi))
        made: Callable[..., Any] = new_builtin(ctypes.addressof(self._entries[entry]), own, None)
        return made

    def fits(self, tensor: Value, buffer: Buffer, size: SizeValues) -> Value:
        """Emits the test of whether a Python object is a plain tensor that is laid out as `buffer`."""
        dims = [size(each) for pair in zip(buffer.sizes, buffer.strides, strict=True) for each in pair]
        device = -1 if buffer.device.type == "cpu" else buffer.device.index or 0
        layout = Record.on_stack(tensor.builder, [self._dtype_code(buffer.dtype), device, len(buffer.sizes), *dims])
        return tensor.builder.call("fits", BOOL, tensor, layout.pointer)

    @functools.cache  # noqa: B019 (the one instance lives as long as the process)
    def _dtype_code(self, dtype: torch.dtype) -> int:
        ask = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.py_object)(self._library["dtype_code"])
        return int(ask(torch_private.empty_strided_cpu((1,), (1,), dtype)))


_made: list[Support] = []


def find_support() -> Support | None:
    """The process's shared native code, made at first use. It is None where native host code cannot run."""
    if not _made and (abi := find_abi()) is not None:
        # Threads that race here each make one. All are kept, since builtins point into them.
        _made.append(Support(abi))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_made))
    return _made[0] if _made else None
