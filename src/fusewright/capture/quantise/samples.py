"""Keeps a few of the rows that each weight multiplies or looks up, on which its rounding is then judged.

Every layer is seen as a batch of products `x[batch, rows, terms] @ weight[batch, outputs, terms].T`. The rows of a
convolution are windows of its input, and its batch is its groups.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.functional import pad

from fusewright.capture.quantise.uses import Read
from fusewright.lowering.rules.experts import GROUPED_PRODUCTS
from fusewright.lowering.rules.recurrent import recurrence
from fusewright.lowering.table import aten
from fusewright.program.interpreter import Deferred

# So many rows are kept, of which some are those with the largest elements, and the others are drawn at random.
ROWS = 32
_LARGEST_ROWS = 2
_WINDOWS_DRAWN = 4 * ROWS


class View(NamedTuple):
    """Part of a weight as `[batch, outputs, *terms]`. The offset counts from its first element."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, weight: Tensor) -> Tensor:
        return weight.as_strided(self.sizes, self.strides, weight.storage_offset() + self.offset)


@dataclass(frozen=True)
class Sample:
    """What a layer did with a view of a weight. `source` names the inputs that it did so on, for the report."""

    source: str
    view: View
    x: Tensor  # [batch, rows, terms], or for a lookup [1, rows, 1] of indices
    bias: Tensor | None = None  # [batch * outputs]

    @property
    def is_lookup(self) -> bool:
        return not self.x.is_floating_point()


