"""Finds the ATen operators whose kernels this process has replaced, as `torch.library` lets it.

Eager runs the new kernel, which no rule or decomposition knows of, so a graph that uses one cannot be compiled.
"""

import functools
import os
import re
from typing import Any, NamedTuple

import torch

from fusewright.support import torch_dispatcher, torch_private
from fusewright.support.errors import CaptureError

# A line of the dispatcher's description of an operator.
_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?( \(inactive\))?: registered at (.*):\d+ ::", re.MULTILINE)
# The dispatch keys that a call on plain tensors of a CPU or a GPU passes through.
_KEYS_IN_USE = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|Autograd|Composite\w+|BackendSelect|ADInplaceOrView")
_OWN_FILES = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)
# These register what their callers give them.
_REGISTERING_FILES = tuple(os.path.join(torch.__path__[0], name) for name in ("library.py", "_library"))


class OverriddenOperator(CaptureError):
    def __init__(self, name: str) -> None:
        self.name = name
        self.cause = f"this process has replaced a kernel of aten::{name}"
        super().__init__(f"cannot compile the model: {self.cause}. Register it as a custom op and call that instead")


class Overrides(NamedTuple):
    """The kernels that this process has replaced.

    `names` are the operators that eager now computes otherwise. A kernel of any other may still `affect_tracing`.
    """

    names: frozenset[str]
    affect_tracing: bool

    def refuse(self, operator: Any) -> None:
        """Raises if an operator is overridden. A function or method of its name counts, as do its forms in place."""
        name = str(getattr(operator, "__name__", operator)).partition(".")[0].strip("_")
        if name in self.names:
            raise OverriddenOperator(name)


def find_overrides() -> Overrides:
    return _overrides(torch_dispatcher.kernel_registrations())


@functools.lru_cache(1)
def _overrides(_: object) -> Overrides:
    """Searches the dispatcher. That takes some 50 ms, so the answer is kept until the argument changes."""
    names = set()
    affect_tracing = False
    for operator in torch_dispatcher.operator_names():
        description = torch_private.describe_kernels(operator)
        if "(inactive)" not in description and ".py:" not in description and "[ boxed ]" not in description:
            continue
        kernels = _KERNEL.findall(description)
        replaced = {key for key, is_inactive, _ in kernels if is_inactive}
        for key, is_inactive, file in kernels:
            if not is_inactive and _is_foreign(file, replaces=key in replaced):
                affect_tracing |= key in ("Meta", "Functionalize") or bool(_KEYS_IN_USE.fullmatch(key))
                if _KEYS_IN_USE.fullmatch(key):
                    names.add(operator.removeprefix("aten::").partition(".")[0].strip("_"))
    return Overrides(frozenset(names), affect_tracing)


def _is_foreign(file: str, *, replaces: bool) -> bool:
    """Whether a kernel that was registered in this file is neither PyTorch's nor Fusewright's.

    The path of compiled code is from the machine that built it, so such a kernel counts if it replaces another.
    """
    if file.endswith((".cpp", ".cu", ".cc", ".h", ".hip", ".mm")):
        return replaces
    return file.startswith(_REGISTERING_FILES) or not file.startswith(_OWN_FILES)
