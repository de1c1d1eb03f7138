"""A seeded part of what `python -m random_programs.tokens` runs, and proof that it reports wrong skipping."""

from unittest import mock

import pytest
import torch
from long_runs import PASSED, Journal

from random_programs.kinds import BACKEND, GRADIENTS, Kind
from random_programs.tokens import run
from random_programs.tokens.inputs import EMPTY_OR_FULL, LEFT, ODD, RIGHT, Batch, PerToken, Run
from random_programs.tokens.program import TokenProgram

PLAN = Run(RIGHT), Run(LEFT), Run(ODD), Run(EMPTY_OR_FULL), Run(RIGHT, has_bad_index=True)


@pytest.mark.parametrize(("seeds", "generates_code"), [(range(100), False), (range(100, 112), True)])
def test_random_programs_on_tokens_match_eager(seeds, generates_code):
    journal = Journal()
    run.check_seeds(seeds, journal, generates_code=generates_code)
    passes = journal.with_status(PASSED)
    assert len(passes) == len(seeds), journal.summary()
    assert sum(run.SKIPPED in remarks for remarks in passes.values()) >= len(seeds) / 3


def failures(expression, impostor, route=BACKEND):
    """Where the harness finds fault if the compiler gives `impostor` for an expression."""
    program, batch = TokenProgram(0, Kind(route)), Batch(1, ((3, 6),) * len(PLAN), PLAN)
    program.plan, program.runs, program.outputs = PLAN, range(len(PLAN)), ["v0"]
    program.inputs = {
        "x": PerToken(0, batch, "floats", torch.float32, 4, is_trained=route == GRADIENTS),
        "m": PerToken(1, batch, "mask", torch.float32),
        "ids": PerToken(2, batch, "ids", torch.int64),
    }
    program.lines = [f"v0 = {impostor}"]
    compiled = program.function()
    program.lines = [f"v0 = {expression}"]
    with mock.patch.object(run, "compile_without_code", lambda *_: compiled):
        return list(run.judge(program, generates_code=False).failure)


@pytest.mark.parametrize(
    ("expression", "impostor", "places"),
    [
        ("x[:, 0].sin()", "x[:, 0].sin() * (m[:, :1] != 0)", ["run 1, v0", "run 3, v0"]),
        ("x * m[..., None]", "x * (m[..., None] != 0)", ["run 2, v0"]),
        ("x.sum(1) * 0 / m.sum(1, True)", "x.sum(1) * 0", ["run 3, v0"]),
        ("F.embedding(ids, torch.eye(11))", "F.embedding(ids.clamp(0, 10), torch.eye(11))", ["run 4 answers"]),
    ],
    ids=["left padding", "a mask that is not 0 or 1", "all padding", "a bad index"],
)
def test_wrong_skipping_is_found(expression, impostor, places):
    assert failures(expression, impostor) == places


def test_a_lost_gradient_is_found():
    impostor = "torch.where(m[..., None] != 0, x, x.detach()).sum(1)"
    assert "run 0, the gradient of x" in failures("x.sum(1)", impostor, GRADIENTS)
