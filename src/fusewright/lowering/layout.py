"""Carries channels-last layout from convolutions through the ops that follow them, and closes gaps.

Rules read any strides. Only views, ATen and the caller see a tensor's layout, and they get a copy
in eager's.
"""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Buffer, Strided, dense_strides, memory_order
from fusewright.ir.origin import Origin
from fusewright.ir.program import Step, leaves
from fusewright.lowering.table import Lowering, aten, read

# In the metadata of a node, it starts the layout as a convolution does.
STAYS_CHANNELS_LAST = "fusewright_stays_channels_last"
CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank
# A convolution with no more terms than this takes less time than transposing its result back would.
MOST_TERMS_IN_EAGERS_LAYOUT = 16


def channels_last(sizes: Sequence[Index]) -> tuple[Index, ...]:
    return dense_strides(sizes, [0, *range(2, len(sizes)), 1])


def _starts_channels_last(node: fx.Node, arguments: object) -> bool:
    if node.target is not aten.convolution.default:
        return STAYS_CHANNELS_LAST in node.meta
    _, weight, *_ = (each for each in leaves(arguments) if isinstance(each, Strided))
    return hint(product(weight.sizes[1:])) > MOST_TERMS_IN_EAGERS_LAYOUT or _leads_to_a_convolution(node)


def _leads_to_a_convolution(node: fx.Node) -> bool:
    pending = deque(node.users)
    seen = set(node.users)
    while pending and pending[0].target is not aten.convolution.default:
        new = [user for user in pending.popleft().users if user not in seen]
        pending += new
        seen.update(new)
    return bool(pending)


class Layouts:
    """Chooses the layout of each result, and restores eager's where that is seen."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._eager: dict[Buffer, tuple[Buffer, Origin]] = {}
        self._channels_last: set[Buffer] = set()
        self._restored: set[Buffer] = set()

    def choose(self, result: Buffer, node: fx.Node, arguments: object, origin: Origin) -> Buffer:
        """The buffer to compute a result in, given the one that eager would use."""
        if not result.is_dense:
            # A write to a slice gives a result with the slice's strides, which span the whole of its base.
            strides = dense_strides(result.sizes, memory_order(result.sizes, result.strides))
            chosen = replace(result, name=f"{result.name}.dense", strides=strides)
            self._eager[chosen] = result, origin
            return chosen
        rank = len(result.sizes)
        follows = any(
            isinstance(x, Strided) and x.buffer in self._channels_last and x.rank == rank for x in leaves(arguments)
        )
        if not (follows or _starts_channels_last(node, arguments)):
            return result
        chosen = replace(result, name=f"{result.name}.channels_last", strides=channels_last(result.sizes))
        if memory_order(chosen.sizes, chosen.strides) == memory_order(result.sizes, result.strides):
            return result
        self._eager[chosen] = result, origin
        self._channels_last.add(chosen)
        return chosen

    def as_in_eager(self, leaf: object) -> object:
        if not isinstance(leaf, Strided) or leaf.buffer not in self._eager:
            return leaf
        eager, origin = self._eager[leaf.buffer]
        if eager not in self._restored:
            self._restored.add(eager)
            copy = Lowering(eager.name, origin, [eager])
            copy.define(eager, functools.partial(read, leaf))
            self._steps += copy.steps
        return eager.whole
