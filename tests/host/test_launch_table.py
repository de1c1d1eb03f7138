"""The native path must agree with the interpreter, counters included."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import pipeline
from fusewright.cpu.target import host_target
from fusewright.host.interpreter import Interpreter
from fusewright.host.table import LaunchTable


def program(x, weight, rows):
    hidden = (x @ weight).softmax(0)
    picked = (hidden @ weight.t())[rows]
    return picked, picked[1:].t(), x[:, ::2], hidden.sum(0), x.shape[0] * 2


def arguments(length, row=1):
    return [torch.randn(length, 48), torch.randn(48, 70), torch.tensor([0, row, -1])]


@pytest.fixture(scope="module")
def runners():
    compilation = pipeline.compile_graph(make_fx(program, tracing_mode="symbolic")(*arguments(9)), host_target())
    interpreter, table = (pipeline.load(compilation, trusts_layouts=trusts) for trusts in (False, True))
    assert (type(interpreter), type(table)) == (Interpreter, LaunchTable)
    return interpreter, table


def counted(runner, args):
    before = fusewright.stats()
    results = runner(args)
    after = fusewright.stats()
    return (
        results,
        [after[key] - before[key] for key in ("allocations", "deallocations")],
        after["last_call_peak_bytes"],
    )


@pytest.mark.parametrize("length", [9, 2, 3000, 9])
def test_results_and_counters(runners, length):
    args = arguments(length)
    interpreted, native = (counted(runner, args) for runner in runners)
    torch.testing.assert_close(native, interpreted, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(native[0], program(*args), rtol=1e-4, atol=1e-4)


def test_a_fault_names_its_op_and_returns_the_arena(runners):
    with pytest.raises(IndexError, match=r"aten\.index"):
        runners[1](arguments(9, row=9))
    assert fusewright.stats()["arena_bytes_in_use"] == 0
