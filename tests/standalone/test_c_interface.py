"""The C interface, under Valgrind, and the C that tests a call's sizes."""

import ctypes
import random
import shutil
import subprocess
from pathlib import Path

import torch
from built import compile_c
from programs import under_valgrind
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.program import formulas
from fusewright.standalone.c_formulas import c_condition
from fusewright.standalone.linker import RUNTIME, zig_cc
from fusewright.standalone.platforms import find_platform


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


def _formula(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "a", "b", "0", "1", "2", "(-3)", "7", "0.5"])
    left, right = _formula(rng, depth - 1), _formula(rng, rng.randrange(depth))
    return rng.choice(
        [
            *(f"({left} {op} {right})" for op in ("+", "-", "*", "/", "//", "%")),
            *(f"{name}({left}, {right})" for name in ("min", "max", "torch.sym_max")),
            *(f"{name}({left})" for name in ("abs", "round", "int", "float", "math.floor", "math.ceil", "math.sqrt")),
            *(f"({left} ** 2)", f"(-{left})"),
        ]
    )


def test_a_condition_holds_in_c_exactly_when_it_does_in_python(tmp_path):
    rng = random.Random(0)

    def comparison():
        return f"{_formula(rng, 3)} {rng.choice(['<', '<=', '==', '!=', '>='])} {_formula(rng, 1)}"

    conditions = [
        rng.choice(["{}", "{} or {}", "{} and {}", "not ({})"]).format(comparison(), comparison()) for _ in range(300)
    ]
    cases = "".join(
        f"case {at}: return {c_condition(each, {'a': 'a', 'b': 'b'})};\n" for at, each in enumerate(conditions)
    )
    function = (
        f"int holds(int at, int64_t a, int64_t b) {{ bool undefined = false; switch (at) {{ {cases} }} return 2; }}"
    )
    (tmp_path / "holds.c").write_text(f'#include "formulas.h"\n{function}')
    zig_cc(find_platform(None), "-O1", "-shared", "-w", "-I", RUNTIME, "holds.c", "-o", "holds.so", folder=tmp_path)
    holds, answers = ctypes.CDLL(str(tmp_path / "holds.so")).holds, set()
    for at, condition in enumerate(conditions):
        for a, b in [(0, 0), (1, 2), (5, 0), (-7, 2), (12, -5), (9, 9)]:
            answers.add(wanted := formulas.evaluate(condition, {"a": a, "b": b}))
            assert holds(at, ctypes.c_int64(a), ctypes.c_int64(b)) == wanted, (condition, a, b)
    assert answers == {True, False}
