"""Libraries for other CPUs, run under emulation, and for other systems, read with LIEF."""

import os
import platform
import re

import emulation
import lief
import pytest
import torch
from built import assert_close, compile_c, module_in, run_example
from contraction_checks import RUNNABLE_TARGETS
from programs import on_arm, qemu
from torch import nn

import fusewright
from fusewright.llvm.assemble import object_code
from fusewright.runtime import library
from fusewright.standalone import build, platforms
from fusewright.standalone.linker import zig_cc
from fusewright.standalone.platforms import find_platform

FUNCTIONS = {"abi_version", "describe", "open", "run", "run_into", "reset", "interrupt", "instruction_set"}
FUNCTIONS |= {"last_error", "close", "seed"}
FORMATS = {"bytes.weight": "int8", "nibbles.weight": "int4", "halves.weight": "bfloat16"}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs what is built for this machine")


class Mixed(nn.Module):
    """A CNN, a transformer, and products in each format of few bits, with a result for each."""

    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(
            *(nn.Conv2d(3, 40, 3, 2), nn.BatchNorm2d(40), nn.ReLU(), nn.Conv2d(40, 72, 3, padding=1), nn.SiLU()),
            *(nn.Conv2d(72, 72, 3, groups=72), nn.MaxPool2d(2)),
        )
        self.transformer = nn.TransformerEncoderLayer(64, 4, 100, activation="gelu", batch_first=True)
        self.bytes, self.nibbles, self.halves = nn.Linear(64, 80), nn.Linear(64, 70), nn.Linear(64, 5)
        self.register_buffer("integers", torch.randint(-128, 128, (32, 24), dtype=torch.int8))

    def forward(self, images, x):
        whole = torch._int_mm((x[0, :, :32] * 30).to(torch.int8), self.integers)
        return self.cnn(images), self.transformer(x), self.bytes(x), self.nibbles(x), self.halves(x), whole


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    model, arguments = Mixed().eval(), (torch.randn(2, 3, 33, 37), torch.randn(2, 19, 64))
    # A Program would round activations on a CPU that multiplies bfloat16, and no built library does.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEWRIGHT_TARGET", RUNNABLE_TARGETS[-1])
        program = fusewright.compile(model, arguments, quantize=FORMATS.get)
    with torch.no_grad():
        wanted = list(program(*arguments))
        torch.testing.assert_close(wanted[:2], list(model(*arguments)[:2]))
    return program, arguments, wanted


@pytest.fixture(scope="module")
def for_this_machine(mixed, tmp_path_factory):
    mixed[0].build(folder := tmp_path_factory.mktemp("here"))
    return folder


CHOICE = """
#include <stdio.h>
#include "model.h"
int main(void) { fw_model *model; model_open(NULL, 1, &model); return puts(model_instruction_set(model)) < 0; }
"""


def test_arm_gives_the_same_answers_with_each_instruction_set(mixed, tmp_path):
    program, arguments, wanted = mixed
    program.build(tmp_path, "linux-aarch64")
    (tmp_path / "choice.c").write_text(CHOICE)
    example, choice = (
        compile_c(tmp_path, f"{name}.c", target="linux-aarch64", output=name) for name in ("example", "choice")
    )
    for cpu, instruction_set in {"cortex-a53": "neon", "neoverse-n1": "neon-dotprod", "max": "neon-i8mm"}.items():
        assert run_example(choice, [], on_arm(cpu))[0].stdout.strip() == instruction_set
        done, results = run_example(example, arguments, on_arm(cpu))
        assert done.returncode == 0, done.stderr
        assert_close(results, wanted)
    _check_linux(tmp_path)


@on_x86
def test_each_instruction_set_of_this_cpu_gives_the_same_answers(mixed, for_this_machine, monkeypatch):
    chosen = set()
    for name in ("avx2", "avx-vnni", "avx512", "avx512-vnni"):
        monkeypatch.setenv("FUSEWRIGHT_TARGET", name)
        model = module_in(for_this_machine).load()
        chosen.add(model.instruction_set)
        assert_close(list(model(*(each.numpy() for each in mixed[1]))), mixed[2])
    targets = fusewright.llvm.target.named_targets()
    assert chosen == {name for name in ("avx2", "avx-vnni", "avx512", "avx512-vnni") if targets[name].runs_here}


