"""A captured model: all that a program is compiled from, and all that an archive must hold."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from fusewright.capture.export.aliasing import Aliases
from fusewright.capture.export.signature import FixedSlot, Signature, Symbols, TensorSlot
from fusewright.capture.export.weights import Weights
from fusewright.quantisation.summary import WeightReport


@dataclass(eq=False)
class Model:
    """The graph takes the signature's leaves and then the weights, in order. It returns a flat list.

    It is as `torch.export` records it, before decomposition, and may write into its inputs.
    """

    signature: Signature
    weights: Weights
    make_graph: Callable[[], fx.GraphModule]
    rounded: Sequence[WeightReport] = ()  # what `quantize` made of the weights that it covers
    # Each fixes some symbols, and gets a version of its own that is tried before the general one.
    specialised: Sequence[Symbols] = ()
    is_trusted: bool = True  # unless it came from someone else's archive

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The names of the weights."""
        return list(self.weights.slots)

    @functools.cached_property
    def graph(self) -> fx.GraphModule:
        return self.make_graph()

    @functools.cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.graph)

    @functools.cached_property
    def passed(self) -> int:
        """How many inputs of a version come before the weights: the leaves that are not fixed, and derived symbols."""
        signature = self.signature
        return sum(not isinstance(slot, FixedSlot) for slot in signature.slots) + len(signature.derived_symbols)

    @functools.cached_property
    def devices(self) -> set[torch.device]:
        slots = (*self.signature.slots, *self.weights.slots.values())
        return {slot.device for slot in slots if isinstance(slot, TensorSlot)}


def note_line(node: fx.Node, file: str, line: int) -> None:
    """Gives a node the user's line, in the form that tracing passes on."""
    if file and not file.startswith("<eval_with_key>"):
        node.meta["stack_trace"] = f'File "{file}", line {line}'
