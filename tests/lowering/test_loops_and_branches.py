"""`cond`, `while_loop`, `scan` and `map` against eager: in the backend, the interpreter, Programs and archives."""

import copy
import random

import pytest
import torch
from helpers import run_python
from torch import cond, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import fusewright
from fusewright import loader, pipeline
from fusewright.host.ir import Allocate, For, If, While, bodies, runs_only_kernels, walk


def zero():
    return torch.zeros((), dtype=torch.int64)


def by_data(x, w):
    return cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.cos(), (x,))


def by_size(x, w):
    return cond(x.shape[0] > 4, lambda x: x @ w, lambda x: x * 2, (x,)) + 1


def until_small(x, w):
    return while_loop(lambda n, x: x.abs().max() > 0.01, lambda n, x: (n + 1, (x @ w).tanh() / 4), (zero(), x))


def never(x, w):
    return while_loop(lambda x: x.sum() > 1e9, lambda x: (x @ w,), (x,))


def swapping(x, w):
    def body(n, a, b):
        return n + 1, b.clone(), a.flip(0) + b / 2

    return while_loop(lambda n, a, b: n < 5, body, (zero(), x, x @ w))


def counting_in_python(x, w):
    count, y = while_loop(lambda n, y: n < x.shape[0], lambda n, y: (n + 1, y / 2 + n), (0, x.clone()))
    return y * count


def picking_rows(x, w):
    def body(n, total):
        row = n.item()
        torch._check(row < x.shape[0])
        return n + 1, (total @ w).tanh() + x.select(0, row)

    return while_loop(lambda n, total: n < x.shape[0], body, (zero(), x.new_zeros(8)))


def running(x, w):
    return scan(lambda carry, row: ((carry @ w + row).tanh(), carry * row), x.new_zeros(8), x)


def backwards_by_column(x, w):
    return scan(lambda carry, column: (carry / 2 + column, carry.sum()), x.new_ones(x.shape[0]), x, dim=1, reverse=True)


def mapped(x, w):
    return map_rows(lambda row, w: (row @ w).softmax(0), x, w)


def nested(x, w):
    def row_by_row(carry, row):
        inner = while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y @ w / 2), (zero(), row.clone()))[1]
        chosen = cond(inner.sum() > 0, lambda y: y + carry, lambda y: y - carry, (inner,))
        return chosen.tanh(), map_rows(lambda column: column @ chosen, w)

    return scan(row_by_row, x.new_zeros(8), x)


def convolving(x, w):
    def body(n, image):
        return n + 1, torch.conv2d(image, w[:4].reshape(2, 2, 8, 1)[:, :, :3], padding=(1, 0)).relu()

    return while_loop(lambda n, image: n < 2, body, (zero(), torch.stack([x, -x])[None]))


FUNCTIONS = [
    *(by_data, by_size, until_small, never, swapping, counting_in_python, picking_rows),
    *(running, backwards_by_column, mapped, nested, convolving),
]


class WithWeight(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        return self.function(x, self.weight)


@pytest.fixture
def compilations(monkeypatch):
    made, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *a, **k: made.append(compile_graph(*a, **k)) or made[-1])
    return made


def assert_planned(host):
    """Nothing in it calls Python, and no body allocates."""
    inner = [each for control in host.walk() for body in bodies(control) for each in walk(body)]
    assert any(isinstance(each, For | While | If) for each in host.walk()) and runs_only_kernels(host)
    assert all(each.is_in_arena for each in inner if isinstance(each, Allocate))


@pytest.mark.parametrize("function", FUNCTIONS)
@torch.no_grad()
def test_the_backend_and_the_interpreter(function, compilations, monkeypatch):
    model, inputs = WithWeight(function), [torch.randn(6, 8), -torch.rand(3, 8), torch.rand(19, 8)]
    expected = list(map(model, inputs))
    for is_native in (True, False):
        torch.compiler.reset()
        if not is_native:
            monkeypatch.setattr(loader, "find_support", lambda: None)
        torch._dynamo.mark_dynamic(inputs[0], 0)
        compiled = torch.compile(model, backend="fusewright", fullgraph=True, options={"freeze": is_native})
        torch.testing.assert_close(list(map(compiled, inputs)), expected, check_stride=True)
        assert_planned(compilations[-1].host)


@pytest.mark.parametrize("function", FUNCTIONS)
@torch.no_grad()
def test_a_program_and_its_archive(function, tmp_path):
    model = WithWeight(function)
    program = fusewright.compile(model, (torch.randn(6, 8),), dynamic_shapes=({0: Dim.DYNAMIC},))
    program.save(tmp_path / "loop.fw")
    assert not program.report.fallbacks
    assert_planned(program._instance.executables.first.plan.host)
    loaded = [fusewright.load(tmp_path / "loop.fw", recompile) for recompile in (False, True)]
    for x in (-torch.rand(2, 8), torch.rand(11, 8)):
        torch.testing.assert_close([each(x) for each in (program, *loaded)], [model(x)] * 3)
    assert program.profile(x).rows


