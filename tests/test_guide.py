"""Follows the guide as a user would: each code block in order, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from programs import program

import fusewright

GUIDE = Path(__file__).parents[1] / "docs/guide.md"


def scripts():
    """The language and text of each. A Python block that does not start with an import continues the one before."""
    found = []
    for block in MarkdownIt().parse(GUIDE.read_text()):
        if block.type not in ("fence", "code_block"):
            continue
        if block.info == "python" and not block.content.startswith("import "):
            language, earlier = found.pop()
            assert language == "python", f"the block at line {block.map[0] + 1} continues no script"
            found.append((language, earlier + block.content))
        else:
            found.append((block.info, block.content))
    return found


def run(language, text, folder):
    """Returns what a script prints. C is saved under the name in its first line, for a later block to compile."""
    if language == "c":
        (folder / text.splitlines()[0].removeprefix("// ")).write_text(text)
        return ""
    command = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}[language]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([*command, text], cwd=folder, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, f"{text}\nfailed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.mark.slow
def test_every_block_runs_as_it_stands(tmp_path):
    program("cc", "build-essential")
    printed = "".join(run(language, text, tmp_path) for language, text in scripts())
    assert "The capital of France is Paris" in printed
    expected = fusewright.load(tmp_path / "model.fw")(torch.tensor([[5, 17, 42]]))[0]
    for caller in ("NumPy", "C"):
        scores = re.search(rf"^{caller}: (.*)", printed, re.MULTILINE)[1].split()
        torch.testing.assert_close(torch.tensor([float(each) for each in scores]), expected)
