"""The pass that proves accesses in bounds, its verifier, and the checks that it leaves to the host."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import traced
from ir.test_index_algebra import Nest as RandomNest
from ir.test_index_algebra import value
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import loader, pipeline
from fusewright.host.printer import host_text
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.forms import Forms
from fusewright.ir.algebra.index import Symbol, Var
from fusewright.ir.algebra.intervals import Nest, moves
from fusewright.ir.buffer import Strided
from fusewright.ir.safety.accesses import check_accesses
from fusewright.ir.verify import verify_accesses
from fusewright.llvm.target import host_target
from fusewright.lowering.graph import lower
from fusewright.lowering.rules.attention import ragged_attention
from fusewright.lowering.table import RULES, aten, read
from fusewright.support.errors import SizeError, VerificationError


@pytest.mark.parametrize("seed", range(30))
def test_an_interval_holds_every_value(seed):
    loops = RandomNest(seed)
    nest = Nest(axis.extent for axis in loops.axes if not moves(axis.extent))
    for _ in range(25):
        index, values = loops.index(loops.random.randint(0, 2))
        low, high = nest.interval(index)
        assert not moves(low) and not moves(high)
        for point, found in zip(loops.points, values, strict=True):
            assert value(low, point) <= found <= value(high, point)
            assert not nest.proves(low - value(low, point) - 1)


def test_indices_share_a_form_only_if_they_are_renamings():
    n, m = Symbol("n", 1, 4), Symbol("m", 1, 4)
    forms = Forms()

    def variants():
        i, j, k = Var(n), Var(n), Var(m)
        ragged = Var(i + 1)
        sums = [i + j, 2 * i, i - j, i + k, i + j + 1, i * j, i * i, i + n, i + m, i - ragged, j - ragged]
        compounds = [build(j + i, 3) - 2 * each for build in arith.BUILDERS.values() for each in (i, j, Var(n))]
        return [forms.of(each) for each in (*sums, *compounds)]

    first = variants()
    assert variants() == first
    assert len(set(first)) == len(first)


def _shifted_read(op, x):
    op.define(op.result, lambda at: read(x, [at[0] + 1]))


def _read_before(op, x):
    op.define(op.result, lambda at: read(x, [arith.maximum(at[0] - 1, -1)]))


def _long_store(op, x):
    op.define(op.result, lambda at: read(x, at))
    op.update(Strided(op.result, x.sizes, (2,), 0), lambda at: read(x, at))


@pytest.mark.parametrize("faulty_rule", [_shifted_read, _read_before, _long_store])
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_a_faulty_rule_cannot_leave_its_buffers(faulty_rule, mode):
    graph = make_fx(lambda x: (x.neg(),), tracing_mode=mode)(x := torch.ones(5))
    with mock.patch.dict(RULES, {aten.neg.default: faulty_rule}):
        program, compilation = lower(graph), pipeline.compile_graph(graph, host_target())
    verify_accesses(checked := check_accesses(program))
    with pytest.raises(VerificationError, match=r"neither a proof nor a check.*aten\.neg"):
        verify_accesses(replace(checked, checks=checked.checks[:-1]))
    for run in (loader.load(compilation, trusts_layouts=True), loader.interpreter(compilation)):
        with pytest.raises(SizeError, match=r"whose memory holds 5, in aten\.neg"):
            run([x])


def test_a_sound_access_does_not_vouch_for_one_that_is_nearly_like_it():
    graph = make_fx(lambda x: (x.abs().neg().abs(),), tracing_mode="symbolic")(x := torch.ones(5))
    with mock.patch.dict(RULES, {aten.neg.default: _shifted_read}):
        compilation = pipeline.compile_graph(graph, host_target())
    with pytest.raises(SizeError, match=r"whose memory holds 5, in aten\.neg"):
        loader.interpreter(compilation)([x])


def test_rows_that_no_sequence_owns_are_proved_in_bounds():
    """With no sequence the views are empty, but the kernel still zeroes every row."""

    def attend(x, offsets):
        return ragged_attention(x, x, x, offsets, offsets, 3, 3, None, None, 0.0, 1.0, False, True, None, None, 0.0)

    program = lower(traced(attend, torch.ones(6, 2, 8), torch.zeros(1, dtype=torch.int64)))
    (step,) = program.steps
    assert not check_accesses(program).checks
    shifted = replace(step, result=replace(step.result, offset=1))
    assert check_accesses(replace(program, steps=[shifted])).checks


def test_a_faulty_rule_is_stopped_when_weights_are_folded():
    graph = traced(lambda x, weight: (x + weight.neg(),), x := torch.ones(5), torch.ones(5))
    with mock.patch.dict(RULES, {aten.neg.default: _shifted_read}):
        compilation = pipeline.compile_graph(graph, host_target(), frozen=[1])
    assert compilation.freezing.folding.checks
    with pytest.raises(SizeError):
        loader.load(compilation, trusts_layouts=True)([x, x.clone()])


def _network(x, weight, filters):
    x = torch.nn.functional.conv2d(x, filters, stride=2).relu()
    x = torch.nn.functional.max_pool2d(x, 3, 2, 1).flatten(2).transpose(1, 2)
    x = torch.nn.functional.layer_norm(x @ weight, [8]).unsqueeze(1)
    return (torch.cat([torch.nn.functional.scaled_dot_product_attention(x, x, x), x.flip(2)], 2),)


def test_ordinary_layers_are_proved():
    inputs = torch.ones(2, 3, 15, 17), torch.ones(4, 8), torch.ones(4, 3, 3, 3)
    assert not pipeline.compile_graph(traced(_network, *inputs), host_target()).host.checks


def test_a_check_comes_before_every_kernel():
    def update_then_select(x, y, n):
        x.add_(1)
        return y[n] * 2

    x, y = torch.zeros(3), torch.ones(8, 6)
    program = fusewright.compile(
        update_then_select, (x.clone(), y, 4), dynamic_shapes=(None, None, torch.export.Dim.DYNAMIC)
    )
    with pytest.raises(
        IndexError, match=r"index 8 is out of bounds for dimension 0 with size 8, in .*test_bounds_pass"
    ):
        program(x, y, 8)
    assert not x.any()
    assert program(x, y, 7).tolist() == [2] * 6 and x.all()


def test_a_size_from_data_is_checked_once_it_is_known():
    def place(x, mask):
        return x.slice_scatter(x[mask] * 2, 0, 0, 3)

    fast, x = torch.compile(place, backend="fusewright", fullgraph=True), torch.arange(6.0)
    torch.testing.assert_close(fast(x, x > 2), place(x, x > 2))
    for mask in (x > 3, x > 1):
        with pytest.raises(RuntimeError):
            fast(x, mask)


def test_checks_are_printed():
    graph = make_fx(lambda x, y: (x.select_scatter(y, 0, 2),), tracing_mode="symbolic")(torch.ones(4, 5), torch.ones(5))
    text = host_text(pipeline.compile_graph(graph, host_target()).host)
    assert re.search(r"  (s\d+) = x_1\.size\(0\);.* check 3 <= \1\b", text)


def test_a_check_that_waits_for_data_does_not_replace_one_that_is_due_at_once():
    program = lower(make_fx(lambda x: (x[5] * 2,), tracing_mode="symbolic")(torch.ones(9)))
    due = check_accesses(replace(program, checks=())).checks[-1]
    late = replace(due, values=(Symbol("from_data", 0, 1),))
    assert due in check_accesses(replace(program, checks=(late,))).checks
