"""Follows the README as a new user would: each code block in order, in a copy of the clone, with a new venv."""

import os
import shlex
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from programs import program
from server import harness

import fusewright

ROOT = Path(__file__).parents[1]
BLOCKS = [each for each in MarkdownIt().parse((ROOT / "README.md").read_text()) if each.type in ("fence", "code_block")]
# `make test` would start this test again. It is what CI runs, so here make only resolves it.
WITHOUT_RECURSION = 'make() { if [ "$1" = test ]; then command make --dry-run "$@"; else command make "$@"; fi; }\n'
# The two blocks that open the README come before the one that installs. One lacks a model, and the other never ends.
COMPILE_LINE, SERVE_LINE, *LATER_BLOCKS = BLOCKS
ANY_MODEL = "import torch\nmodel = torch.nn.Linear(2, 3)\n"


@pytest.fixture
def clone(tmp_path):
    """Its venv sees the packages of this one, so pip installs Fusewright for real but need not download PyTorch."""
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "constraints.txt", "Makefile", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    venv.create(tmp_path / ".venv", with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / ".venv"}))
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    # Otherwise make would install the pinned PyTorch over the one under test.
    (tmp_path / ".venv/.installed").touch()
    return tmp_path


def run_block(block, clone, before="", after=""):
    """Returns what the block prints. Each has a process of its own, so only files pass between them."""
    commands = {"python": [clone / ".venv/bin/python", "-c"], "sh": ["sh", "-ec"]}
    where = f"the block at line {block.map[0] + 1} of the README"
    assert block.info in commands, f"{where} is in no language that this test can run"
    for name in {"make", "cc"} & {line.partition(" ")[0] for line in block.content.splitlines()}:
        program(name, "build-essential")
    # These would lead to the source tree and to the venv of the make that started the tests.
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
    environment["PATH"] = f"{clone / '.venv/bin'}{os.pathsep}{os.environ['PATH']}"
    text = WITHOUT_RECURSION + block.content if block.info == "sh" else before + block.content + after
    command = [*commands[block.info], text]
    done = subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, f"{where} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.mark.slow
def test_every_block_runs_as_it_stands(clone):
    printed = "".join(run_block(block, clone) for block in LATER_BLOCKS)
    run_block(COMPILE_LINE, clone, ANY_MODEL, "torch.testing.assert_close(fast(torch.ones(2)), model(torch.ones(2)))")
    assert "matches eager" in printed
    assert "The capital of France is Paris" in printed
    given, result = (torch.from_numpy(np.load(clone / "out" / name)) for name in ("input.npy", "result0.npy"))
    torch.testing.assert_close(result, fusewright.load(clone / "model.fw")(given))


@pytest.mark.slow
def test_the_line_that_serves_answers_openais_client():
    name, verb, model, *options = shlex.split(SERVE_LINE.content)
    assert (name, verb) == ("fusewright", "serve")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with harness.command(model, *options) as (_, site):
        answer = site.client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=20)
    assert "Paris" in answer.choices[0].message.content


def test_ci_runs_the_command_that_the_readme_gives():
    assert any(line.startswith("make test ") for block in BLOCKS for line in block.content.splitlines())
    assert (ROOT / ".ci/run").read_text().endswith("\nexec make test\n")
