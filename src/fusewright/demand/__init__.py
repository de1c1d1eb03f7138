"""Computes only the rows that a graph's results depend on. `docs/padding.md` describes it.

`support.py` finds where values are zero, and `reads.py` where they are read. `packing.py` then writes the graph again.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import fx

from fusewright.demand.facts import PRODUCTS, Facts
from fusewright.demand.notes import Note, computed_padding, notes_on
from fusewright.demand.packing import Packer, packed_products
from fusewright.demand.reads import Analysis
from fusewright.ir.program import leaves
from fusewright.lowering.nodes import example_of
from fusewright.lowering.table import aten
from fusewright.support import torch_private

__all__ = ["NOTES", "Note", "Skipping", "skip_unread_rows"]

# Where the metadata of a graph that has been through the pass already has its notes.
NOTES = "fusewright_skipped_rows"


class Skipping(NamedTuple):
    module: fx.GraphModule
    notes: tuple[Note, ...] = ()


def skip_unread_rows(module: fx.GraphModule, frozen: Collection[int] = ()) -> Skipping:
    """A graph with the same results, which is a new one if it skips anything.

    It may be the joint graph of forward and backward. `frozen` lists the inputs that will not change.
    """
    first = next((node for node in module.graph.nodes if node.target in PRODUCTS), None)
    fake_mode = getattr(first and example_of(first), "fake_mode", None)
    if fake_mode is None or fake_mode.shape_env is None or not all(map(_is_supported, module.graph.nodes)):
        return Skipping(module)
    facts = Facts(module, frozen)
    analysis = Analysis(facts)
    if (padding := computed_padding(analysis)) and facts.gradients:
        # The results show every token. But backward can still leave out those that the loss did not use.
        analysis = Analysis(facts, padding.tokens)
    products = packed_products(analysis)
    notes = notes_on(analysis, products, padding)
    if not products:
        return Skipping(module, notes)
    with fake_mode.shape_env.suppress_guards(), fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        graph = Packer(analysis, products, fake_mode).run()
    return Skipping(torch_private.with_graph(module, graph), notes)


def _is_supported(node: fx.Node) -> bool:
    """Whether it is on the CPU, and writes to nothing but an input, at the end. Nodes can then be made late."""
    schema = torch_private.schema(node.target)
    if schema is not None and schema.is_mutable and node.target is not aten.copy_.default:
        return False
    return all(each.is_cpu for each in leaves(example_of(node)) if isinstance(each, torch.Tensor))
