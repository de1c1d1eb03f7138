"""The contenders that go through `torch.compile`, and eager beside them."""

from functools import partial

import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

BACKENDS = {
    "dynamo": ("eager", None),
    "inductor": ("inductor", None),
    "inductor-freeze": ("inductor", {"freezing": True}),
    "inductor-max-autotune": ("inductor", {"freezing": True, "max_autotune": True}),
    "fusewright": ("fusewright", None),
    "fusewright-freeze": ("fusewright", {"freeze": True}),
    "fusewright-freeze-wide": ("fusewright", {"freeze": True, "narrow_weights": False}),
}


def compile_and_call(contender, function, args):
    """Returns the compiled function and what its first call gave."""
    backend, options = BACKENDS[contender]
    graphs = counters["stats"]["unique_graphs"]
    # With `fullgraph`, a graph break or the recompile limit is an error and not a switch to eager.
    compiled = torch.compile(function, backend=backend, options=options, fullgraph=True, dynamic=False)
    # Dynamo reads the freezing switch while it traces, which is before `options` take effect.
    with inductor_config.patch(freezing="freezing" in (options or {})):
        outputs = compiled(*args)
    if counters["stats"]["unique_graphs"] != graphs + 1:
        raise RuntimeError(f"{contender} did not compile exactly one graph of its own")
    return compiled, outputs


def prepare_calls(contenders, function, args):
    """A ready call per contender. Calls prepared earlier lose their compiled code."""
    torch.compiler.reset()
    return {
        name: partial(function if name == "eager" else compile_and_call(name, function, args)[0], *args)
        for name in contenders
    }
