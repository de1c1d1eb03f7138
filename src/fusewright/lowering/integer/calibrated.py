"""Rewrites the convolutions of a graph whose filters are int8, and keeps the images between them in bytes.

    convolution(x, dequantize(codes, scales, factors))
        ->  bytes, gains, zero_points = round_image(x, factors)
            integer_convolution(bytes, zero_points, codes) * scales * gains

An image is rounded by the epilogue that makes it. So that nothing needs it in floats as well, a residual add or a pool
reads the bytes too, and a maximum pool that leads to a convolution pools bytes.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.ir.routines.integer import INT8_FILTERS, MOST_TERMS, short_words
from fusewright.lowering.integer.nodes import along_channels, caller, replace_product, settings_of, zero_margins
from fusewright.lowering.integer.operators import integer_convolution, round_image
from fusewright.lowering.nodes import example_of
from fusewright.lowering.table import aten
from fusewright.quantisation.operator import dequantize

_MAXIMUM_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
_READ_BYTES = (
    aten.add.Tensor,
    aten.avg_pool2d.default,
    aten.avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
    aten.mean.dim,
)
# After these, pooling leaves the lowest value much as it was, so the range that was calibrated after it holds before.
_BOUNDED_BELOW = (aten.relu.default, aten.hardtanh.default)
_UNTAGGED = (
    *(aten._native_batch_norm_legit_no_training.default, operator.getitem),
    *(aten.hardswish.default, aten.hardsigmoid.default, aten.hardtanh.default, aten.leaky_relu.default),
    *(aten._prelu_kernel.default, aten.gelu.default, aten.elu.default, aten.mish.default, aten.silu.default),
)


class _Image(NamedTuple):
    codes: fx.Node
    gains: fx.Node
    zero_points: fx.Node


def has_int8_filters(node: fx.Node) -> bool:
    if node.target is not aten.convolution.default:
        return False
    weight: Any = node.args[1]
    if (
        weight.target is not dequantize
        or weight.args[3] != INT8_FILTERS.name
        or (settings := settings_of(node)) is None
    ):
        return False
    codes = example_of(weight.args[0])
    is_whole = settings.groups == weight.args[7][0] and codes.shape == example_of(weight).shape
    return bool(is_whole and example_of(node).dtype == torch.float32 and codes.numel() // len(codes) <= MOST_TERMS)


def multiply_calibrated(graph: fx.Graph) -> None:
    """Replaces each convolution that `has_int8_filters`."""
    rewriter = _Rewriter()
    for node in [*filter(has_int8_filters, graph.nodes)]:
        rewriter.convolution(node)
    for node in reversed(graph.nodes):
        if not node.users and node.target in (dequantize, aten.constant_pad_nd.default):
            graph.erase_node(node)
    rewriter.read_bytes_in_place_of_floats()


def _reaches_a_convolution(x: fx.Node, passes: Callable[[fx.Node], bool]) -> bool:
    """Whether a value comes from an integer convolution, by way of ops that pass a test."""
    pending = [x]
    seen = {x}
    while pending:
        node = pending.pop()
        if node.target is integer_convolution:
            return True
        new = [each for each in node.all_input_nodes if each not in seen] if passes(node) else []
        pending += new
        seen.update(new)
    return False


def is_elementwise(node: fx.Node) -> bool:
    """Whether an epilogue can compute it."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _UNTAGGED


def _follows_a_convolution(x: fx.Node) -> bool:
    return _reaches_a_convolution(x, is_elementwise)


class _Rewriter:
    def __init__(self) -> None:
        self._images: dict[tuple[fx.Node, fx.Node], _Image] = {}
        # The results of convolutions that are rounded, each with its factors.
        self._rounded_results: dict[fx.Node, fx.Node] = {}

    def convolution(self, node: fx.Node) -> None:
        args: Any = node.args
        x, weight, bias = args[:3]
        codes, scales, factors = weight.args[:3]
        filters, channels, *_ = example_of(weight).shape
        settings = settings_of(node)
        assert settings is not None
        if (margins := zero_margins(x)) is not None:
            x = x.args[0]
            settings = settings.with_margins(margins)
        image = self._rounded(x, factors)
        # Between the blocks of a mobile network, images are so narrow that they cost little in floats.
        if filters <= 2 * channels * settings.groups and _follows_a_convolution(x):
            self._rounded_results.setdefault(x, factors)
        arguments = image.codes, image.zero_points, codes, None, *settings, short_words(channels)
        replace_product(node, arguments, [along_channels(caller(node), scales, node), image.gains], bias)

    def _rounded(self, x: Any, factors: fx.Node) -> _Image:
        if (x, factors) not in self._images:
            # Right after `x`, it is ahead of all that may read it.
            call = caller(_first_after(x), like=x)
            pool = x.args[0] if x.target is operator.getitem and x.args[1] == 0 else x
            if pool.target in _MAXIMUM_POOLS and pool.args[0].target in _BOUNDED_BELOW and _has_one_result(pool):
                whole = self._rounded(pool.args[0], factors)
                pooled = call(pool.target, whole.codes, *pool.args[1:], **pool.kwargs)
                image = whole._replace(codes=call(operator.getitem, pooled, 0))
                self._rounded_results[x] = factors
            else:
                is_raw = not _reaches_a_convolution(x, lambda _: True)
                parts = call(round_image, x, factors, _follows_a_convolution(x), is_raw)
                image = _Image(*(call(operator.getitem, parts, at) for at in range(3)))
            self._images[x, factors] = image
        return self._images[x, factors]

    def read_bytes_in_place_of_floats(self) -> None:
        """Has the other readers of a rounded image decode it, if its floats then need not be stored."""
        for x, factors in self._rounded_results.items():
            others = [each for each in x.users if each.target not in (round_image, aten.sym_size.int)]
            if not others or not all(each.target in _READ_BYTES for each in others):
                continue
            image = self._images[x, factors]
            for reader in others:
                call = caller(reader, like=x)
                steps = call(aten.reciprocal.default, call(aten.slice.Tensor, factors, 0, 0, example_of(x).shape[1]))
                floats = call(aten._to_copy.default, image.codes, dtype=torch.float32)
                values = call(aten.mul.Tensor, call(aten.sub.Tensor, floats, image.zero_points), image.gains)
                reader.replace_input_with(x, call(aten.mul.Tensor, values, along_channels(call, steps, x)))


def _has_one_result(pool: fx.Node) -> bool:
    return all(each.args[1] == 0 or not each.users for each in pool.users)


def _first_after(x: fx.Node) -> fx.Node:
    """The first node after this one that is no input."""
    node = x.next
    while node.op == "placeholder":
        node = node.next
    return node
