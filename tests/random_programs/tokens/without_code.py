"""Traces and rewrites a program's graphs as Fusewright does, and then runs them through ATen, with no LLVM."""

from fusewright import pipeline
from fusewright.capture.dynamo.backend import Compiled, capture
from fusewright.gpu.placement import place
from fusewright.support.trace import Trace
from random_programs.kinds import BACKEND, Kind
from random_programs.routes import compile_together
from random_programs.tokens.recording import record


def compile_without_code(program, seen):
    """`seen` gains each graph that is rewritten."""

    def rewrite(graph, frozen=None):
        seen.append(graph)
        return pipeline._rewrite(graph, frozen, place(graph, None), Trace()).module.forward

    def compile_aten(graph, is_forward, weights):
        run = rewrite(graph)
        return Compiled(lambda inputs: run(*inputs))

    if program.kind == Kind(BACKEND):
        # Odd seeds say that their weights will not change, as a Program does.
        weights = [at for at, name in enumerate(program.inputs) if name in program.weights]
        return rewrite(record(program.function(), program.arguments(0)), weights if program.seed % 2 else None)
    return compile_together([program], lambda *traced: capture(*traced, compile_aten), through_dynamo=False)
