"""Tensors of any dtype as safetensors, which knows only some dtypes and no strides."""

import math
from collections.abc import Mapping, Sequence

import safetensors
import safetensors.torch
import torch

from fusewright.support import torch_private
from fusewright.support.errors import ArchiveError

# The dtypes that are stored as themselves, by their names in a header.
NATIVE = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz},
    **{"F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
}
# Early archives also have these, which only some releases of safetensors know.
_READABLE = NATIVE | {"C64": torch.complex64, "F8_E8M0": torch.float8_e8m0fnu, "F4": torch.float4_e2m1fn_x2}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# PyTorch keeps the scale of such a tensor outside its elements.
QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a native dtype: complex numbers as pairs of reals, and others as integers of their width."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    if not is_plain or not torch_private.has_own_memory(tensor):
        raise ArchiveError("cannot save a program that holds a tensor that is not strided, with plain data of its own")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor if tensor.dtype in NATIVE.values() else as_integers(tensor)


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits and strides, in a dtype that every format knows. Only complex128 is too wide, and stays."""
    return tensor.view(_INTEGERS.get(tensor.dtype.itemsize, tensor.dtype))


def restored(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undoes `storable`. The result has another dtype if that is not what it made of this one."""
    if dtype.is_complex:
        # `view_as_complex` knows fewer dtypes than `view_as_real`.
        is_pairs = stored.dtype == dtype.to_real() and stored.shape[-1:] == (2,)
        return stored.view(dtype).squeeze(-1) if is_pairs else stored
    is_disguised = dtype not in (*NATIVE.values(), *QUANTISED) and stored.dtype == _INTEGERS[dtype.itemsize]
    return stored.view(dtype) if is_disguised else stored


def to_bytes(tensors: Mapping[str, torch.Tensor]) -> bytes:
    return safetensors.torch.save({name: each.contiguous().cpu() for name, each in tensors.items()})


def from_bytes(content: bytes) -> dict[str, torch.Tensor]:
    """Undoes `to_bytes`. `safetensors.torch.load` cannot read every dtype that `save` there writes."""
    parts = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    return {name: _tensor(part["data"], part["dtype"], part["shape"]) for name, part in parts}


def _tensor(data: bytearray, code: str, shape: Sequence[int]) -> torch.Tensor:
    if code == "F4":  # the header counts each half of an element
        shape = [*shape[:-1], shape[-1] // 2]
    if not math.prod(shape):
        return torch.empty(shape, dtype=_READABLE[code], device="cpu")
    return torch.frombuffer(data, dtype=_READABLE[code]).view(shape)


def memory_under(tensor: torch.Tensor) -> torch.Tensor:
    """All that lies from its first element to its last, as a vector."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1])
