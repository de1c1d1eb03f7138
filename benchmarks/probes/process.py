"""Starts a probe in a fresh interpreter and carries its answers back."""

import compileall
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

# Sets answers apart from whatever a library prints.
MARKER = "probe answer: "


@functools.cache
def _compile_bytecode():
    """As pip has done for PyTorch. A checkout may lack it, and importing would then take a second longer."""
    compileall.compile_dir(Path(__file__).parents[2] / "src", quiet=1)


def start_probe(name, *arguments, environment=None):
    _compile_bytecode()
    return subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.{name}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | (environment or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def send(answer):
    print(MARKER + json.dumps(answer), flush=True)


def receive(process):
    for line in process.stdout:
        if MARKER in line:
            return json.loads(line.partition(MARKER)[2])
    raise subprocess.CalledProcessError(process.wait(), process.args)


def run_probe(name, *arguments, environment=None):
    with start_probe(name, *arguments, environment=environment) as process:
        return receive(process)
