"""A later process loads a graph's code without tracing it, and only if nothing that it depends on has changed."""

import copy

import pytest
import torch
from helpers import run_python
from torch import nn
from torch.autograd import forward_ad

import fusewright
from fusewright.capture.dynamo import backend


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 3)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).relu()) + torch.tensor([1.0, 2.0, 3.0])


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"options": {"freeze": True}}])
@torch.no_grad()
def test_inference_with_other_weights_and_sizes(restart, options):
    for start, rows in enumerate([5, 7 if "dynamic" in options else 5]):
        model, x = Model().eval(), torch.randn(rows, 6)
        torch.testing.assert_close(restart(model, **options)(x), model(x))
        assert bool(restart.traces) == (start == 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_with_its_backward_and_its_updates_of_buffers(restart, dynamic):
    for start in range(2):
        twin = copy.deepcopy(model := Model())
        for each in (model, restart(twin, dynamic=dynamic)):
            each(torch.arange(30.0).view(5, 6).sin()).square().sum().backward()
        states = [[*each.buffers(), *(weight.grad for weight in each.parameters())] for each in (twin, model)]
        torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)
        assert bool(restart.traces) == (start == 0)


def test_training_with_a_size_from_data(restart):
    def function(x, weight):
        return (x[x[:, 0] > 0] @ weight).tanh().sum()

    weight = torch.randn(4, 3, requires_grad=True)
    for start, x in enumerate([torch.randn(9, 4), -torch.rand(9, 4), torch.rand(9, 4)]):
        losses = restart(function, fullgraph=True)(x, weight), function(x, weight)
        torch.testing.assert_close(*((loss, torch.autograd.grad(loss, weight)) for loss in losses))
        assert bool(restart.traces) == (start == 0)


def test_a_loaded_backward_takes_batched_gradients_and_tangents(restart):
    def function(x):
        return x.sin() * x

    x = torch.randn(3, requires_grad=True)
    restart(function)(x).sum().backward()
    compiled, slopes = restart(function), (x.cos() * x + x.sin()).detach()
    torch.testing.assert_close(
        torch.autograd.grad(compiled(x), x, torch.eye(3), is_grads_batched=True)[0], slopes.diag()
    )
    result = compiled(x)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(result, x, forward_ad.make_dual(torch.ones(3), torch.full((3,), 2.0)))
        torch.testing.assert_close(forward_ad.unpack_dual(gradient).tangent, 2 * slopes)
    assert not restart.traces


def updating(x, y):
    x.mul_(2)
    return x[1:], x @ y.T + y.sum()


def test_each_thing_that_changes_the_result_is_in_the_key(restart):
    def plain():
        return torch.arange(16.0).view(4, 4), torch.ones(4, 4)

    def overlapping():
        return (x := plain()[0]), x.view(4, 4)

    variants = [
        (plain, torch.enable_grad),
        (lambda: (plain()[0].T, plain()[1]), torch.enable_grad),
        (lambda: (plain()[0][:3], plain()[1]), torch.enable_grad),
        (lambda: [each.double() for each in plain()], torch.enable_grad),
        (overlapping, torch.enable_grad),
        (plain, lambda: torch.autocast("cpu", torch.bfloat16)),
        (plain, lambda: torch.autocast("cpu", torch.float16)),
        (plain, torch.no_grad),
        (plain, torch.inference_mode),
    ]
    for start in range(2):
        for make, context in variants:
            with context():
                ours, eagers = make(), make()
                got, wanted = restart(updating)(*ours), updating(*eagers)
            torch.testing.assert_close((got, ours), (wanted, eagers), check_stride=True)
            assert got[0].data_ptr() == ours[0][1:].data_ptr() and len(restart.traces) == 1 - start


def test_constants_options_and_targets_are_in_the_key(restart, monkeypatch):
    x = torch.arange(4)
    for number in (1, 1.0, True, 2, -0.0, 0.0):
        torch.testing.assert_close(1 / restart(lambda x, n=number: x * n)(x), 1 / (x * number))
        assert restart.traces
    for options, target in [({}, "host"), ({"freeze": True}, "host"), ({}, "sse2")]:
        monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
        restart(updating, options=options)(torch.ones(2, 2), torch.ones(2, 2))
        assert restart.traces


def test_a_guard_that_fails_is_a_miss_and_one_that_holds_is_installed(restart, monkeypatch):
    trace = backend.trace_functional

    def guarding(module, *args, **kwargs):
        size = module.graph.find_nodes(op="placeholder")[0].meta["example_value"]
        bool(size > 10)
        return trace(module, *args, **kwargs)

    monkeypatch.setattr(backend, "trace_functional", guarding)
    counts = []
    for lengths in ([20], [30, 40], [30, 5]):
        compiled = restart(lambda x: x.sin(), dynamic=True)
        for length in lengths:
            compiled(torch.ones(length))
        counts.append(len(restart.traces))
    assert counts == [1, 0, 1]


@torch.library.custom_op("warm_starts::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * 2


@pytest.mark.parametrize("function", [double, opaque])
def test_code_that_may_change_unseen_is_never_kept(restart, function):
    for _ in range(2):
        assert restart(lambda x: function(x) + 1)(torch.ones(2)).tolist() == [3, 3] and restart.traces


def test_a_damaged_entry_is_a_miss_and_is_replaced(restart, tmp_path):
    counts = []
    for is_damaged in (False, True, False):
        for path in tmp_path.glob("*.fwkernel") if is_damaged else ():
            path.write_bytes(path.read_bytes()[:-9] + b"\0" * 9)
        assert restart(lambda x: x * 3)(torch.ones(2)).tolist() == [3, 3]
        counts.append(len(restart.traces))
    assert counts == [1, 1, 0]


def test_a_loaded_graph_keeps_its_checks_its_fallbacks_and_the_users_line(restart):
    def function(x, indices):
        return torch.linalg.matrix_exp(x)[indices] + x[3]

    for _ in range(2):
        compiled, x = restart(function, dynamic=True), torch.eye(5)
        torch.testing.assert_close(compiled(x, torch.tensor([1, 2])), function(x, torch.tensor([1, 2])))
        with pytest.raises(fusewright.FusewrightError, match=r"index out of range.*test_warm_starts\.py"):
            compiled(x, torch.tensor([1, 7]))
    assert not restart.traces


def test_whoever_asks_for_logs_gets_them(restart):
    torch._logging.set_logs(output_code=True)
    try:
        for _ in range(2):
            restart(updating)(torch.ones(2, 2), torch.ones(2, 2))
            assert restart.traces
    finally:
        torch._logging.set_logs()


def test_a_second_process_traces_and_compiles_nothing(tmp_path):
    source = """
import torch, fusewright
from fusewright.capture.dynamo import backend
traces, trace = [], backend.trace_functional
backend.trace_functional = lambda *args, **named: traces.append(1) or trace(*args, **named)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
torch.compile(model, backend="fusewright", dynamic=True)(torch.ones(3, 4)).sum().backward()
print(len(traces), fusewright.stats()["kernels_compiled"] > 0, model[0].weight.grad.sum().item())
"""
    first, second = (
        run_python(source, FUSEWRIGHT_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed).stdout.split() for seed in "12"
    )
    assert (first[:2], second) == (["1", "True"], ["0", "False", first[2]])
