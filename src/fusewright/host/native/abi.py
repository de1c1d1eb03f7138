"""Where CPython and PyTorch keep what native host code reads, found by looking at real objects."""

import ctypes
import functools
import sys
import sysconfig
from dataclasses import dataclass

import torch

from fusewright import torch_private

WORD = 8
# Fewer words than any TensorImpl has.
_IMPL_WORDS = 22


@dataclass(frozen=True)
class Abi:
    """Positions, in words, and the dispatch keys of an ordinary CPU tensor."""

    type_in_object: int
    items_in_tuple: int
    items_in_list: int  # of the pointer to them
    tensor_in_object: int
    keys_in_impl: int
    plain_keys: int


def _positions(address: int, words: int, wanted: int) -> set[int]:
    return {at for at, word in enumerate((ctypes.c_uint64 * words).from_address(address)) if word == wanted}


@functools.cache
def find_abi() -> Abi | None:
    """None where anything is not as expected. Host programs are then interpreted."""
    is_standard = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if not is_standard or sys.platform == "win32" or ctypes.sizeof(ctypes.c_void_p) != WORD:
        return None
    with torch_private.disable_current_modes(), torch.inference_mode(False):
        plain = torch_private.empty_strided_cpu((2,), (1,), torch.float32)
        samples = [plain, torch_private.negated_view(plain), torch.empty(2, device="meta")]
    header = object.__basicsize__ // WORD
    types = _positions(id(plain), header, id(torch.Tensor))
    impls = [torch_private.impl_address(each) for each in samples]
    tensors = set.intersection(*(_positions(id(each), header + 2, at) for each, at in zip(samples, impls, strict=True)))
    keys = [torch_private.dispatch_keys(each).raw_repr() for each in samples]
    places = set.intersection(*(_positions(at, _IMPL_WORDS, bits) for at, bits in zip(impls, keys, strict=True)))
    if any(len(found) != 1 for found in (types, tensors, places)):
        return None
    return Abi(types.pop(), tuple.__basicsize__ // WORD, header + 1, tensors.pop(), places.pop(), keys[0])
