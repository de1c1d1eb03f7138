"""Corrects the strides that PyTorch's tracing gives, since they decide whether a later `reshape` shares memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from fusewright.ir.buffer import is_dense, memory_order
from fusewright.lowering.table import aten
from fusewright.support import torch_private

# What these compute out of place is contiguous.
_UPDATES = (
    "masked_fill masked_scatter scatter scatter_add scatter_reduce index_copy index_add index_reduce "
    "tril triu cumsum cumprod addmm baddbmm renorm"
)
_OUT_OF_PLACE = {
    getattr(getattr(aten, f"{name}_"), overload): getattr(getattr(aten, name), overload)
    for name in _UPDATES.split()
    for overload in {*getattr(aten, f"{name}_").overloads()} & {*getattr(aten, name).overloads()}
}


@contextlib.contextmanager
def strides_as_eager() -> Iterator[None]:
    """Has tracing lay out the results of indexing and of elementwise ops as eager does."""
    with (
        _indexing_in_order_of_indices(),
        torch_private.replacing("elementwise_order", _elementwise_order),
    ):
        yield


def update_keeping_strides(dispatch: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Traces an update in place so that the tensor keeps its strides.

    Functionalisation gives an updated tensor the strides of the out-of-place op's result. `copy_` keeps its own.
    """
    if op not in _OUT_OF_PLACE or _is_contiguous(args[0]):
        return NotImplemented
    updated = dispatch(_OUT_OF_PLACE[op], args, kwargs)
    return dispatch(aten.copy_.default, (args[0], updated), {})


def _indexing_in_order_of_indices() -> contextlib.AbstractContextManager[object]:
    """Lays out `x[indices]` as eager does.

    The result is corrected, not the shape function, since Dynamo has left that function's answer in a cache.
    """
    dispatch = torch_private.FakeTensorMode.dispatch

    def corrected(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = dispatch(mode, op, types, args, kwargs)
        if op is aten.index.Tensor and result is not NotImplemented and (order := _forgotten_order(result, *args)):
            options = {"dtype": result.dtype, "device": result.device}
            return dispatch(mode, aten.empty_permuted.default, types, (list(result.shape), order), options)
        return result

    return mock.patch.object(torch_private.FakeTensorMode, "dispatch", corrected)


def _examples(numbers: Sequence[Any]) -> list[int]:
    return list(map(torch_private.example_of, numbers))


def _is_contiguous(x: torch.Tensor) -> bool:
    """Whether a tensor's example is contiguous, which adds no guard. A tensor without strides counts too."""
    if x.layout != torch.strided or x.is_nested:
        return True
    order = memory_order(_examples(x.shape), _examples(x.stride()))
    return order == sorted(order) and is_dense(_examples(x.shape), _examples(x.stride()))


def _order_for(sizes: Sequence[Any], operands: Sequence[Sequence[Any]]) -> list[int]:
    """The dimensions of an elementwise op's result, outermost first, for the examples of its operands' strides."""
    with torch_private.disable_current_modes():
        examples = [torch.empty_strided(_examples(sizes), _examples(each), device="meta") for each in operands]
        return list(torch_private.elementwise_order(*examples)[0])


def _elementwise_order(*operands: Any, ambiguity_check: bool = False, **options: Any) -> Any:
    """The order of an elementwise result's dimensions, by the example where the symbols leave it open.

    For a Program, tracing gives up on strides that it cannot compare for all sizes, such as a diagonal's.
    """
    if ambiguity_check or not torch_private.symbolic_config.backed_size_oblivious:
        return torch_private.elementwise_order(*operands, ambiguity_check=ambiguity_check, **options)
    order, is_ambiguous = torch_private.elementwise_order(*operands, ambiguity_check=True, **options)
    tensors = [each for each in operands if isinstance(each, torch.Tensor) and each.dim() == len(order)]
    numbers = [number for each in tensors for number in (*each.shape, *each.stride())]
    symbolic = _examples([each for each in numbers if isinstance(each, torch.SymInt)])
    # An example of 1 says nothing of other sizes.
    if is_ambiguous and symbolic and min(symbolic) > 1:
        order = _order_for(tensors[0].shape, [each.stride() for each in tensors])
    return order, False


def _forgotten_order(result: torch.Tensor, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> list[int]:
    """The order of dimensions that eager gives `x[indices]`, or nothing if tracing's is the same.

    In eager it is an elementwise op of the indices too.
    """
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    sizes = _examples(result.shape)
    if 0 in sizes or any(each.dtype in (torch.bool, torch.uint8) for each in given.values()):
        return []
    rank = max(each.dim() for each in given.values())
    if rank < 2:
        return []
    # The indices' dimensions stand in place of those that they index, or first if those are not adjacent.
    before = min(given) if max(given) - min(given) < len(given) else 0
    kept = [stride for dim, stride in enumerate(x.stride()) if dim not in given]
    operands = [[*kept[:before], *[0] * rank, *kept[before:]]]
    for index in given.values():
        own = [stride if size > 1 else 0 for size, stride in zip(_examples(index.shape), index.stride(), strict=True)]
        operands.append([*[0] * (before + rank - len(own)), *own, *[0] * (len(kept) - before)])
    order = _order_for(sizes, operands)
    is_as_traced = [dim for dim in order if sizes[dim] > 1] == memory_order(sizes, _examples(result.stride()))
    return [] if is_as_traced else order
