"""Runs programs compiled and eagerly, and compares all that a caller can see."""

import contextlib
import os
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from differences import Difference, compiled_graphs, describe, raised

from fusewright.support.errors import ArgumentError, CompileError
from fusewright.targets import find_target
from random_programs.guards import guarded
from random_programs.kinds import FREEZE, GRADIENTS
from random_programs.oracle import Call, Oracle, differentiate
from random_programs.routes import compile_together

RAISES = "raises"
NON_FINITE, DIFFERENTIATED, WEIGHTS = "had NaN or infinity in an input", "had gradients", "had frozen weights"
ANSWERED = "calls of a Program at other sizes gave eager's answer"
REFUSED = "calls raised, as eager does"
OUT_OF_RANGE = "calls of a Program were outside the sizes that export captured, and said so"


@dataclass
class Verdict:
    failure: dict = field(default_factory=dict)
    remarks: list = field(default_factory=list)
    was_compiled: bool = False

    @property
    def error(self):
        """What was raised where eager raises nothing. In a batch, any of the programs may be the cause."""
        return {place: each for place, each in self.failure.items() if place.endswith(RAISES)}


@contextlib.contextmanager
def compiling_for(target):
    target = target if find_target(target).runs_here else "host"
    whole_graphs = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with mock.patch.dict(os.environ, FUSEWRIGHT_TARGET=target), whole_graphs, warnings.catch_warnings(), guarded():
        warnings.simplefilter("ignore")
        yield


def _arguments(program, run):
    named = zip(program.inputs, program.arguments(run), strict=True)
    is_frozen = program.weights.__contains__ if program.kind.route == FREEZE else lambda name: False
    return [torch.nn.Parameter(each, requires_grad=False) if is_frozen(name) else each for name, each in named]


def _calls(programs, compiled, run):
    inputs = [_arguments(program, run) for program in programs]
    outputs = iter(compiled(*(each for own in inputs for each in own)))
    calls = [Call(own, [next(outputs) for _ in each.outputs]) for each, own in zip(programs, inputs, strict=True)]
    if programs[0].kind.route == GRADIENTS:
        differentiate(calls)
    return calls


def _judge_error(error, oracle, is_other_size, verdict, label):
    is_fault = isinstance(error, AssertionError | CompileError)  # the guarded run asserts
    if oracle.refusal is not None and not is_fault:
        verdict.remarks.append(REFUSED)
    elif is_other_size and isinstance(error, ArgumentError):
        verdict.remarks.append(OUT_OF_RANGE)
    else:
        verdict.failure[f"{label} {RAISES}"] = raised(error)


def judge_run(programs, compiled, run, verdicts, label, oracle_type=Oracle):
    """Adds to each program's verdict what one call of `compiled` shows."""
    oracles = [oracle_type(program, run) for program in programs]
    is_other_size = programs[0].is_served and programs[0].dynamic and run > 0
    try:
        calls = _calls(programs, compiled, run)
    except Exception as error:
        for oracle, verdict in zip(oracles, verdicts, strict=True):
            _judge_error(error, oracle, is_other_size, verdict, label)
        return
    for call, oracle, verdict in zip(calls, oracles, verdicts, strict=True):
        if oracle.refusal is not None:
            message = f"eager refuses it with {raised(oracle.refusal).message}"
            verdict.failure[f"{label} answers"] = Difference(message, [each.shape for each in call.outputs])
            continue
        verdict.failure.update({f"{label}, {place}": each for place, each in oracle.differences(call).items()})
        differentiated = any(each.any() for each in (call.gradients or {}).values())
        remarks = oracle.remarks | ({DIFFERENTIATED} if differentiated else set())
        verdict.remarks += [*sorted(remarks.difference(verdict.remarks)), *[ANSWERED] * is_other_size]


def judge(programs, backend="fusewright", *, through_dynamo=False):
    """A verdict on each of some programs of one kind, which are compiled as one graph because that costs far less."""
    first, verdicts = programs[0], [Verdict() for _ in programs]
    with compiling_for(first.target), compiled_graphs() as graphs:
        try:
            compiled = compile_together(programs, backend, through_dynamo=through_dynamo)
        except Exception as error:
            return [Verdict({f"compiling {RAISES}": raised(error)}) for _ in programs]
        compiled_ahead = len(graphs)
        for run in first.runs:
            judge_run(programs, compiled, run, verdicts, f"run {run}")
        if first.is_served and first.dynamic:
            judge_run(programs, compiled, 0, verdicts, "run 0 after the others")
    for program, verdict in zip(programs, verdicts, strict=True):
        if first.is_served and len(graphs) > compiled_ahead:
            verdict.failure["a call"] = Difference("compiled a further version", None)
        verdict.was_compiled = bool(graphs)
        verdict.remarks += [NON_FINITE] * any("non-finite" in each.traits for each in program.inputs.values())
        verdict.remarks += [WEIGHTS] * bool(program.weights)
    return verdicts


def check_together(programs):
    """Checks programs compiled as a user would compile them. Even a known fault of PyTorch's fails."""
    for program, verdict in zip(programs, judge(programs, through_dynamo=True), strict=True):
        assert not verdict.failure, f"{describe(verdict.failure)}\n{program}"
        assert verdict.was_compiled, f"nothing reached the compiler\n{program}"


def check(program):
    check_together([program])