@pytest.mark.parametrize("function", [running, mapped, nested])
@torch.no_grad()
def test_no_rows_give_eagers_answer_or_its_refusal(function):
    model, empty = WithWeight(function), torch.randn(0, 8)
    program = fusewright.compile(model, (torch.randn(6, 8),), dynamic_shapes=({0: Dim.DYNAMIC},))
    try:
        wanted = model(empty)
    except RuntimeError:
        with pytest.raises((RuntimeError, IndexError, AssertionError)):
            program(empty)
    else:
        torch.testing.assert_close(program(empty), wanted)


@pytest.mark.parametrize("function", [by_data, until_small, running, mapped])
def test_a_body_may_use_a_global_tensor_and_make_constants(function):
    weight, x = torch.randn(8, 8) / 3, torch.rand(5, 8)

    def scaled(x):
        rows = map_rows(lambda row: row * torch.tensor([2.0]), x)
        return function(scan(lambda carry, row: (carry + 1, row + torch.tensor(0.5)), x.new_zeros(()), rows)[1], weight)

    torch.testing.assert_close(fusewright.compile(scaled, x)(x), scaled(x))


def test_a_weight_that_only_a_body_reads_is_packed_ahead(compilations):
    fusewright.compile(WithWeight(running), (torch.randn(6, 8),))
    assert len(compilations[0].freezing.packings) == 1


def test_gradients_through_a_scan_and_a_branch():
    model = WithWeight(lambda x, w: running(by_data(x, w), w)[1].square().sum())
    twin, x = copy.deepcopy(model), torch.rand(6, 8)
    model(x).backward()
    torch.compile(twin, backend="fusewright", fullgraph=True)(x).backward()
    torch.testing.assert_close(twin.weight.grad, model.weight.grad)


def test_each_iteration_draws_other_numbers():
    def draws(x):
        total = while_loop(lambda n, y: n < 400, lambda n, y: (n + 1, y + torch.randn_like(y)), (zero(), x[0].clone()))[
            1
        ]
        return map_rows(lambda row: torch.rand_like(row), x), total

    rows, total = torch.compile(draws, backend="fusewright", fullgraph=True)(torch.zeros(5, 1000))
    assert len(rows.unique(dim=0)) == 5 and 18 < total.std() < 22


def test_a_fault_in_a_body_is_raised_only_if_the_body_runs():
    table, far = torch.arange(4.0), torch.tensor([9])
    program = fusewright.compile(
        lambda x: cond(x > 0, lambda x: x + table[far], lambda x: -x, (x,)), torch.tensor([-1.0])
    )
    assert program(torch.tensor([-2.0])) == 2
    with pytest.raises(IndexError, match="index"):
        program(torch.tensor([2.0]))


def test_a_row_that_is_not_there_is_refused():
    def rows(x, count):
        def body(n, total):
            return n + 1, total + x.select(0, n.item())

        return while_loop(lambda n, total: n < count, body, (zero() - 2, x.new_zeros(3)))[1]

    x, compiled = torch.randn(4, 3), torch.compile(rows, backend="fusewright", fullgraph=True)
    torch.testing.assert_close(compiled(x, torch.tensor(4)), x.sum(0) + x[-2:].sum(0))
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        compiled(x, torch.tensor(5))


def test_branches_of_different_shapes_and_ops_without_rules_go_through_aten():
    def uneven(x):
        solved = cond(x.sum() > 0, lambda x: torch.linalg.matrix_exp(x).contiguous(), lambda x: x * 2, (x,))
        return cond(x.sum() > 0, lambda x: x[:2] + 1, lambda x: x[:3] - 1, (solved,))

    compiled = torch.compile(uneven, backend="fusewright", fullgraph=True)
    for x in (torch.rand(4, 4), -torch.rand(4, 4)):
        torch.testing.assert_close(compiled(x), uneven(x))


@pytest.mark.parametrize("seed", range(12))
def test_carried_values_that_read_each_other_are_replaced_all_at_once(seed):
    draw = random.Random(seed)
    steps = [
        torch.clone,
        lambda x: x.T.contiguous(),
        lambda x: x.roll(1, 0),
        lambda x: x.softmax(0),
        lambda x: (x @ x).tanh(),
    ]
    plans = [(draw.choice(steps), draw.randrange(3), draw.choice([None, *range(3)])) for _ in range(3)]

    def body(n, *values):
        return n + 1, *(
            step(values[one]) if other is None else step(values[one]) - values[other] for step, one, other in plans
        )

    values = [torch.randn(17, 17) / 4 for _ in range(3)]
    expected = (zero(), *values)
    for _ in range(3):
        expected = body(*expected)
    compiled = torch.compile(
        lambda *values: while_loop(lambda n, *_: n < 3, body, (zero(), *values)), backend="fusewright"
    )
    torch.testing.assert_close(compiled(*values), expected, atol=1e-4, rtol=1e-4)


def test_ctrl_c_stops_a_loop_that_never_ends():
    """The signal comes from another thread, which therefore must get to run."""
    source = """
import signal, threading, torch, fusewright
from torch._higher_order_ops import while_loop
program = fusewright.compile(lambda x: while_loop(lambda x: x > 0, lambda x: (x - 1,), (x,)), torch.tensor(3.0))
threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    program(torch.tensor(float("inf")))
except KeyboardInterrupt:
    print(int(program(torch.tensor(2.0))[0]), "stopped")
"""
    assert run_python(source).stdout == "0 stopped\n"
