"""Copies that are made for where their result lies, and not for its values."""

import pytest
import torch
from helpers import compilation_of, loaded
from torch import fx

from fusewright import pipeline
from fusewright.capture.passes.unfused import unfused
from fusewright.llvm.target import host_target


def _copy_of_input(x):
    return x.clone()


def _copy_of_part(x):
    return (x * 2)[1:].clone()


def _computed_then_written(x):
    doubled = x[:-1].sin().cumsum(0) * 2
    x[1:].copy_(doubled)
    return doubled


@pytest.mark.parametrize("make", [_copy_of_input, _copy_of_part, _computed_then_written])
def test_what_aten_reads_of_a_fresh_tensor_is_aligned(make):
    def function(x):
        return (torch.ops.aten.median.default(make(x)),)

    x, addresses = torch.randn(34)[1:], []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            addresses.extend([args[0].data_ptr()] if op is torch.ops.aten.median.default else [])
            return op(*args, **(kwargs or {}))

    expected, run = function(x.clone()), loaded(function, x)
    with Spy():
        torch.testing.assert_close(run([x]), [*expected])
    assert addresses and addresses[0] % 16 == 0


def test_a_copy_of_what_is_aligned_is_still_dropped():
    for start, launches in ((4, 1), (3, 2)):
        compilation = compilation_of(lambda x: (x.cumsum(0)[start:].clone().median(),), torch.randn(32))  # noqa: B023
        assert len(compilation.kernels) == launches


def test_pinned_memory_is_made_by_aten():
    module = torch.fx.experimental.proxy_tensor.make_fx(lambda: (torch.zeros(3),), tracing_mode="fake")()
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.zeros.default)
    node.update_kwarg("pin_memory", True)
    (call,) = pipeline.compile_graph(module, host_target()).fallbacks
    assert call.kwargs["pin_memory"] and "pinned" in call.reason


@pytest.mark.parametrize("method", ["copy_", "add"])
def test_a_graph_that_writes_into_pinned_memory_runs_unfused(method):
    graph, reasons = fx.Graph(), []
    x = graph.placeholder("x")
    graph.output(graph.call_method(method, (graph.call_function(torch.empty, (3,), {"pin_memory": True}), x)))
    run = unfused(fx.GraphModule({}, graph), lambda _, reason: reasons.append(reason))
    assert (run is not None) == any("pinned" in each for each in reasons) == (method == "copy_")
