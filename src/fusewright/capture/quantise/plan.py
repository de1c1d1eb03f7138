"""Decides which format each weight gets, and which weights share the rounding of their activations."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from fusewright.capture.quantise.networks import reading_bytes
from fusewright.capture.quantise.uses import Operand, Use, as_filters, find_uses
from fusewright.gpu.targets import GpuTarget
from fusewright.ir.routines.integer import INT8_FILTERS, INTEGER_FORMATS, FilterFormat
from fusewright.ir.routines.quantised import INT4, INT8, WEIGHT_FORMATS, WeightFormat
from fusewright.llvm.target import Target
from fusewright.support.errors import OptionError
from fusewright.support.options import BFLOAT16, QUANTIZE_FORMATS, Quantize
from fusewright.support.torch_private import storage_of
from fusewright.targets import AnyTarget

# A weight stays as it is unless padding leaves it at most this share of its bytes.
_LARGEST_SHARE = 0.75
# This share of the weights at 8 bits brings "int4" to 4.5 bits for each, as llama.cpp's Q4_0 takes.
_WIDENED_SHARE = 1 / 15

# The position of a weight, and "" for what takes its place there, or "scales" or "factors" for a further input.
Part = tuple[int, str]


@dataclass(frozen=True)
class Choice:
    """The format of one weight, which is None if it stays as it is. `reason` says why it is wider than was asked for.

    `factors` are those that its family must keep, and `is_fitted` says whether they come from real inputs.
    """

    position: int
    name: str
    use: Use
    format: str | None
    reason: str | None = None
    factors: torch.Tensor | None = None
    is_fitted: bool = False

    @property
    def integers(self) -> WeightFormat | FilterFormat | None:
        return INTEGER_FORMATS.get(self.format or "")

    @property
    def is_filters(self) -> bool:
        return self.format == INT8_FILTERS.name


@dataclass(frozen=True)
class Plan:
    """The choices for the weights of a graph. If it `is_final`, code has been compiled for them.

    A *family* is the integer weights that multiply the same activations, such as Q, K and V. They share factors.
    """

    choices: list[Choice]
    families: list[list[Choice]]
    is_final: bool = False

    @property
    def uses(self) -> dict[int, Use]:
        """Those of the weights that are to be rounded, by position."""
        return {each.position: each.use for each in self.choices if each.format}

    @property
    def groups(self) -> list[list[Choice]]:
        """The weights that are rounded together: each family, and each other weight alone. Earlier layers are first."""
        groups = [*self.families, *([each] for each in self.choices if each.integers is None)]
        return sorted(groups, key=lambda group: min(len(each.use.earlier_weights) for each in group))

    def with_formats(self, formats: Mapping[int, str | None]) -> "Plan":
        """The plan with these formats by position. A weight that is no longer integers leaves its family."""
        choices = {each.position: replace(each, format=formats[each.position]) for each in self.choices}
        families = (
            [choices[each.position] for each in family if choices[each.position].integers] for family in self.families
        )
        return Plan(list(choices.values()), [family for family in families if family])


def plan_quantisation(
    graph: fx.Graph,
    names: Mapping[int, Sequence[str]],
    quantize: Quantize,
    target: AnyTarget,
    arguments: Collection[int],
    tables: Collection[int] = (),
    *,
    calibrates: bool = False,
) -> Plan:
    """Chooses a format for each weight that the graph multiplies or looks up.

    `names` are those of the input at each position that is a weight. A tied weight has several.
    `arguments` are the positions of the caller's inputs, and `tables` of the weights that are known not to be learnt.
    """
    uses = find_uses(graph, names, arguments)
    inputs = graph.find_nodes(op="placeholder")
    formats = {at: _widest([asked_format(quantize, name) for name in names[at]]) for at in uses}
    for at in (at for at in uses if formats[at]):
        device = inputs[at].meta["val"].device
        if device.type != "cpu" or isinstance(target, GpuTarget):
            place = f"the target is {target.name}" if device.type == "cpu" else f"{names[at][0]} is on {device}"
            raise OptionError(
                f"quantize is not supported on a GPU, or any device but the CPU, and {place}; "
                "there, convert the model with model.to(torch.bfloat16) instead"
            )
    reasons = {at: "it is a fixed table: it is no parameter" for at in uses if at in tables and formats[at]}
    formats |= dict.fromkeys(reasons)
    if quantize == INT4.name:
        sensitive = _sensitive({at: use for at, use in uses.items() if formats[at]})
        formats |= dict.fromkeys(sensitive, INT8.name)
        reasons |= sensitive
    if calibrates and isinstance(target, Target):
        filters = _filters(graph, {at: use for at, use in uses.items() if formats[at] == INT8.name}, target)
        uses |= filters
        formats |= dict.fromkeys(filters, INT8_FILTERS.name)
    for at in (at for at, use in uses.items() if formats[at] and not if_smaller(formats[at], use)):
        reasons[at] = f"{formats[at]} would save under a quarter of its bytes"
        formats[at] = None
    choices = [Choice(at, names[at][0], use, formats[at], reasons.get(at)) for at, use in uses.items()]
    return Plan(choices, _families([each for each in choices if each.integers]))


def _filters(graph: fx.Graph, uses: Mapping[int, Use], target: Target) -> dict[int, Use]:
    """The new uses of those weights whose convolutions are to read images of bytes."""
    matrices = {at: matrix for at, use in uses.items() if (matrix := as_filters(use)) is not None}
    nodes = {read.node: matrix for at, matrix in matrices.items() for read in uses[at].reads}
    chosen = reading_bytes(graph, nodes, target) if nodes else set()
    return {
        at: replace(
            uses[at], matrix=matrix, operands=[Operand(each.node.all_input_nodes[0], 1) for each in uses[at].reads]
        )
        for at, matrix in matrices.items()
        if all(each.node in chosen for each in uses[at].reads)
    }


def asked_format(quantize: Quantize, name: str) -> str | None:
    answer = quantize(name) if callable(quantize) else quantize
    if answer is not None and (not isinstance(answer, str) or answer not in QUANTIZE_FORMATS):
        known = ", ".join(map(repr, QUANTIZE_FORMATS))
        raise OptionError(f"quantize gave the unknown format {answer!r} for {name}; it must give {known} or None")
    return answer


def public_name(format_name: str | None) -> str | None:
    """The name by which a user asks for a format."""
    return INT8.name if format_name == INT8_FILTERS.name else format_name


def _widest(formats: Sequence[str | None]) -> str | None:
    return max(formats, key=[INT4.name, INT8.name, BFLOAT16, None].index)


def _sensitive(uses: Mapping[int, Use]) -> dict[int, str]:
    """A tied embedding, whose errors go straight into the logits, and the smallest matrices, each with that reason.

    Each layer adds about as much error as any other, so a small one is the cheapest to make exact.
    """
    chosen = {at: "it is a tied embedding" for at, use in uses.items() if use.is_looked_up and use.operands}
    sizes = {at: math.prod(use.matrix.sizes) for at, use in uses.items() if at not in chosen}
    room = sum(sizes.values()) * _WIDENED_SHARE
    for at in sorted((at for at in sizes if if_smaller(INT8.name, uses[at])), key=sizes.__getitem__):
        room -= sizes[at]
        if room >= 0:
            chosen[at] = "it is one of the smallest matrices"
    return chosen


def if_smaller(name: str | None, use: Use) -> str | None:
    """The format, unless it would save too little of the weight's bytes."""
    if name == INT8_FILTERS.name:  # it is there to keep the images in bytes
        return name
    elements = math.prod(use.matrix.sizes)
    if (numbers := WEIGHT_FORMATS.get(name or "")) is None:
        nbytes = elements * torch.bfloat16.itemsize
    else:
        nbytes = sum(dtype.itemsize * math.prod(sizes) for dtype, sizes in numbers.parts(use.matrix.sizes))
    return name if nbytes <= elements * use.dtype.itemsize * _LARGEST_SHARE else None


def _operand_key(operand: Operand) -> object:
    """A key that is equal for operands that are the same view of one tensor."""
    example = operand.node.meta["val"]
    return storage_of(example), str((example.shape, example.stride(), example.storage_offset())), operand.dim


def _families(choices: Sequence[Choice]) -> list[list[Choice]]:
    family_of = {each.position: [each] for each in choices}
    first_reader: dict[object, int] = {}
    for choice, operand in ((each, operand) for each in choices for operand in each.use.operands):
        other = family_of[first_reader.setdefault((_operand_key(operand), choice.is_filters), choice.position)]
        own = family_of[choice.position]
        if own is not other:
            other += own
            family_of.update(zip((each.position for each in own), itertools.repeat(other)))
    return list({id(family): family for family in family_of.values()}.values())
