"""Gives the vendor's matmuls and convolutions their operands in the forms that its fast kernels need.

Each rewrite leaves a valid graph with the same layouts. The copies that it adds join the kernels on either side.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusewright.ir.expr import HALF_TYPES
from fusewright.lowering.layout import CHANNELS_LAST_FORMATS, STAYS_CHANNELS_LAST
from fusewright.lowering.nodes import add_call, example_of
from fusewright.lowering.table import aten
from fusewright.support import torch_private

# Tensor cores load rows that start at multiples of 16 bytes. With any other the library is several times slower.
_ALIGNED_ELEMENTS = 8
# Padding may copy all three matrices, which pays only if each element takes part in this many multiply-adds.
_FEWEST_USES = 48
# A smaller product is over in the time that the copies take to launch.
_FEWEST_MULTIPLY_ADDS = 1 << 29
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


def prepare_operands(graph: fx.Graph, is_on_gpu: Callable[[torch.device], bool]) -> None:
    """Edits a graph's products and convolutions on GPUs. Doing so again changes nothing."""
    for node in list(graph.nodes):
        if node.target in _PRODUCTS and is_on_gpu(example_of(node).device):
            _pad_product(node)
        elif node.target in _CONVOLUTIONS and is_on_gpu(example_of(node.all_input_nodes[0]).device):
            _convolve_channels_last(node)


