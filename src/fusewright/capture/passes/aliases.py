"""Results that are views of an input that the graph mutates.

Functionalisation takes them from the input's new value. With symbolic sizes, AOTAutograd then applies their strides and
offset to the input itself, which picks the wrong elements if the two lie differently. So they are taken from the input.
"""

import operator
from typing import Any, cast

from torch import fx

from fusewright.lowering.nodes import add_call
from fusewright.lowering.table import aten


def view_inputs_directly(graph: fx.Graph, facts: Any) -> None:
    """Rebuilds each result that views a mutated input on that input itself.

    `facts` are AOTAutograd's. The graph returns effect tokens, then inputs to write back, then the results.
    """
    output = graph.output_node()
    tokens = len(facts.tokens)
    written_later = facts.mutated_inp_runtime_indices
    inputs = graph.find_nodes(op="placeholder")[tokens:]
    outputs = list(cast(Any, output.args[0]))
    writes = {node.args[0]: node for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for at, result in enumerate(facts.output_info, tokens + len(written_later)):
        if result.output_type.name != "alias_of_input" or facts.input_info[result.base_idx].mutates_metadata:
            continue
        base = inputs[result.base_idx]
        if base in writes:
            new_value = writes[base].args[1]
            base = writes[base]
        elif result.base_idx in written_later:
            new_value = outputs[tokens + written_later.index(result.base_idx)]
        else:
            continue
        if (views := _views_between(new_value, outputs[at])) is not None:
            for view in views:
                origin = {"stack_trace": view.meta.get("stack_trace")}
                base = add_call(view.target, (base, *view.args[1:]), view.kwargs, before=output, meta=origin)
            outputs[at] = base
    output.args = (tuple(outputs),)


def _views_between(base: Any, node: Any) -> list[fx.Node] | None:
    views: list[fx.Node] = []
    while node is not base:
        if node.target is not operator.getitem and not getattr(node.target, "is_view", False):
            return None
        views.insert(0, node)
        node = node.args[0]
    return views
