"""What differs on Windows, on macOS and on Arm, as far as this machine can stand in for them."""

import ctypes
import sys

import lief
import llvmlite.binding as llvm
import pytest
import torch

from fusewright.host.emit.team import team_functions
from fusewright.llvm import target as targets
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import module_text
from fusewright.llvm.link import address_in
from fusewright.runtime import threads


def host_on(triple, monkeypatch, **capabilities):
    """With no list of features, which LLVM does not give on every system."""
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(llvm, "get_host_cpu_features", dict)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    return targets.host_target.__wrapped__()


def thread_code(target):
    return lief.parse(object_code(module_text(team_functions(target, threads._TorchThreads())), target))


def test_code_for_windows_reaches_any_address_and_calls_what_is_there(monkeypatch):
    code = thread_code(host_on("x86_64-pc-windows-msvc", monkeypatch))
    assert {each.type.name for each in code.relocations} == {"X86_64_64"}
    names = {each.name for each in code.symbols}
    assert {"SwitchToThread", "__chkstk"} <= names and "sched_yield" not in names


def test_an_arm_mac_has_dot_products(monkeypatch):
    target = host_on("arm64-apple-darwin24.1.0", monkeypatch)
    assert (target.features, target.vector_bits, target.registers) == ({"neon", "dotprod"}, 128, 32)
    code = thread_code(target)
    assert "_sched_yield" in {each.name for each in code.symbols}


@pytest.mark.parametrize(
    ("capabilities", "name"),
    [
        ({"dot": False, "i8mm": False, "bf16": False}, "neon"),
        ({"dot": True, "i8mm": False, "bf16": False, "sve": True}, "neon-dotprod"),
        ({"dot": True, "i8mm": True, "bf16": True}, "neon-i8mm"),
    ],
)
def test_arm_linux_has_the_extensions_that_pytorch_reports(capabilities, name, monkeypatch):
    wanted = targets.named_targets()[name].features
    assert host_on("aarch64-unknown-linux-gnu", monkeypatch, **capabilities).features == wanted


def test_pytorchs_library_is_found_where_conda_puts_it(tmp_path, monkeypatch):
    wanted = address_in(threads.torch_library(), "torch_parallel_for")
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert address_in(threads.torch_library.__wrapped__(), "torch_parallel_for") == wanted
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", str)
        asked_for = threads.torch_library.__wrapped__()
    assert asked_for == "torch_cpu.dll"
