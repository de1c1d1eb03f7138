"""A backend that traces and rewrites graphs as Fusewright does, and then runs them through ATen with no LLVM."""

from fusewright.capture.dynamo.backend import Compiled, capture


def backend_without_code(seen):
    """`seen` gains each graph that it runs."""

    def rewrite(graph, is_forward, weights):
        seen.append(graph)
        return Compiled(lambda inputs: graph.forward(*inputs))

    return lambda module, inputs: capture(module, inputs, rewrite)
