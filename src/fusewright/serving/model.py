"""A captured model: all that a program is compiled from, and all that an archive must hold."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import fx

from fusewright.serving.signature import Signature
from fusewright.serving.weights import Weights


@dataclass(eq=False)
class Model:
    """The graph takes the signature's leaves and then the weights, in order. It returns a flat list.

    It is as `torch.export` records it, before decomposition, and may write into its inputs.
    """

    signature: Signature
    weights: Weights
    make_graph: Callable[[], fx.GraphModule]

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The names of the weights."""
        return list(self.weights.slots)

    @functools.cached_property
    def graph(self) -> fx.GraphModule:
        return self.make_graph()


def note_line(node: fx.Node, file: str, line: int) -> None:
    """Gives a node the user's line, in the form that tracing passes on."""
    if file and not file.startswith("<eval_with_key>"):
        node.meta["stack_trace"] = f'File "{file}", line {line}'
