"""What the interpreter and native host code both leave to Python: unusual tensors, views and errors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.ir.buffer import CPU
from fusewright.ir.ops import Fault
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding
from fusewright.support import torch_private
from fusewright.support.errors import FusewrightError, KernelIndexError, KernelZeroDivisionError

Numbers = tuple[int, ...]
# A function with the signature of `conformed`.
Conforming = Callable[[Any, str, torch.dtype, Numbers, Numbers, torch.device], Any]
OVERFLOW = "the sizes of this call are too large to compute with: a count of elements or bytes overflows 64 bits"


def dimension_of(binding: Binding) -> tuple[int, bool]:
    """The dimension that a binding reads, and whether it reads the stride."""
    dim = binding.stride_of if binding.size_of is None else binding.size_of
    assert dim is not None
    return dim, binding.size_of is None


def read_dimension(tensor: Any, which: tuple[int, bool]) -> int:
    dim, is_stride = which
    return int(tensor.stride(dim) if is_stride else tensor.size(dim))


def address_of(tensor: torch.Tensor, name: str) -> int:
    """Where a tensor's first element is, or 0 if it has none. Raises if its storage has been freed."""
    if not tensor.numel():
        return 0
    address = tensor.data_ptr() if tensor.untyped_storage().nbytes() else 0
    if not address:
        raise FusewrightError(f"{name} has elements, but its storage has been freed")
    return address


def has_strides(tensor: torch.Tensor, strides: Numbers) -> bool:
    return tensor.stride() == strides or all(
        size < 2 or got == wanted for size, got, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def conformed(
    tensor: Any, name: str, dtype: torch.dtype, sizes: Numbers, strides: Numbers, device: torch.device = CPU
) -> Any:
    """A tensor from elsewhere, copied if it is not laid out as the kernels were told it would be."""
    if tensor is None:
        return None
    if tensor.shape != sizes or tensor.dtype != dtype or tensor.device != device:
        raise FusewrightError(
            f"{name} is {tensor.dtype}{list(tensor.shape)} on {tensor.device}, "
            f"but it was traced as {dtype}{list(sizes)} on {device}"
        )
    is_lazy = tensor.is_neg() or torch_private.is_zero_tensor(tensor)
    if not tensor.numel() or (has_strides(tensor, strides) and not is_lazy):
        return tensor
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    copy[distinct] = tensor[distinct]
    return copy


def view_of(base: torch.Tensor, sizes: Numbers, strides: Numbers, offset: int) -> torch.Tensor:
    return base.as_strided(sizes, strides, base.storage_offset() + offset)


# Random ops report a bad parameter as kernels report a bad index.
_OUT_OF_RANGE = {"bernoulli": "probability outside [0, 1]", "normal": "negative standard deviation"}


def fault_error(status: int, origins: Sequence[Origin]) -> FusewrightError:
    """The exception for a kernel's status, which names the ops and the user's lines."""
    where = ", ".join(map(str, origins))
    if status & Fault.BAD_INDEX:
        ops = " ".join(origin.op for origin in origins)
        causes = [cause for op, cause in _OUT_OF_RANGE.items() if op in ops]
        return KernelIndexError(f"{' or '.join([*causes, 'index out of range'])} in {where}")
    return KernelZeroDivisionError(f"integer division by zero in {where}")
