"""Frozen weights that are rounded once. Their codes are packed like a matrix of their own, beside the floats.

    a column of that matrix:   [group] [scale | tap | word]

A call then reads half the bytes, and the floats only for a tile that fails its test.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from fusewright.cpu.int16.groups import frozen_blocks, group_of, groups_in
from fusewright.cpu.int16.rounding import round_last_dimension
from fusewright.ir.buffer import Buffer
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import PLAIN, RoundedOnce

# So many weights are rounded at a time, so that the steps stay in cache.
_WEIGHTS_AT_ONCE = 1 << 18


def product_of_words(contraction: Contraction) -> Contraction:
    """The contraction with its matrix of codes and scales as the right operand, which says where those lie."""
    assert isinstance(contraction.rhs_format, RoundedOnce)
    group = groups_in(contraction, *frozen_blocks(contraction))
    sizes = (contraction.batch, contraction.columns, group.in_depth * (1 + group.words))
    words = Buffer("words", torch.int32, sizes, (0, 0, 0))
    return replace(contraction, rhs=words.whole, rhs_format=PLAIN, packed=contraction.rhs_format.codes)


def words_in_a_column(sizes: tuple[int, ...], kc: int, tc: int | None) -> int:
    """For a weight of these sizes, `[batch, columns, *taps, k]`."""
    group = group_of(math.prod(sizes[2:-1]), sizes[-1], kc, tc)
    assert isinstance(group.in_depth, int)
    return group.in_depth * (1 + group.words)


def round_weight(weight: torch.Tensor, kc: int, tc: int | None) -> torch.Tensor:
    """The matrix of codes and scales of a `[batch, columns, *taps, k]` view, as `[batch, columns, word]`."""
    words = weight.new_empty((*weight.shape[:2], words_in_a_column(weight.shape, kc, tc)), dtype=torch.int32)
    step = max(_WEIGHTS_AT_ONCE // weight[:, 0].numel(), 1)
    for columns, into in zip(weight.split(step, 1), words.split(step, 1), strict=True):
        into.copy_(_rounded_columns(columns.flatten(0, 1), kc, tc).view_as(into))
    return words


def _rounded_columns(columns: torch.Tensor, kc: int, tc: int | None) -> torch.Tensor:
    columns = columns.reshape(len(columns), -1, columns.shape[-1])
    _, taps, depth = columns.shape
    room = 2 * group_of(taps, depth, kc, tc).words_per_tap

    def grouped(terms: torch.Tensor) -> torch.Tensor:
        """As `[column, group, term]`, with zeros where a group has room left."""
        terms = F.pad(terms, (0, -depth % kc, 0, -taps % (tc or taps)))
        terms = terms.unflatten(2, (-1, kc)).unflatten(1, (-1, tc or taps))
        return F.pad(terms.transpose(2, 3), (0, room - kc)).flatten(3).flatten(1, 2).contiguous()

    counts = grouped(torch.ones_like(columns[:1], dtype=torch.float32)).sum(-1, keepdim=True)
    scales, codes = round_last_dimension(grouped(columns.float()), counts)
    return torch.cat([scales.view(torch.int32), codes.view(torch.int32)], -1)
