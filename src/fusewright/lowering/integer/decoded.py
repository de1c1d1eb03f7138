"""Multiplies in integers where a graph decodes both operands of a product from bytes, as PT2E's graphs do.

    convolution((x.float() - a) * s, (w.float() - b) * t)      ->      integer_convolution(x, a, w, b) * t * s

The integer sum is exact, so the result differs from eager's only by eager's rounding.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.ir.routines.integer import MOST_TERMS
from fusewright.lowering.integer.nodes import (
    MATRIX_PRODUCT,
    Call,
    Settings,
    along_channels,
    caller,
    replace_product,
    settings_of,
    zero_margins,
)
from fusewright.lowering.nodes import example_of
from fusewright.lowering.table import aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# The ops of PT2E's `quantize_per_tensor`, from its last to its first.
_QUANTISING = (aten._to_copy.default, aten.clamp.default, aten.add.Tensor, aten.round.default, aten.mul.Tensor)


class _Decoded(NamedTuple):
    """`(codes - zero_point) * scale`. Each of the last two is a number or a node."""

    codes: fx.Node
    zero_point: Any
    scale: Any


class _Product(NamedTuple):
    x: _Decoded
    weight: _Decoded
    bias: fx.Node | None
    settings: Settings
    reshape: fx.Node | None  # what makes a matrix of the decoded `x`


def _source_of_cast(node: object) -> fx.Node | None:
    if not isinstance(node, fx.Node) or node.target is not aten._to_copy.default:
        return None
    source = node.all_input_nodes[0]
    return source if example_of(node).dtype == torch.float32 and example_of(source).is_cpu else None


def _is_a_code(value: Any, dtype: torch.dtype) -> bool:
    """Whether a number or a node is known to lie in the range of such codes."""
    if not isinstance(value, fx.Node):
        return type(value) is int and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    own = example_of(value).dtype
    if own == dtype or own.itemsize == 1:
        return bool(own == dtype)
    if value.target is aten.clamp.default:
        return len(value.args) == 3 and all(_is_a_code(each, dtype) for each in value.args[1:])
    return value.target in (*_RESHAPES, aten._to_copy.default) and _is_a_code(value.args[0], dtype)


def _as_decoded(node: Any) -> _Decoded | None:
    # A scale of float64 makes the product one.
    node = _source_of_cast(node) or node
    if node.target is not aten.mul.Tensor or example_of(node).dtype not in (torch.float32, torch.float64):
        return None
    shifted, scale = node.args
    zero_point: Any = 0
    if getattr(shifted, "target", None) is aten.sub.Tensor and not shifted.kwargs:
        shifted, zero_point = shifted.args
    codes = _source_of_cast(shifted) or shifted
    example = example_of(codes) if isinstance(codes, fx.Node) else None
    if not isinstance(example, torch.Tensor) or example.dtype not in (torch.int8, torch.uint8) or not example.is_cpu:
        return None
    if isinstance(zero_point, fx.Node):
        zero_point = _source_of_cast(zero_point)
        is_whole = zero_point is not None and not example_of(zero_point).is_floating_point()
    else:
        is_whole = _is_a_code(zero_point, example.dtype)
    # Without the cast, a difference of bytes would wrap round.
    is_exact = codes is not shifted or shifted is node.args[0]
    return _Decoded(codes, zero_point, scale) if is_whole and is_exact else None


def _has_shape(value: object, *shapes: tuple[int, ...]) -> bool:
    """Whether it is a number, or a tensor of one of these shapes."""
    if not isinstance(value, fx.Node):
        return True
    example = example_of(value)
    return (
        isinstance(example, torch.Tensor)
        and all(type(each) is int for each in example.shape)
        and example.shape in shapes
    )


def as_integers(node: fx.Node, frozen: Collection[fx.Node]) -> _Product | None:
    """The parts of a product of an image or matrix with one scale, and of frozen int8 weights with one for each row."""
    args: Any = node.args
    reshape = None
    if node.target is aten.convolution.default:
        x, weight, bias = args[:3]
        settings = settings_of(node)
    elif node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
        *addends, x, transposed = args
        bias = addends[0] if addends else None
        if transposed.target is not aten.t.default and (transposed.target, transposed.args[1:]) != (
            aten.permute.default,
            ([1, 0],),
        ):
            return None
        weight = transposed.args[0]
        reshape, x = (x, x.args[0]) if x.target in _RESHAPES else (None, x)
        settings = MATRIX_PRODUCT
    else:
        return None
    image = _as_decoded(x)
    filters = image and _as_decoded(weight)
    if settings is None or image is None or filters is None or filters.codes not in frozen:
        return None
    # The border of an image is filled with its zero point, as a byte.
    if not _is_a_code(image.zero_point, example_of(image.codes).dtype):
        return None
    codes = example_of(filters.codes)
    if (
        codes.dtype != torch.int8
        or example_of(node).dtype != torch.float32
        or not _has_shape(filters.codes, codes.shape)
    ):
        return None
    by_row = (len(codes), *[1] * (codes.dim() - 1))
    has_scales = all(_has_shape(each, ()) for each in image[1:]) and all(
        _has_shape(each, (), by_row) for each in filters[1:]
    )
    is_viewable = reshape is None or example_of(image.codes).is_contiguous()
    fits = has_scales and is_viewable and 0 < math.prod(codes.shape[1:]) <= MOST_TERMS
    return _Product(image, filters, bias, settings, reshape) if fits else None


def multiply_decoded(graph: fx.Graph, frozen: Collection[fx.Node]) -> None:
    """Replaces each product that `as_integers` takes. What decoded its operands is left for dead code."""
    for node in list(graph.nodes):
        if (product := as_integers(node, frozen)) is None:
            continue
        call = caller(node)
        x, weight, bias, settings, reshape = product
        codes, settings = _before_padding(call, x, settings)
        if reshape is not None:
            codes = call(aten.view.default, codes, reshape.args[1])
        zero_point = _as_tensor(call, x.zero_point, weight.codes)
        if example_of(codes).dtype == torch.int8:
            codes = call(aten.bitwise_xor.Scalar, call(aten._to_copy.default, codes, dtype=torch.uint8), 128)
            zero_point = call(aten.add.Tensor, zero_point, 128)
        offsets = None
        if isinstance(weight.zero_point, fx.Node) or weight.zero_point:
            offsets = call(aten.view.default, _as_tensor(call, weight.zero_point, weight.codes), [-1])
            offsets = call(aten.expand.default, offsets, [len(example_of(weight.codes))])
        scales = [
            along_channels(call, _as_tensor(call, each, node), node) if isinstance(each, fx.Node) else each
            for each in (weight.scale, x.scale)
        ]
        replace_product(node, (codes, zero_point, weight.codes, offsets, *settings, 0), scales, bias)


def _as_tensor(call: Call, value: object, beside: fx.Node) -> fx.Node:
    """A number or a tensor in float32."""
    if isinstance(value, fx.Node):
        return call(aten._to_copy.default, value, dtype=torch.float32)
    return call(aten.new_full.default, beside, [], value, dtype=torch.float32)


def _before_padding(call: Call, x: _Decoded, settings: Settings) -> tuple[fx.Node, Settings]:
    """Quantises an image ahead of a border of zeros that the model adds itself, so that an epilogue can do that."""
    chain = [x.codes]
    for op in _QUANTISING:
        if chain[-1].target is not op or len(chain[-1].all_input_nodes) != 1:
            return x.codes, settings
        chain.append(chain[-1].all_input_nodes[0])
    _, clamp, add, _, multiply, padded = chain
    margins = zero_margins(padded)
    numbers: Any = (*clamp.args[1:], *add.args[1:], *multiply.args[1:])
    if margins is None or not settings.strides or add.kwargs or [*map(type, numbers)] != [int, int, int, float]:
        return x.codes, settings
    low, high, zero_point, inverse = numbers
    if zero_point != x.zero_point or not (low <= zero_point <= high and math.isfinite(inverse)):
        return x.codes, settings
    codes = padded.all_input_nodes[0]
    for each in reversed(chain[:-1]):
        codes = call(each.target, codes, *each.args[1:], **each.kwargs)
    return codes, settings.with_margins(margins)
