"""The C interface, under Valgrind, and the C that tests a call's sizes."""

import shutil
import subprocess
from pathlib import Path

import torch
from built import compile_c
from programs import under_valgrind
from torch import nn
from torch.export import Dim

import fusewright


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64, 512))

    def forward(self, x, picks, count):
        return (x @ self.weight)[picks], torch.zeros(count)


class Second(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x)


def test_two_libraries_in_one_process_are_used_and_misused_without_a_stray_access_a_leak_or_a_word(tmp_path):
    example, shapes = (torch.ones(80, 64), torch.tensor([1, 2]), 3), ({0: Dim("rows", min=2)}, None, Dim.DYNAMIC)
    fusewright.compile(First(), example, dynamic_shapes=shapes).build(tmp_path, name="first")
    fusewright.compile(Second(), torch.ones(4)).build(tmp_path, name="second")
    shutil.copy(Path(__file__).with_name("interface_check.c"), tmp_path)
    check = compile_c(tmp_path, "interface_check.c", ["first", "second"])

    def run(*before):
        done = subprocess.run([*before, check], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    run()
    run(*under_valgrind(), "--fair-sched=yes", "--errors-for-leak-kinds=all", "--show-leak-kinds=all")
