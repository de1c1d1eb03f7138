"""Writes the default dtype into a graph, since the process that compiles or calls it may have another."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.ir.program import leaves
from fusewright.program.aliasing import aten, packet_of
from fusewright.support import torch_private

_COMPARING = "eq ne lt le gt ge less less_equal greater greater_equal not_equal isin bucketize searchsorted"
_COMPARISONS = {getattr(aten, name) for name in _COMPARING.split()}
# These are pointwise, but lack that tag.
_UNTAGGED = {
    getattr(aten, name) for name in ("clip", "divide", "floor_divide", "multiply", "rsub", "subtract", "true_divide")
}
_IS_WIDENED = "is_widened"
_FLOATS = (float, complex, torch.SymFloat)


def spell_out_default_dtype(node: fx.Node, copies: dict[fx.Node, fx.Node]) -> None:
    """Changes the copy of a traced node so that it gives the same dtype and values under any default."""
    if node.target is operator.getitem and node.all_input_nodes:
        _narrow_if_widened(node, copies)
    result = next(iter(leaves(node.meta.get("val"))), None)
    if not isinstance(node.target, torch_private.OpOverload) or not isinstance(result, torch.Tensor):
        return
    copy = copies[node]
    operands: Any = fx.map_arg([*node.args, *node.kwargs.values()], lambda each: each.meta.get("val"))
    tensors = [each for each in leaves(operands) if isinstance(each, torch.Tensor)]
    takes_dtype = any(each.name == "dtype" and each.kwarg_only for each in torch_private.schema(node.target).arguments)
    if not tensors:
        if takes_dtype:
            copy.update_kwarg("dtype", result.dtype)
        return
    if any(map(_is_inexact, tensors)) or any(isinstance(each, torch.dtype) for each in operands):
        return
    if packet_of(node) is aten.bincount:  # it takes no floats, and sums integer weights in float64 under any default
        return
    with copy.graph.inserting_before(copy):
        if not _is_inexact(result):
            if packet_of(node) in _COMPARISONS and any(isinstance(each, _FLOATS) for each in operands):
                _cast_operands(node, copies, torch.get_default_dtype())
        elif packet_of(node) is aten.where:
            _choose_among_tensors(copy, operands, result)
        elif node.target.namespace == "aten" and not any(each.is_quantized for each in tensors):
            if _promotes_first(node):
                _cast_operands(node, copies, result.dtype.to_real())
            else:
                # It may add integers before it divides them, which is as exact in float64.
                _cast_operands(node, copies, torch.float64)
                copy.meta[_IS_WIDENED] = True
    _narrow_if_widened(node, copies)


def _promotes_first(node: fx.Node) -> bool:
    op: Any = node.target
    is_pointwise = torch.Tag.pointwise in op.tags or op.name().startswith(("aten::special_", "aten::fft_", "aten::arc"))
    return bool(is_pointwise or packet_of(node) in _UNTAGGED)


def _narrow_if_widened(node: fx.Node, copies: dict[fx.Node, fx.Node]) -> None:
    copy, result = copies[node], node.meta.get("val")
    source = copy.all_input_nodes[0] if node.target is operator.getitem else copy
    if source.meta.get(_IS_WIDENED) and isinstance(result, torch.Tensor):
        copies[node] = copy.graph.call_function(aten._to_copy.default, (copy,), {"dtype": result.dtype})


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _cast_operands(node: fx.Node, copies: Mapping[fx.Node, fx.Node], dtype: torch.dtype) -> None:
    copy = copies[node]
    tensors = (each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor))
    for operand in dict.fromkeys(copies[each] for each in tensors):
        copy.replace_input_with(operand, copy.graph.call_function(aten._to_copy.default, (operand,), {"dtype": dtype}))


def _choose_among_tensors(copy: fx.Node, operands: Sequence[Any], result: torch.Tensor) -> None:
    """The condition of a `where` must stay as it is, so its numbers are given the dtype."""
    options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
    for at in range(1, len(copy.args)):
        if not isinstance(operands[at], torch.Tensor):
            copy.update_arg(at, copy.graph.call_function(aten.scalar_tensor.default, (copy.args[at],), options))
    copy.target = aten.where.self
