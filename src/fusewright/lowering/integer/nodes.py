"""Builds the nodes that take the place of a convolution or a matrix product."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import fx

from fusewright.lowering.integer.operators import integer_convolution
from fusewright.lowering.layout import STAYS_CHANNELS_LAST
from fusewright.lowering.nodes import add_call, example_of
from fusewright.lowering.table import aten

Call = Callable[..., fx.Node]


class Settings(NamedTuple):
    """Those of `integer_convolution`."""

    strides: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def with_margins(self, margins: Sequence[int]) -> "Settings":
        """With the padding of a `constant_pad_nd` too, which starts from the last axis."""
        whole = [*margins, *[0] * (len(self.padding) - len(margins))]
        added = [each for side in (0, 1) for each in reversed(whole[side::2])]
        return self._replace(padding=[own + more for own, more in zip(self.padding, added, strict=True)])


MATRIX_PRODUCT = Settings([], [], [], 1)


def settings_of(convolution: fx.Node) -> Settings | None:
    """None unless it is a plain convolution whose settings are fixed."""
    args: Any = convolution.args
    _, weight, _, *lists, is_transposed, _, groups = args
    if is_transposed or not all(type(each) is int for own in (*lists, [groups]) for each in own):
        return None
    rank = example_of(weight).dim() - 2
    strides, padding, dilation = (list(each) * (rank // len(each)) for each in lists)
    return Settings(strides, padding * 2, dilation, groups)


def zero_margins(x: fx.Node) -> list[int] | None:
    """The margins of a node that only adds a border of zeros to an image."""
    if x.target is not aten.constant_pad_nd.default or any(x.args[2:]) or x.kwargs:
        return None
    margins: Any = x.args[1]
    is_border = len(margins) <= 2 * (example_of(x).dim() - 2) and all(
        type(each) is int and each >= 0 for each in margins
    )
    return margins if is_border else None


def caller(before: fx.Node, like: fx.Node | None = None) -> Call:
    """A function that adds calls ahead of a node. They come from the user's line that it does, or that `like` does."""
    like = like or before
    meta = {key: like.meta[key] for key in ("stack_trace",) if key in like.meta}
    sizes = example_of(like).fake_mode.shape_env

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        # What a version is right for has been settled, so working out an example must not narrow its sizes.
        with nullcontext() if sizes is None else sizes.suppress_guards():
            return add_call(op, args, kwargs, before=before, meta=meta)

    return call


def along_channels(call: Call, vector: fx.Node, image: fx.Node) -> fx.Node:
    return call(aten.view.default, vector, [-1, *[1] * (example_of(image).dim() - 2)])


def replace_product(node: fx.Node, arguments: Sequence[object], scales: Sequence[object], bias: fx.Node | None) -> None:
    """Replaces a node by an `integer_convolution` of these arguments, times the scales, plus the bias."""
    call = caller(node)
    result = call(integer_convolution, *arguments)
    result.meta["val"] = example_of(node)
    if example_of(node).dim() > 2:
        result.meta[STAYS_CHANNELS_LAST] = True
        bias = bias and along_channels(call, bias, node)
    for scale in scales:
        result = call(aten.mul.Tensor, result, scale)
    if bias is not None:
        result = call(aten.add.Tensor, result, bias)
    result.meta["val"] = example_of(node)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
