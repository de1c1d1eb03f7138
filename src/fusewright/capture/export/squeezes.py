"""Tracing takes it, without a guard, that `squeeze` leaves a dynamic size alone. This finds where it did."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.ir.program import leaves
from fusewright.lowering.nodes import origin_of
from fusewright.lowering.preconditions import RANK_FROM_DATA
from fusewright.program.aliasing import aten
from fusewright.support import torch_private

SQUEEZES = ("squeeze", "squeeze_", "squeeze_copy")
_ON_THE_HOST: dict[str, Any] = {"dtype": torch.int64, "device": torch.device("cpu")}


@dataclass(frozen=True)
class Assumption:
    """A trace is right only if the condition `holds`, which rules out a `size` of 1. `call` says who relied on that.

    It is None if only a size of 0 is ruled out, which PyTorch's symbols cannot say.
    """

    holds: Any
    size: Any
    call: str


def sizes_from_data(value: Any) -> frozenset[Any]:
    """The symbols that stand for data, in a number or in the shape of a tensor."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    is_traced = isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return frozenset(free_unbacked_symbols(value) if is_traced else ())


def is_from_data(size: Any) -> bool:
    """Whether a size depends on data, and may be 1."""
    return bool(sizes_from_data(size)) and not torch_private.statically_known_true(size != 1)


def squeezed_dims(operands: Sequence[Any]) -> list[int]:
    """The dimensions that a `squeeze` with these operands drops if their size is 1."""
    values = list(leaves(operands))
    rank = next(each.dim() for each in values if isinstance(each, torch.Tensor))
    named = [each % rank for each in values if isinstance(each, int) and -rank <= each < rank]
    return named if named or any(isinstance(each, list | tuple) for each in operands) else list(range(rank))


def _kept_sizes(module: fx.GraphModule) -> Iterator[tuple[fx.Node, int, Any]]:
    """Each squeeze of the graph and its subgraphs, with each dimension and dynamic size that it kept."""
    for graph in [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]:
        for node in list(graph.nodes):
            if getattr(node.target, "namespace", "") == "aten" and str(node.target).split(".")[1] in SQUEEZES:
                operands: Any = fx.map_arg((*node.args, *node.kwargs.values()), lambda each: each.meta.get("val"))
                for dim in squeezed_dims(operands) if isinstance(operands[0], torch.Tensor) else ():
                    size = operands[0].shape[dim]
                    if isinstance(size, torch.SymInt) and not torch_private.statically_known_true(size == 1):
                        yield node, dim, size


def _call_at(node: fx.Node) -> str:
    origin = origin_of(node)
    return f"squeeze at {origin.file}:{origin.line}" if origin.file else "squeeze"


def assumptions_in(module: fx.GraphModule) -> list[Assumption]:
    return [Assumption(size != 1, size, _call_at(node)) for node, _, size in _kept_sizes(module)]


def check_sizes_from_data(module: fx.GraphModule) -> None:
    """Has a graph fail where a squeeze meets a size from data that is 1, since what follows was traced for its rank."""
    for node, dim, size in _kept_sizes(module):
        if is_from_data(size):
            graph = node.graph
            message = f"{_call_at(node)} {RANK_FROM_DATA}"
            with graph.inserting_before(node):
                found = graph.call_function(aten.sym_size.int, (node.args[0], dim))
                number = graph.call_function(aten.scalar_tensor.default, (found,), _ON_THE_HOST)
                holds = graph.call_function(aten.ne.Scalar, (number, 1))
                check = graph.call_function(aten._assert_async.msg, (holds, message))
            with node.all_input_nodes[0].meta["val"].fake_mode:
                values = size, torch.empty((), **_ON_THE_HOST), torch.empty((), dtype=torch.bool, device="cpu"), None
            for added, value in zip((found, number, holds, check), values, strict=True):
                added.meta = {"stack_trace": node.meta.get("stack_trace"), "val": value}
            assert graph.owning_module is not None
            graph.owning_module.recompile()


def remove_checks(module: fx.GraphModule) -> None:
    """Drops such checks from a captured graph that is right op by op, whatever the rank."""
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in each.graph.find_nodes(op="call_function", target=aten._assert_async.msg):
            if RANK_FROM_DATA in str(node.args[1]):
                (holds,) = node.all_input_nodes
                for part in (node, holds, *holds.all_input_nodes):
                    each.graph.erase_node(part)
        each.recompile()