def _before(node: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node that is computed just before `node`, and is reported at its line."""
    return add_call(op, args, kwargs, before=node, meta={"stack_trace": node.meta.get("stack_trace")})


def _replace(old: fx.Node, new: fx.Node) -> None:
    """Puts `new` in the place of `old`, with its strides: those of a dimension of one element are free to differ."""
    new.meta["val"] = example_of(old)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _missing(size: int | torch.SymInt) -> int:
    return -size % _ALIGNED_ELEMENTS if isinstance(size, int) else 0


def _is_transposed(matrix: torch.Tensor) -> bool:
    return bool(torch_private.statically_known_true(matrix.stride(-2) == 1))


def _pad_product(node: fx.Node) -> None:
    """Pads with zeros each size along which an operand or the result is contiguous, and cuts the result back."""
    arguments: Any = node.args
    *bias, left, right = arguments
    rows, depth = example_of(left).shape[-2:]
    columns = example_of(right).shape[-1]
    if example_of(node).dtype not in HALF_TYPES or not _is_worth_padding(example_of(left), example_of(right)):
        return
    is_left_transposed = _is_transposed(example_of(left))
    more_rows = _missing(rows) if is_left_transposed else 0
    more_depth = _missing(depth) if not is_left_transposed or _is_transposed(example_of(right)) else 0
    more_columns = _missing(columns)
    if not (more_rows or more_depth or more_columns):
        return
    operands = [
        *(_padded_bias(node, each, more_rows, more_columns) for each in bias),
        _padded(node, left, more_rows, more_depth),
        _padded(node, right, more_depth, more_columns),
    ]
    result = _before(node, node.target, *operands, **node.kwargs)
    for dim, size, more in ((-2, rows, more_rows), (-1, columns, more_columns)):
        if more:
            result = _before(node, aten.slice.Tensor, result, dim, 0, size)
    _replace(node, _before(node, aten.clone.default, result, memory_format=torch.contiguous_format))


def _is_worth_padding(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether padding pays at the traced sizes. A size that comes from data counts as 0."""
    *batch, rows, depth = map(torch_private.example_of, left.shape)
    columns = torch_private.example_of(right.shape[-1])
    multiply_adds = rows * depth * columns
    elements = rows * depth + depth * columns + rows * columns
    return multiply_adds >= _FEWEST_USES * elements and multiply_adds * max(batch, default=1) >= _FEWEST_MULTIPLY_ADDS


def _padded(node: fx.Node, matrix: fx.Node, more_rows: int, more_columns: int) -> fx.Node:
    """A matrix with zeros below it and to its right, in its own order of memory, so that the copy is a plain one."""
    if not more_rows and not more_columns:
        return matrix
    if not _is_transposed(example_of(matrix)):
        return _before(node, aten.constant_pad_nd.default, matrix, [0, more_columns, 0, more_rows])
    as_stored = _before(node, aten.transpose.int, matrix, -2, -1)
    padded = _before(node, aten.constant_pad_nd.default, as_stored, [0, more_rows, 0, more_columns])
    return _before(node, aten.transpose.int, padded, -2, -1)


def _padded_bias(node: fx.Node, bias: fx.Node, more_rows: int, more_columns: int) -> fx.Node:
    """A bias that is padded wherever it is not broadcast."""
    padding: list[int] = []
    for size, more in zip(reversed(example_of(bias).shape), (more_columns, more_rows), strict=False):
        padding += [0, 0 if torch_private.statically_known_true(size == 1) else more]
    return _before(node, aten.constant_pad_nd.default, bias, padding) if any(padding) else bias


def _convolve_channels_last(node: fx.Node) -> None:
    """Runs a convolution or its backward channels-last, which tensor cores need.

    The library would otherwise transpose every operand and result by itself. Lowering keeps the result so for as long
    as no one can tell.
    """
    is_forward = node.target is aten.convolution.default
    images: Any = node.args[: 2 if is_forward else 3]
    *_, weight = map(example_of, images)
    layout = CHANNELS_LAST_FORMATS.get(weight.dim())
    results = [node] if is_forward else list(node.users)
    if layout is None or weight.dtype not in (*HALF_TYPES, torch.float32):
        return
    if not all(_is_contiguous_or_absent(example_of(each)) for each in results):
        return
    if all(example_of(each).is_contiguous(memory_format=layout) for each in images):
        return
    operands = [_in_layout(node, each, layout) for each in images]
    if is_forward:
        _, _, bias, *geometry = node.args
        _replace_result(node, _before(node, node.target, *operands, None, *geometry), layout, bias)
        return
    gradients = _before(node, node.target, *operands, *node.args[3:])
    for old in results:
        new = _before(node, operator.getitem, gradients, old.args[1])
        if example_of(old) is None:
            _replace(old, new)
        elif old.args[1] == 0:
            _replace_result(old, new, layout, None)
        else:  # the gradient of the weight or the bias
            _replace(old, _before(node, aten.clone.default, new, memory_format=torch.contiguous_format))
    node.graph.erase_node(node)


def _in_layout(node: fx.Node, image: Any, layout: torch.memory_format) -> Any:
    """An image in this layout. One that was only just copied out of it, as a saved one is, needs no further copy."""
    for each in (image, image.args[0]) if STAYS_CHANNELS_LAST in image.meta else (image,):
        if example_of(each).is_contiguous(memory_format=layout):
            return each
    return _before(node, aten.clone.default, image, memory_format=layout)


def _replace_result(old: fx.Node, new: fx.Node, layout: torch.memory_format, bias: Any) -> None:
    """Gives the users of `old` the channels-last image `new`, and adds the bias, for which ATen takes a pass."""
    copies = [each for each in old.users if each.target is aten.clone.default and layout in each.kwargs.values()]
    if copies and bias is None and example_of(new).is_contiguous(memory_format=layout):
        _replace(copies[0], new)  # it is the copy that backward gets
    following = new.next
    restored = _before(following, aten.clone.default, new, memory_format=torch.contiguous_format)
    restored.meta[STAYS_CHANNELS_LAST] = True
    if bias is not None:
        per_channel = _before(following, aten.view.default, bias, [-1, *[1] * (example_of(new).dim() - 2)])
        restored = _before(following, aten.add.Tensor, restored, per_channel)
    _replace(old, restored)


def _is_contiguous_or_absent(result: Any) -> bool:
    """Whether a contiguous copy has this result's strides. A gradient that was not asked for is None."""
    return result is None or result.is_contiguous()
