"""Loops and branches, from a rule down to native code. Custom ops stand for the graphs that will need them."""

import itertools
import sys

import pytest
import torch
from helpers import settled_stats
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import loader, pipeline
from fusewright.host.ir import Launch
from fusewright.host.printer import host_text
from fusewright.ir.algebra.bounds import nonnegative
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.buffer import Strided
from fusewright.ir.control import branch, for_loop, while_loop
from fusewright.ir.printer import step_text
from fusewright.ir.program import Call
from fusewright.llvm.target import host_target
from fusewright.lowering.table import RULES, Lowering, read
from fusewright.report.profile import profile_of
from fusewright.report.timeline import timeline_of


@torch.library.custom_op("control_flow::ruled", mutates_args=())
def ruled(state: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    raise AssertionError("each test gives it a rule")


ruled.register_fake(lambda state, other: torch.empty_like(state))


@pytest.fixture
def compile_rule(monkeypatch):
    def compile_rule(rule, *examples):
        monkeypatch.setitem(RULES, torch.ops.control_flow.ruled.default, rule)
        graph = make_fx(lambda state, other: (ruled(state * 1, other) + 1,), tracing_mode="symbolic")(*examples)
        return pipeline.compile_graph(graph, host_target())

    return compile_rule


def both_ways(compilation):
    return loader.load(compilation, trusts_layouts=False), loader.interpreter(compilation)


def body_of(op, name):
    return Lowering(name, op.origin, op.results)


def recurrence(op, state, rows):
    """`for row in rows: total = -(total + row) * state`, through a temporary that could take `state`'s place."""
    total, number, body = op.define(op.result, lambda at: read(state, at)), Symbol("row", 0, 0), body_of(op, "step")
    product = body.define(
        body.temporary(state.dtype, state.sizes),
        lambda at: (read(total, at) + read(rows, [number, *at])) * read(state, at),
    )
    body.steps.append(Call(len, (product,), {}, None, op.origin, None))  # so that it is stored
    body.update(total, lambda at: -read(product, at))
    op.steps.append(for_loop(rows.sizes[0], body.steps, op.origin, number))


def test_a_loop_has_an_index_a_symbolic_count_and_a_carried_value(compile_rule):
    compilation = compile_rule(recurrence, torch.randn(7), torch.randn(5, 7))
    assert "For row < s" in host_text(compilation.host)
    for run in both_ways(compilation):
        for count, width in [(5, 7), (2, 40), (31, 3)]:
            state, rows = torch.rand(width), torch.randn(count, width)
            total = state
            for row in rows:
                total = -(total + row) * state
            torch.testing.assert_close(run([state, rows]), [total + 1])


def collatz(op, start, _):
    """Counts the steps from the first element of `start` down to 1."""
    steps = op.define(op.result, lambda at: read(0, at, torch.int64))
    number = op.define(op.temporary(torch.int64, ()), lambda at: read(start, [0]))
    goes_on = op.define(op.temporary(torch.bool, ()), lambda at: read(number, at) > 1)
    loop, even, odd = (body_of(op, name) for name in ("loop", "even", "odd"))
    is_odd = loop.define(loop.temporary(torch.bool, ()), lambda at: (read(number, at) & 1).eq(1))
    odd.update(number, lambda at: read(number, at) * 3 + 1)
    even.update(number, lambda at: (read(number, at).to(torch.float64) / 2).to(torch.int64))
    loop.steps.append(branch(is_odd.buffer, odd.steps, even.steps, op.origin))
    loop.update(steps, lambda at: read(steps, at) + 1)
    loop.update(goes_on, lambda at: read(number, at) > 1)
    op.steps.append(while_loop(goes_on.buffer, loop.steps, op.origin))
    assert "\n  else:\n    ruled" in step_text(op.steps[-1])


@pytest.mark.parametrize(("start", "steps"), [(1, 0), (2, 1), (27, 111)])
def test_a_branch_in_a_loop_that_data_ends(compile_rule, start, steps):
    given = [torch.tensor([start, 0]), torch.zeros(3)]
    for run in both_ways(compile_rule(collatz, *given)):
        before = settled_stats()
        assert run(given)[0].tolist() == [steps + 1] * 2
        allocated, freed = (fusewright.stats()[name] - before[name] for name in ("allocations", "deallocations"))
        assert allocated == freed + 1 == 4 + steps


def test_reports_show_both_branches_and_time_what_ran(compile_rule):
    given = [torch.tensor([8, 0]), torch.zeros(3)]
    compilation = compile_rule(collatz, *given)
    timeline = timeline_of(compilation.host, {each.handle.name: 0 for each in compilation.kernels})
    assert timeline.text == host_text(compilation.host) and "\n    Else:\n      Launch" in timeline.text
    profile = profile_of(compilation.host, lambda watcher: loader.interpreter(compilation)(given, watcher=watcher))
    assert sum(row.gbps is not None for row in profile) == len(timeline.steps) - 1  # no number was odd


def guarded_read(op, state, other):
    """`other[: len(state)] if state[0] > 0 else state`"""
    result, taken = op.define(op.result, lambda at: read(state, at)), body_of(op, "taken")
    flag = op.define(op.temporary(torch.bool, ()), lambda at: read(state, [0]) > 0)
    taken.update(result, lambda at: read(other, at))
    op.steps.append(branch(flag.buffer, taken.steps, (), op.origin))


def test_a_body_s_accesses_are_checked_only_if_it_runs(compile_rule):
    for run in both_ways(compile_rule(guarded_read, torch.ones(4), torch.ones(6))):
        assert run([torch.ones(4), torch.arange(6.0)])[0].tolist() == [1, 2, 3, 4]
        assert run([-torch.ones(4), torch.ones(2)])[0].tolist() == [0] * 4
        with pytest.raises(IndexError, match="elements 0 to 3 are used of a tensor whose memory holds 2"):
            run([torch.ones(4), torch.ones(2)])


def test_a_view_that_a_body_makes_lasts_one_iteration(compile_rule):
    seen = []

    def calls_python(op, state, rows):
        op.define(op.result, lambda at: read(state, at))
        number = Symbol("row", 0, 0)
        row = Strided(rows.buffer, rows.sizes[1:], rows.strides[1:], number * rows.strides[0])
        # The lists take many slots, one of which the view gets next.
        body = [Call(seen.append, (each,), {}, None, op.origin, None) for each in ([[number]] * 20, row)]
        op.steps.append(for_loop(rows.sizes[0], body, op.origin, number))

    rows = torch.randn(5, 7)
    for run in both_ways(compile_rule(calls_python, rows[0].clone(), rows)):
        seen.clear()
        run([rows[0], rows])
        assert [each[0][0] for each in seen[::2]] == [*range(5)] and torch.equal(torch.stack(seen[1::2]), rows)
        unshared = [rows.clone()]
        assert {sys.getrefcount(seen[at]) for at in range(1, 10, 2)} == {sys.getrefcount(unshared[0])}


def shifted_sum(op, state, other):
    """`state * 2 + (state[len(other):] * 3)[0] if state[0] > 0 else state * 2`, with each product stored."""
    doubled, taken = op.define(op.temporary(state.dtype, state.sizes), lambda at: read(state, at) * 2), body_of(op, "t")
    result = op.define(op.result, lambda at: read(state, at) * 0)
    flag = op.define(op.temporary(torch.bool, ()), lambda at: read(state, [0]) > 0)
    rest = taken.temporary(state.dtype, [state.sizes[0] - other.sizes[0]])
    rest = taken.define(rest, lambda at: read(state, [at[0] + other.sizes[0]]) * 3)
    taken.steps.append(Call(len, (rest,), {}, None, op.origin, None))
    taken.update(result, lambda at: read(rest, [0]))
    op.steps.append(branch(flag.buffer, taken.steps, (), op.origin))
    op.steps.append(Call(len, (doubled,), {}, None, op.origin, None))
    op.update(result, lambda at: read(result, at) + read(doubled, at))


def test_a_size_that_is_negative_in_a_branch_not_taken_leaves_the_arena_whole(compile_rule):
    compilation = compile_rule(shifted_sum, torch.ones(900), torch.ones(6))
    assert all(nonnegative(each.nbytes) for each in compilation.host.arena_buffers())
    for run in both_ways(compilation):
        assert run([torch.ones(40), torch.ones(6)])[0].tolist() == [6] * 40
        assert run([-torch.ones(40), torch.ones(100_000)])[0].tolist() == [-1] * 40


def test_a_body_may_not_define_what_exists_outside_it(compile_rule):
    def defines_twice(op, state, _):
        op.define(op.result, lambda at: read(state, at))
        body = body_of(op, "again")
        body.define(op.result, lambda at: read(state, at) * 2)
        op.steps.append(for_loop(2, body.steps, op.origin))

    with pytest.raises(fusewright.FusewrightError, match="which exists outside"):
        compile_rule(defines_twice, torch.ones(4), torch.ones(6))


def test_a_profile_has_each_branch_that_some_run_took(compile_rule):
    starts = (8, 8, 3, 8, 8)  # only 3 meets an odd number
    given = itertools.cycle([[torch.tensor([start, 0]), torch.zeros(3)] for start in starts])
    compilation = compile_rule(collatz, torch.tensor([8, 0]), torch.zeros(3))
    run = loader.interpreter(compilation)
    profile = profile_of(compilation.host, lambda watcher: run(next(given), watcher=watcher))
    launches = sum(isinstance(each, Launch) for each in compilation.host.walk())
    assert sum(row.gbps is not None for row in profile) == launches
