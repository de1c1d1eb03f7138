"""Where CPython and PyTorch keep what native host code reads, found by looking at real objects."""

import ctypes
import functools
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fusewright.support import torch_private

WORD = 8
# The dispatch keys are the last member of a TensorImpl, which has about 23 words.
_MOST_IMPL_WORDS = 28


@dataclass(frozen=True)
class Abi:
    """Where fields lie in objects, in words, and the dispatch keys that an ordinary CPU or GPU tensor may have."""

    type_in_object: int
    items_in_tuple: int
    items_in_list: int  # of the pointer to them
    tensor_in_object: int
    keys_in_impl: int
    plain_keys: int


def _position(words: int, wanted: Mapping[int, int]) -> int | None:
    """The first word that has the wanted value at each of some addresses. Nothing beyond it is read."""
    for at in range(words):
        if all(ctypes.c_uint64.from_address(start + at * WORD).value == value for start, value in wanted.items()):
            return at
    return None


@functools.cache
def find_abi() -> Abi | None:
    """Finds this process's layout of objects.

    It is None if anything is unexpected, and host code is then interpreted.
    """
    is_standard = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if not is_standard or ctypes.sizeof(ctypes.c_void_p) != WORD:
        return None
    with torch_private.disable_current_modes(), torch.inference_mode(False):
        plain = torch_private.empty_strided_cpu((2,), (1,), torch.float32)
        samples = [plain, torch_private.negated_view(plain), torch.empty(2, device="meta")]
    header = object.__basicsize__ // WORD
    keys = {torch_private.impl_address(each): torch_private.dispatch_keys(each).raw_repr() for each in samples}
    type_at = _position(header, {id(plain): id(torch.Tensor)})
    tensor_at = _position(header + 2, dict(zip(map(id, samples), keys, strict=True)))
    keys_at = _position(_MOST_IMPL_WORDS, keys)
    if type_at is None or tensor_at is None or keys_at is None:
        return None
    plain_keys = next(iter(keys.values()))
    for key in (torch_private.DispatchKey.CUDA, torch_private.DispatchKey.AutocastCUDA):
        plain_keys |= torch_private.DispatchKeySet(key).raw_repr()
    return Abi(type_at, tuple.__basicsize__ // WORD, header + 1, tensor_at, keys_at, plain_keys)
