"""The harness must report a fault of each kind that it claims to look for."""

from unittest import mock

import pytest
import torch
from differences import Difference
from long_runs import FAILED, NOT_COMPILED, PASSED, SHARED, Journal

from fusewright.ir import expr
from fusewright.lowering.table import RULES, aten, read
from fusewright.runtime import frozen
from fusewright.runtime.cpython.program import NativeProgram
from fusewright.serving import program as served
from random_programs import compare, guards, oracle, run
from random_programs.generate import Program
from random_programs.inputs import Input
from random_programs.kinds import ARCHIVE, BACKEND, FREEZE, GRADIENTS, PROGRAM, Kind
from random_programs.known_faults import known_fault


def written(line, kind=Kind(), *, shapes=([4, 5],), traits="dense", weights=(), error=1e-6, seed=0):  # noqa: B008
    program = Program(seed, kind)
    program.inputs = {f"x{at}": Input(at + 1, shape, torch.float32, traits) for at, shape in enumerate(shapes)}
    program.lines, program.outputs, program.errors = [f"v0 = {line}"], ["v0"], {"v0": error}
    program.weights, program.operand_error = list(weights), 0
    return program


def verdict_on(program):
    return compare.judge([program])[0]


def outcomes(*programs):
    journal = Journal()
    run._check(programs, journal)
    return [journal.status(str(program.seed)) for program in programs]


def swapping(op, other):
    return mock.patch.dict(RULES, {op: RULES[other]})


def test_a_wrong_value_fails_its_own_program_only():
    with swapping(aten.sin.default, aten.tanh.default):
        assert outcomes(written("x0.sin()"), written("x0.cos()", seed=1)) == [FAILED, PASSED]


def test_a_wrong_gradient():
    program = written("x0.sin()", Kind(GRADIENTS), traits="trained")
    assert not verdict_on(program).failure
    with swapping(aten.cos.default, aten.tanh.default):
        assert list(verdict_on(program).failure) == ["run 0, the gradient of x0"]


def test_a_lost_nan():
    def relu(op, x):
        op.define(op.result, lambda at: expr.where(read(x, at) > 0, read(x, at), 0))

    program = written("(x0 - x0).relu()", Kind(non_finite=True), traits="non-finite")
    assert not verdict_on(program).failure
    with mock.patch.dict(RULES, {aten.relu.default: relu}):
        assert list(verdict_on(program).failure) == ["run 0, v0"]


@pytest.mark.parametrize("route", [FREEZE, PROGRAM])
def test_wrongly_packed_weights(route):
    program, pack = written("x0 @ x1", Kind(route), shapes=([4, 5], [5, 6]), weights=["x1"]), frozen.pack
    assert not verdict_on(program).failure
    with mock.patch.object(frozen, "pack", lambda weight, *args, **named: pack(weight * 2, *args, **named)):
        assert list(verdict_on(program).failure) == ["run 0, v0"]


def test_an_archive_that_holds_another_program():
    other = served.compile(lambda *passed: (passed[0] + 2,), torch.ones(4, 5))
    with mock.patch.object(served.Program, "save", lambda _, path, save=served.Program.save: save(other, path)):
        assert list(verdict_on(written("x0 + 1", Kind(ARCHIVE))).failure) == ["run 0, v0"]


def test_a_program_that_answers_where_eager_raises_or_that_stays_broken():
    program = written("x0 + x1", Kind(PROGRAM, dynamic=True), shapes=([(4, 5, 1, 0, 2, 4)], [(4, 5, 1, 0, 2, 3)]))
    assert verdict_on(program).remarks.count(compare.REFUSED) == 1
    with mock.patch.object(compare, "compile_together", lambda *_, **__: lambda x, y: (x + y[0] * 0,)):
        assert "run 5 answers" in verdict_on(program).failure

    def add_until_refused(x, y, refusals=[]):  # noqa: B006
        refusals += [x] * (x.shape != y.shape)
        return (x + y[: 2 if refusals else None],)

    with mock.patch.object(compare, "compile_together", lambda *_, **__: add_until_refused):
        assert list(verdict_on(program).failure) == ["run 0 after the others raises"]


