"""Compiles some programs of one kind as one graph, by the route that the kind names.

Each function here returns a callable that takes all the programs' inputs in order, and returns all their outputs.
"""

import operator
import tempfile
from pathlib import Path

import torch
from torch import fx
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import fusewright
from random_programs.kinds import FREEZE, PROGRAM, RECOMPILED


def _joined(programs):
    functions = [program.function() for program in programs]

    def calls(*tensors):
        remaining, pairs = iter(tensors), zip(programs, functions, strict=True)
        return tuple(each for program, call in pairs for each in call(*(next(remaining) for _ in program.inputs)))

    return calls


def _are_weights(programs):
    return [name in program.weights for program in programs for name in program.inputs]


def _examples(programs):
    return [each for program in programs for each in program.arguments(0)]


def _through_dynamo(programs, backend, options):
    first, *others = programs
    torch.compiler.reset()
    if not others:
        return torch.compile(first.function(), backend=backend, dynamic=first.dynamic, options=options)
    # Dynamo must see each op: it refuses an opaque call that makes a size from data and does not return it.
    return torch.compile(_joined(programs), backend=backend, dynamic=first.dynamic, fullgraph=True, options=options)


def _without_dynamo(programs, backend, options):
    """Hands the backend a graph of one call, for AOTAutograd to trace. With static sizes Dynamo would add only time."""

    def compile_for(inputs):
        graph = fx.Graph()
        call = graph.call_function(_joined(programs), tuple(graph.placeholder(f"x{at}") for at in range(len(inputs))))
        count = sum(len(program.outputs) for program in programs)
        graph.output(tuple(graph.call_function(operator.getitem, (call, at)) for at in range(count)))
        mode = FakeTensorMode(shape_env=ShapeEnv())
        # The mode reuses these while they live, and would otherwise make the inputs' sizes symbolic.
        _fakes = [mode.from_tensor(each, static_shapes=True) for each in inputs]
        with tracing(TracingContext(mode)):
            compiler, extras = torch._dynamo.lookup_backend(backend), {"options": options} if options else {}
            return compiler(fx.GraphModule({}, graph), list(inputs), **extras)

    compiled = []

    def compile_once_and_call(*inputs):
        if not compiled:
            compiled.append(compile_for(inputs))
        return compiled[0](*inputs)

    return compile_once_and_call


class _Model(torch.nn.Module):
    """Holds the weights, and takes the other inputs."""

    def __init__(self, programs):
        super().__init__()
        self._calls, self._are_weights = _joined(programs), _are_weights(programs)
        for at, tensor in enumerate(_examples(programs)):
            if self._are_weights[at]:
                self.register_buffer(f"weight{at}", tensor)

    def passed(self, inputs):
        return tuple(each for each, is_weight in zip(inputs, self._are_weights, strict=True) if not is_weight)

    def forward(self, *passed):
        remaining, places = iter(passed), enumerate(self._are_weights)
        return self._calls(*(self.get_buffer(f"weight{at}") if held else next(remaining) for at, held in places))


def _served(programs, backend):
    model, route, shapes = _Model(programs), programs[0].kind.route, None
    examples = model.passed(_examples(programs))
    if programs[0].dynamic:
        inputs = model.passed([each for program in programs for each in program.inputs.values()])
        shapes = (tuple(dict.fromkeys(each.varying_dims, torch.export.Dim.AUTO) for each in inputs),)
    if backend != "fusewright":
        torch.compiler.reset()
        exported = torch.export.export(model, tuple(map(torch.clone, examples)), dynamic_shapes=shapes)
        served = torch.compile(exported.module(check_guards=False), backend=backend, dynamic=False)
        served(*map(torch.clone, examples))  # so that it traces now, as `fusewright.compile` does
    else:
        served = fusewright.compile(model, examples, dynamic_shapes=shapes)
        if route != PROGRAM:
            with tempfile.TemporaryDirectory() as folder:
                served.save(path := Path(folder) / "program.fw")
                del served  # or the loaded one would share its library
                served = fusewright.load(path, recompile=route == RECOMPILED)
    return lambda *inputs: served(*model.passed(inputs))


def compile_together(programs, backend, *, through_dynamo):
    """Another backend stands for PyTorch without us: it is given what `torch.export` makes of a served program."""
    first = programs[0]
    if first.is_served:
        return _served(programs, backend)
    options = {"freeze": True} if first.kind.route == FREEZE and backend == "fusewright" else None
    return (_through_dynamo if through_dynamo or first.dynamic else _without_dynamo)(programs, backend, options)
