"""A captured model: all that a program is compiled from, and all that an archive must hold."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from fusewright.program.aliasing import Aliases
from fusewright.program.layouts import reads_in_graph
from fusewright.program.signature import FixedSlot, Signature, TensorSlot
from fusewright.program.sizes import Condition, Symbols, all_hold
from fusewright.program.weights import Weights
from fusewright.quantisation.summary import WeightReport
from fusewright.support.precision import HIGHEST, Precision


@dataclass(eq=False)
class Case:
    """A graph that the model's own Python gave, for the sizes that meet `conditions`.

    It takes the signature's leaves and then the weights, in order, and returns a flat list. It is as `torch.export`
    records it, before decomposition, and may write into its inputs.
    """

    make_graph: Callable[[], fx.GraphModule]
    conditions: Sequence[Condition] = ()

    @classmethod
    def of(cls, graph: fx.GraphModule, conditions: Sequence[Condition] = ()) -> "Case":
        return cls(lambda: graph, conditions)

    @functools.cached_property
    def graph(self) -> fx.GraphModule:
        return self.make_graph()

    @functools.cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.graph)


@dataclass(eq=False)
class Model:
    """Graphs over one signature and one set of weights.

    The first case is the example's. There are others only if the model's Python does otherwise where a size is 0 or 1.
    """

    signature: Signature
    weights: Weights
    cases: Sequence[Case]
    rounded: Sequence[WeightReport] = ()  # what `quantize` made of the weights that it covers
    # Each fixes some symbols, and gets a version of its own that is tried before the general one.
    specialised: Sequence[Symbols] = ()
    is_trusted: bool = True  # unless it came from someone else's archive
    files: Mapping[str, bytes] = field(default_factory=dict)  # such as a tokenizer; nothing compiled reads them
    precision: Precision = HIGHEST  # as it was set when the model was captured

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The names of the weights."""
        return list(self.weights.slots)

    def case_for(self, symbols: Symbols) -> Case:
        """The case that serves these sizes, if the signature admits them."""
        return next((case for case in self.cases if all_hold(case.conditions, symbols)), self.cases[0])

    def with_layouts_read_by_ops(self) -> "Model":
        """Adds the ops' reads of an argument's strides to the signature, so that a call needs no graph."""
        signature = self.signature
        reads = (read for case in self.cases for read in reads_in_graph(case.graph, len(signature.slots)))
        of_tensors = (read for read in reads if isinstance(signature.slots[read.leaf], TensorSlot))
        return replace(
            self, signature=replace(signature, layout_reads=list(dict.fromkeys([*signature.layout_reads, *of_tensors])))
        )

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