@on_x86
@pytest.mark.slow
def test_the_code_for_avx512_reads_the_shared_weights_rightly_on_any_x86(mixed, tmp_path, monkeypatch):
    """LLVM splits its vectors for AVX2, and what only AVX-512 has is emulated."""
    narrow = fusewright.llvm.target.named_targets()["avx2"]
    emulation.install(monkeypatch)
    monkeypatch.setattr("fusewright.llvm.target.Target.has_avx512", False)
    monkeypatch.setattr(
        platforms, "_X86", [(name, ("avx2",), dict.fromkeys(more, ())) for name, _, more in platforms._X86]
    )
    monkeypatch.setattr(library, "cached_object", lambda text, *_: (object_code(text, narrow), False))
    monkeypatch.setattr(build, "object_code", lambda text, _: object_code(text, narrow))
    mixed[0].build(tmp_path)
    for name in ("avx-vnni", "avx512", "avx512-vnni"):
        monkeypatch.setenv("FUSEWRIGHT_TARGET", name)
        model = module_in(tmp_path).load()
        assert model.instruction_set == name
        assert_close(list(model(*(each.numpy() for each in mixed[1]))), mixed[2])


@on_x86
def test_an_older_cpu_gets_older_code_or_an_error(mixed, for_this_machine):
    example, env = compile_c(for_this_machine), os.environ | {"FUSEWRIGHT_TARGET": "avx512"}
    done, results = run_example(example, mixed[1], [qemu("x86_64"), "-cpu", "Haswell"], env=env)
    assert done.returncode == 0, done.stderr
    assert_close(results, mixed[2])
    for cpu in ("qemu64", "Nehalem", "IvyBridge"):
        done, _ = run_example(example, mixed[1], [qemu("x86_64"), "-cpu", cpu])
        assert done.returncode == 1 and "needs a CPU with AVX2" in done.stderr


def _check_linux(folder):
    binary = lief.parse(folder / "libmodel.so")
    assert {each.name for each in binary.exported_symbols} == {f"model_{name}" for name in FUNCTIONS}
    assert set(binary.libraries) <= {"libc.so.6", "libm.so.6", "libpthread.so.0"}
    assert not {each.name for each in binary.imported_symbols} & {"abort", "exit", "printf", "puts", "fprintf"}


def test_the_library_needs_only_the_systems_own_and_stores_each_weight_once(for_this_machine):
    _check_linux(for_this_machine)
    model = Mixed()
    widest_padding = 2  # of these few columns, to a multiple of 64
    assert (for_this_machine / "model.weights").stat().st_size < widest_padding * sum(
        each.nbytes for each in model.parameters()
    )


@pytest.fixture(scope="module")
def small():
    model = nn.Sequential(nn.Linear(64, 20), nn.GELU(), nn.Linear(20, 3)).double()
    return fusewright.compile(lambda x: (model(x.double()) % 0.3).half(), torch.randn(9, 64))


@pytest.mark.parametrize("target", ["macos-aarch64", "macos-x86_64"])
def test_macos(small, tmp_path, target):
    small.build(tmp_path, target)
    binary = lief.parse(tmp_path / "libmodel.dylib")
    assert binary.header.cpu_type.name == {"macos-aarch64": "ARM64", "macos-x86_64": "X86_64"}[target]
    exported = {each.name for each in binary.exported_symbols} - {"__mh_dylib_header", "___dso_handle"}
    assert exported == {f"_model_{name}" for name in FUNCTIONS}
    assert {each.name for each in binary.libraries} == {"@rpath/libmodel.dylib", "/usr/lib/libSystem.B.dylib"}
    compile_c(tmp_path, target=target)


def test_windows(small, tmp_path):
    small.build(tmp_path, "windows-x86_64")
    binary = lief.parse(tmp_path / "libmodel.dll")
    assert {each.name for each in binary.exported_functions} == {f"model_{name}" for name in FUNCTIONS}
    assert binary.imports and all(re.match(r"KERNEL32\.dll|api-ms-win-crt-", each.name) for each in binary.imports)
    assert b"model_run_into" in (tmp_path / "model.lib").read_bytes()
    # Linking it would first compile MinGW's runtime, which takes minutes.
    zig_cc(find_platform("windows-x86_64"), "-c", "-Wall", "-Wextra", "-Werror", "example.c", folder=tmp_path)
