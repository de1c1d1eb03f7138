"""PyTorch's minifier narrows a fault of the compiler down to the op that has it."""

import pytest
from helpers import run_python

SCRIPT = """
import os, pathlib, runpy, sys, torch
from fusewright.lowering.table import RULES, aten

RULES[aten.erf.default] = {fault}
os.chdir({folder!r})
torch._dynamo.config.debug_dir_root = {folder!r}

def program(x, w):
    return ((x.sin() @ w).erf() * 3).cos().sum(0)

def fails(run, *args):
    try:
        run(*args)
    except Exception:
        return True
    return False

def script(name):
    sys.argv = [str(path) for path in pathlib.Path().rglob(name)]
    torch.compiler.reset()
    runpy.run_path(*sys.argv, run_name="__main__")

assert fails(torch.compile(program, backend="fusewright"), torch.randn(4, 5), torch.randn(5, 6))
torch._dynamo.config.repro_after = None
fails(script, "minifier_launcher.py")
assert fails(script, "repro.py")
RULES.pop(aten.erf.default)
script("repro.py")
"""


FAULTS = [
    pytest.param("lambda *_: 1 / 0", "2", id="error"),
    pytest.param("RULES[aten.tanh.default]", "4", id="wrong answer"),
]


@pytest.mark.parametrize(("fault", "level"), FAULTS)
def test_minifier_finds_an_injected_fault(fault, level, tmp_path):
    source = SCRIPT.format(fault=fault, folder=str(tmp_path))
    run_python(source, TORCHDYNAMO_REPRO_AFTER="dynamo", TORCHDYNAMO_REPRO_LEVEL=level)
    graph = (tmp_path / "repro.py").read_text().partition("def forward")[2].partition("return")[0]
    assert ".erf()" in graph
    assert not any(other in graph for other in ("sin()", "cos()", "sum(", "@"))
