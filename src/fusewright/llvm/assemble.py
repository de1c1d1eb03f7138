"""Turns LLVM text into object code or assembly, keeping nothing of LLVM's afterwards."""

import functools
import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from fusewright.llvm.target import Target

# A target machine is not safe to use from two threads at once.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# A new pass builder leaks 1.5 KiB, and each run adds a callback to it that slows all later runs.
_RUNS_PER_PASS_BUILDER = 256
_runs = itertools.count(1)


@functools.cache
def target_machine(target: Target, level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{feature}" for feature in sorted(target.features)]
    if target.name == "host" and target.is_x86:
        # A hypervisor may hide features that the CPU's name implies.
        features += [f"-{name}" for name, present in llvm.get_host_cpu_features().items() if not present]
    reloc, model = ("static", "large") if target.is_linked_in_pieces else ("pic", "small")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=level, reloc=reloc, codemodel=model
    )


@functools.cache
def _pass_builder(target: Target) -> Any:
    return llvm.create_pass_builder(target_machine(target), llvm.create_pipeline_tuning_options())


@contextmanager
def _pass_manager() -> Iterator[Any]:
    passes = llvm.create_new_module_pass_manager()
    try:
        yield passes
    finally:
        # Closing it would free nothing: llvmlite lists a base class with an empty `_dispose` first.
        NewPassManager._dispose(passes)
        passes.detach()
        if next(_runs) % _RUNS_PER_PASS_BUILDER == 0:
            _pass_builder.cache_clear()


@contextmanager
def _parsed(text: str, target: Target) -> Iterator[Any]:
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = target.triple
        module.data_layout = str(target_machine(target).target_data)
        module.verify()
        yield module


@contextmanager
def _optimised(text: str, target: Target) -> Iterator[Any]:
    """Parses a module and cleans it up. The emitters vectorise and hoist by themselves, so a few passes are enough."""
    with _parsed(text, target) as module:
        with _pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, _pass_builder(target))
        yield module


def object_code(text: str, target: Target) -> bytes:
    with _optimised(text, target) as module:
        return bytes(target_machine(target).emit_object(module))


def unoptimised_object_code(text: str, target: Target) -> bytes:
    """Object code for a module that does little but call. It is many times quicker to make."""
    with _parsed(text, target) as module:
        return bytes(target_machine(target, 0).emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        return str(target_machine(target).emit_assembly(module))
