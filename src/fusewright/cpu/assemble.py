"""Turns LLVM text into object code or assembly, keeping nothing of LLVM's afterwards."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from fusewright.cpu.target import Target

# A target machine is not safe to use from two threads at once.
_lock = threading.Lock()


@functools.cache
def target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{feature}" for feature in sorted(target.features)]
    if target.name == "host" and target.is_x86:
        # A hypervisor may hide features that the CPU's name implies.
        features += [f"-{name}" for name, present in llvm.get_host_cpu_features().items() if not present]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _pass_builder(target: Target) -> Any:
    return llvm.create_pass_builder(target_machine(target), llvm.create_pipeline_tuning_options())


@contextmanager
def _optimised(text: str, target: Target) -> Iterator[Any]:
    """The emitters vectorise and hoist by themselves, so a few clean-up passes are enough."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = target.triple
        module.data_layout = str(target_machine(target).target_data)
        module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, _pass_builder(target))
        yield module


def object_code(text: str, target: Target) -> bytes:
    with _optimised(text, target) as module:
        return bytes(target_machine(target).emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        return str(target_machine(target).emit_assembly(module))
