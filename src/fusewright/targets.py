"""Finds a target by its name, among the CPUs and the GPUs."""

import os

from fusewright.gpu import toolchain
from fusewright.gpu.targets import INTERPRETER, NAME_FORMS, GpuTarget, named_target
from fusewright.llvm.target import Target, named_targets
from fusewright.support.errors import OptionError

AnyTarget = Target | GpuTarget


def find_target(name: str | None = None) -> AnyTarget:
    """What CPU tensors are compiled for: `name`, else FUSEWRIGHT_TARGET, else this machine."""
    name = name or os.environ.get("FUSEWRIGHT_TARGET") or "host"
    if (found := named_targets().get(name) or named_target(name)) is None:
        raise OptionError(f"unknown target {name!r}; the known ones are {', '.join([*named_targets(), *NAME_FORMS])}")
    if isinstance(found, GpuTarget) and found != INTERPRETER and (obstacle := toolchain.obstacle(found)):
        raise OptionError(f"{obstacle}; on such a GPU every op runs through ATen")
    return found
