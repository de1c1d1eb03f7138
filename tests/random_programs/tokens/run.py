"""Checks programs on tokens, each compiled once and called with all its masks."""

from unittest import mock

from differences import compiled_graphs, describe, is_same_failure, raised
from long_runs import FAILED, NOT_COMPILED, PASSED

from fusewright import demand
from random_programs.compare import RAISES, Verdict, compiling_for, judge_run
from random_programs.routes import compile_together
from random_programs.tokens.oracle import TokenOracle
from random_programs.tokens.program import TokenProgram, kind_of
from random_programs.tokens.without_code import compile_without_code

SKIPPED = "had rows skipped"
LOOKALIKE, SKIPPED_BESIDE_LOOKALIKE = "had a lookalike", "had a lookalike, and rows skipped too"


def _judge_with(program, compile_program):
    verdict = Verdict()
    with compiling_for(program.target):
        try:
            compiled = compile_program()
        except Exception as error:
            return Verdict({f"compiling {RAISES}": raised(error)})
        for run in program.runs:
            judge_run([program], compiled, run, [verdict], f"run {run}", TokenOracle)
    return verdict


def _judge_backend(program, backend):
    return _judge_with(program, lambda: compile_together([program], backend, through_dynamo=False))


def judge(program, *, generates_code):
    with compiled_graphs() as graphs, mock.patch.object(demand, "Packer", wraps=demand.Packer) as packer:
        if generates_code:
            verdict = _judge_backend(program, "fusewright")
        else:
            verdict = _judge_with(program, lambda: compile_without_code(program, graphs))
    verdict.was_compiled = bool(graphs)
    verdict.remarks += [SKIPPED] * packer.called + [LOOKALIKE] * program.has_lookalike
    verdict.remarks += [SKIPPED_BESIDE_LOOKALIKE] * (packer.called and program.has_lookalike)
    return verdict


def check_seeds(seeds, journal, *, generates_code):
    for seed in seeds:
        keys = [str(seed)]
        if not journal.is_due(*keys):
            continue
        journal.rest()
        journal.begin(keys)
        program = TokenProgram(seed, kind_of(seed, generates_code=generates_code))
        verdict = judge(program, generates_code=generates_code)
        if not verdict.failure:
            journal.record(
                keys, PASSED if verdict.was_compiled else NOT_COMPILED, [str(program.kind), *verdict.remarks]
            )
            continue
        note = f"{describe(verdict.failure)}\n{program}"
        journal.record(keys, FAILED, note)
        with journal.blaming():
            if is_same_failure(verdict.failure, _judge_backend(program, "aot_eager").failure):
                journal.record(keys, FAILED, f"PyTorch fails alike without us: {note}")
