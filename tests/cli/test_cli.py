import tomllib
from pathlib import Path

import torch
from typer.testing import CliRunner

from fusewright.cli.main import app


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"fusewright {project['version']}\n")


def test_demo_checks_and_reports():
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.output
    for part in ("matches eager", "Speed-up", "Kernels", "Memory"):
        assert part in result.stdout


def test_demo_fails_on_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **_: lambda tokens: model(tokens) * torch.nan)
    result = CliRunner().invoke(app, ["demo"])
    assert (result.exit_code, result.stderr) == (1, "fusewright: the compiled model differs from eager by nan\n")


def test_a_compiler_error_takes_one_line(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", "abacus")
    result = CliRunner().invoke(app, ["demo"])
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert line.startswith("fusewright: unknown target 'abacus'")
