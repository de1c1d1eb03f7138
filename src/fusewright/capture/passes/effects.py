"""Removes the tokens that tracing threads through ops with effects, such as the check in `linalg.inv`.

Host code keeps the order of those ops without them.
"""

import operator

import torch
from torch import fx


def remove_tokens(module: fx.GraphModule, count: int) -> None:
    """Unwraps each op with effects, and drops the first `count` inputs and results, which are the tokens."""
    graph = module.graph
    output = graph.output_node()
    output.args = (output.args[0][count:],)  # type: ignore[index]
    for node in [each for each in graph.nodes if getattr(each.target, "__name__", "") == "with_effects"]:
        _unwrap(node)
    placeholders = graph.find_nodes(op="placeholder")
    for token in placeholders[:count]:
        if token.users:  # a subgraph takes it
            with graph.inserting_after(placeholders[-1]):
                made = graph.call_function(torch.ops.aten.empty.memory_format, ([0],), {"device": "cpu"})
            token.replace_all_uses_with(made, propagate_meta=True)
        graph.erase_node(token)
    module.recompile()


def _unwrap(node: fx.Node) -> None:
    graph = node.graph
    token, op, *args = node.args
    _, *examples = node.meta["val"]
    is_tuple = len(examples) > 1
    with graph.inserting_before(node):
        call = graph.call_function(op, tuple(args), node.kwargs)  # type: ignore[arg-type]
    call.meta = node.meta | {"val": tuple(examples) if is_tuple else examples[0]}
    for part in list(node.users):
        number = part.args[1]
        assert part.target is operator.getitem
        assert isinstance(number, int)
        if number and is_tuple:
            part.args = call, number - 1
        else:
            part.replace_all_uses_with(call if number else token)  # type: ignore[arg-type]
            graph.erase_node(part)
    graph.erase_node(node)
