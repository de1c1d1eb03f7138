"""Which tools the installed Triton uses for a GPU, and whether they can compile for it at all."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from fusewright.gpu.targets import GpuTarget
from fusewright.support import disk_cache
from fusewright.support.version import compiler_version

_TRIAL = Path(__file__).with_name("trial_kernel.py")
# Triton's atomics need the memory model that came with Volta.
_OLDEST_CUDA = 70


def identity(target: GpuTarget) -> tuple[object, ...]:
    """What a binary depends on besides its source. A user may give Triton another ptxas, or options for it."""
    import triton

    if target.backend != "cuda":
        return (triton.__version__,)
    from triton.backends.nvidia.compiler import get_ptxas

    knobs = triton.knobs.nvidia
    ptxas = _build_of(get_ptxas(target.architecture).path)
    return triton.__version__, ptxas, knobs.ptxas_options, knobs.disable_ptxas_opt, knobs.libdevice_path


@functools.cache
def _build_of(ptxas: str) -> tuple[str, bytes]:
    """Identifies a ptxas by its path and full version. Triton's own note of the version leaves out the patch level."""
    return ptxas, subprocess.run([ptxas, "--version"], capture_output=True, check=True).stdout


@functools.cache
def obstacle(target: GpuTarget) -> str | None:
    """Why Triton cannot compile for such a GPU, if it cannot.

    Each release knows other architectures and lists none, so a trial decides. That runs in a process of its own, since
    LLVM aborts on some that it does not know. Only a success is kept on disk, as a failure may be the machine's.
    """
    if target.backend == "cuda" and int(target.architecture) < _OLDEST_CUDA:
        return f"Triton cannot compile for {target.name}: it needs compute capability {_OLDEST_CUDA / 10} or later"
    try:
        key = repr(("trial kernel", compiler_version(), target, identity(target))).encode()
    except RuntimeError as error:  # it has no ptxas
        return f"Triton cannot compile for {target.name}: {error}"
    if disk_cache.find(key) is not None:
        return None
    command = [sys.executable, "-P", str(_TRIAL), target.backend, str(target.architecture), str(target.warp_size)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        return f"Triton cannot compile for {target.name}: {_complaint(done.stderr, target)}"
    disk_cache.store(key, b"")
    return None


def _complaint(output: str, target: GpuTarget) -> str:
    """The first error that names the architecture, or else the last line. Triton prints whole kernels besides."""
    lines = output.strip().splitlines() or ["its compiler ended without a message"]
    name = "'" + target.name.partition(":")[2]
    return next((line for line in lines if name in line), lines[-1]).strip()
