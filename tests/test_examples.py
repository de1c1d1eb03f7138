"""Runs each example as its docstring says, with the model and the sizes that it has by default."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, *arguments, folder, launcher=(), typed=""):
    """Returns what the example prints."""
    command = [sys.executable, *launcher, EXAMPLES / f"{name}.py", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        command, cwd=folder, env=environment, input=typed, capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_example_has_a_test():
    tested = {*globals(), *(each.stem for each in Path(__file__).parent.glob("server/*.py"))}
    assert [each.name for each in EXAMPLES.glob("*.py") if f"test_{each.stem}" not in tested] == []


@pytest.mark.slow
def test_sentence_embeddings(tmp_path):
    ranked = run_example("sentence_embeddings", "Which birds are unable to fly?", folder=tmp_path)
    assert ranked.splitlines()[0].endswith("Penguins cannot fly.")


@pytest.mark.slow
def test_generate_text(tmp_path):
    first = run_example("generate_text", "What is the capital of France?", folder=tmp_path)
    assert "Compiling" in first and "Paris" in first
    chat = "What is the capital of France?\nWhat is the capital of Italy?\n\n"
    second = run_example("generate_text", folder=tmp_path, typed=chat)
    assert "Compiling" not in second and "Paris" in second and "Rome" in second


@pytest.mark.slow
def test_train_long_context(tmp_path):
    """A narrower model would fit in one of DDP's buckets, and hide what happens when there are several."""
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", *loopback, "--nproc-per-node=2"]
    printed = run_example("train_long_context", "--check", folder=tmp_path, launcher=torchrun)
    assert "step 4: loss" in printed and "One process gives the same losses" in printed