def test_a_program_that_compiles_in_a_call():
    def late(*inputs):
        return served.compile(lambda x: (x + 1,), inputs)(*inputs)

    with mock.patch.object(compare, "compile_together", lambda *_, **__: late):
        assert list(verdict_on(written("x0 + 1", Kind(PROGRAM))).failure) == ["a call"]


def test_an_error_that_needs_a_batch_fails_whatever_its_class():
    construct = NativeProgram.__init__

    def fussy(self, program, *args, **kwargs):
        if len(program.outputs) > 1:
            raise KeyError("planted")
        construct(self, program, *args, **kwargs)

    with mock.patch.object(NativeProgram, "__init__", fussy):
        assert outcomes(written("x0 + 1"), written("x0 + 2", seed=1)) == [FAILED, FAILED]


@pytest.mark.parametrize(
    ("theirs", "status"),
    [
        ({"v0": Difference("", torch.ones(2), 0), "strides": Difference("", [1])}, SHARED),
        ({"v0": Difference("", torch.zeros(2), 0)}, FAILED),
        ({"strides": Difference("", [1])}, FAILED),
        ({"run 0 raises": Difference("", ("KeyError", ""))}, FAILED),
    ],
)
def test_only_the_same_failure_is_shared(theirs, status):
    ours = {"v0": Difference("", torch.ones(2), 0)}
    with mock.patch.object(run, "judge", side_effect=[[compare.Verdict(ours)], [compare.Verdict(theirs)]]):
        assert outcomes(written("x0")) == [status]


def test_a_shared_failure_fails_unless_it_is_known():
    journal = Journal()
    journal.record(["0"], SHARED, {"run 0, v0": "wrong"})
    run.summary(range(1), journal)
    assert journal.status("0") == FAILED


@pytest.mark.parametrize(
    ("line", "message", "is_known"),
    [
        ("x0.float()[:0, None, :0]", "Output size is too small", True),
        ("x0.float()[:0, None, :0]", "wrong", False),
        ("x0.float()[:, None]", "Output size is too small", False),
    ],
)
def test_a_known_fault_is_narrow(line, message, is_known):
    program = written(line)
    program.lines.append("v1 = F.conv_transpose1d(v0, torch.ones(1, 2, 3), padding=1)")
    assert bool(known_fault(program, {"compiling raises": message})) == is_known


def test_a_program_that_is_not_compiled_does_not_pass():
    with mock.patch.object(compare, "compile_together", lambda programs, *_, **__: programs[0].function()):
        assert outcomes(written("x0 + 1")) == [NOT_COMPILED]


def test_the_second_reference_is_counted():
    program = written("(x0 / 3).cumsum(0).sum(0)", shapes=([40000, 4],), error=0)
    judge, inputs = oracle.Oracle(program, 0), program.arguments(0)
    accurate = (inputs[0] / 3).cumsum(0).double().sum(0).float()
    assert not judge.differences(oracle.Call(inputs, [accurate]))
    assert judge.remarks == {oracle.ACCURATE}


@pytest.mark.parametrize("route", [BACKEND, FREEZE, PROGRAM, ARCHIVE])
def test_every_launch_is_guarded(route):
    program = written("x0 + x1.sin()", Kind(route), shapes=([4, 5], [5]), weights=["x1"] * (route != BACKEND))
    with mock.patch.object(guards, "_run_fenced", wraps=guards._run_fenced) as fenced:
        assert not verdict_on(program).failure
    launches = 3 if route == ARCHIVE else 2  # the sine has a kernel of its own, which loading an archive runs again
    assert [call.kwargs["at_end"] for call in fenced.call_args_list] == [True, False] * launches
