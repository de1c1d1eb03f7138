"""What differs on Windows and macOS, as far as Linux can stand in for them."""

import lief
import llvmlite.binding as llvm

from fusewright.host.emit.team import team_functions
from fusewright.llvm import target as targets
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import module_text
from fusewright.runtime import threads


def host_on(triple, monkeypatch):
    """With no list of features, which LLVM does not give on every system."""
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(llvm, "get_host_cpu_features", dict)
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