class Sampler:
    """Keeps the samples of each weight. It has a generator of its own, so the same calls give the same samples."""

    def __init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)
        # By the weight's position. Each sample has the lot that each of its rows drew.
        self._kept: dict[int, dict[object, tuple[Sample, Tensor]]] = {}

    def samples(self, position: int) -> list[Sample]:
        return [sample for sample, _ in self._kept.get(position, {}).values()]

    def add(
        self, source: str, position: int, weight: Tensor, read: Read, values: Mapping[fx.Node, Any]
    ) -> Tensor | None:
        """Keeps some rows of one read of a weight, and gives those that it chose from.

        `values` has the arguments and the result of its node.
        """
        if (found := self._product(read, values)) is None:
            return None
        x, matrices, bias = found
        is_view = matrices.untyped_storage() is weight.untyped_storage() and matrices.dtype == weight.dtype
        if not is_view or x.numel() == 0 or matrices.numel() == 0:
            return None
        view = View(tuple(matrices.shape), matrices.stride(), int(matrices.storage_offset() - weight.storage_offset()))
        new = Sample(source, view, x, None if bias is None else bias.clone())
        new, lots = _thinned(new, torch.rand(x.shape[1], generator=self._random, dtype=torch.float32, device="cpu"))
        kept = self._kept.setdefault(position, {})
        key = (source, view, new.is_lookup)
        if key in kept:
            old, old_lots = kept[key]
            new, lots = _thinned(replace(old, x=torch.cat([old.x, new.x], 1)), torch.cat([old_lots, lots]))
        if len(lots):
            kept[key] = new, lots
        return x

    def _product(self, read: Read, values: Mapping[fx.Node, Any]) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The rows, the weight as `[batch, outputs, *terms]`, and the bias. None if the rows cannot be seen."""
        target = read.node.target
        weight = values[read.view]
        args: Any = fx.map_arg(read.node.args, values.__getitem__)
        if target is aten.embedding.default:
            # A few rows, or one that is repeated, would not show the size of each column.
            drawn = torch.randint(len(weight), (ROWS,), generator=self._random, device="cpu")
            return torch.cat([args[1].flatten(), drawn]).unique().view(1, -1, 1), weight[None], None
        if target is aten.convolution.default:
            return self._convolution(*args)
        if target is recurrence:
            x = _recurrent_rows(read, args, values[read.node])
            return None if x is None else (x.flatten(0, 1)[None], weight[None], None)
        assert read.operand is not None
        if values[read.operand.node].layout != torch.strided:
            return None
        x = values[read.operand.node].movedim(read.operand.dim, -1)
        matrices = weight.movedim(read.dims[-1], -1)
        if str(target) in GROUPED_PRODUCTS:
            # Each expert is tried on the rows of all, since some may have got none.
            return (x[None], matrices, None) if (x.dim(), matrices.dim()) == (2, 3) else None
        if matrices.dim() == 3 and matrices.stride(0) != 0:
            return x, matrices, None
        matrices = matrices[:1] if matrices.dim() == 3 else matrices[None]
        held = map(values.get, _addends(read.node))
        addends = (each.fetch() if isinstance(each, Deferred) else each for each in held)
        bias = next((each for each in addends if isinstance(each, Tensor) and each.shape == matrices.shape[1:2]), None)
        return x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1]), matrices, bias

    def _convolution(self, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> tuple[Tensor, Tensor, Any] | None:
        _, _, dilations, is_transposed, _, groups = settings
        if x.numel() == 0:
            return None
        by_group = torch.unflatten(weight, 0, (groups, -1))
        if is_transposed:
            # Each tap of each channel counts as an output of its own.
            pixels = self._drawn(x.movedim(1, -1), 1).unflatten(1, (groups, -1)).transpose(0, 1)
            return pixels, _merged(by_group, 2).mT, None
        for dim, taps in enumerate(weight.shape[2:], 2):
            dilation = dilations[(dim - 2) % len(dilations)]
            span = dilation * (taps - 1) + 1
            # Zeros at a border would hide an offset, so they are added only where no window fits without.
            if (missing := span - x.shape[dim]) > 0:
                x = pad(x.movedim(dim, -1), (missing // 2, missing - missing // 2)).movedim(-1, dim)
            x = x.unfold(dim, span, 1)[..., ::dilation]
        windows = self._drawn(x.movedim(1, weight.dim() - 1), weight.dim() - 1)
        return windows.reshape(len(windows), groups, -1).transpose(0, 1), by_group, bias

    def _drawn(self, x: Tensor, row_dims: int) -> Tensor:
        """Some rows, each of which is the last `row_dims` dimensions."""
        places = x.shape[:-row_dims]
        chosen = torch.randperm(math.prod(places), generator=self._random, device="cpu")[:_WINDOWS_DRAWN]
        return x[torch.unravel_index(chosen, places)]


def _addends(product: fx.Node) -> list[fx.Node]:
    """What a product adds to its result, or else what the one op that reads that adds to it."""
    if product.target is aten.addmm.default:
        return [] if product.kwargs else product.all_input_nodes[:1]
    while len(product.users) == 1:
        (user,) = product.users
        if user.target is aten.add.Tensor and not user.kwargs:
            return [each for each in user.all_input_nodes if each is not product]
        if user.target not in (aten.view.default, aten._unsafe_view.default):
            break
        product = user
    return []


def _merged(weight: Tensor, start: int) -> Tensor:
    """A view of the weight with its dimensions from `start` on as one, in the order of memory."""
    order = sorted(range(start, weight.dim()), key=weight.stride().__getitem__, reverse=True)
    return weight.permute(*range(start), *order).flatten(start)


def _recurrent_rows(read: Read, args: Any, results: list[Tensor]) -> Tensor | None:
    """What a recurrent weight multiplies, `[time, batch, terms]`. A projection's rows are in no result."""
    if read.operand is not None:
        x: Tensor = args[1]
        return x
    hidden_weights: Any = read.node.args[4]
    if read.view not in hidden_weights:
        return None
    direction = hidden_weights.index(read.view)
    return torch.cat([args[2][0][direction, None], results[0].chunk(len(hidden_weights), -1)[direction]])


def _thinned(sample: Sample, lots: Tensor) -> tuple[Sample, Tensor]:
    """Keeps the finite rows that drew the highest lots, and those with the largest elements."""
    peaks = sample.x.abs().amax((0, 2)).double()
    finite = peaks.isfinite().nonzero()[:, 0]
    largest = peaks[finite].argsort(descending=True, stable=True)[:_LARGEST_ROWS]
    ranks = lots[finite].index_fill(0, largest, torch.inf)
    chosen = finite[ranks.argsort(descending=True, stable=True)[:ROWS]]
    return replace(sample, x=sample.x[:, chosen]), lots[chosen]
