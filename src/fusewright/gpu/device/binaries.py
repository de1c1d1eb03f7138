"""Compiles Triton source to a cubin or an hsaco. This needs neither a GPU nor a C compiler."""

import hashlib
import json
import linecache
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.gpu import toolchain
from fusewright.gpu.codegen.blocks import UNIT
from fusewright.gpu.codegen.elementwise import memory_type
from fusewright.gpu.codegen.emit import TritonFunction
from fusewright.gpu.codegen.variants import Variant
from fusewright.gpu.targets import GpuTarget
from fusewright.runtime.counters import totals
from fusewright.support import disk_cache
from fusewright.support.errors import CompileError
from fusewright.support.shared_lock import lock
from fusewright.support.version import compiler_version

# Triton's interpreter patches the language for the whole process, and its front end calls `ast.parse`, which can fail
# in two threads at once.
language_lock = threading.RLock()

Job = tuple[TritonFunction, Variant, GpuTarget]


@dataclass(frozen=True)
class Binary:
    name: str
    code: bytes
    threads: int
    shared_bytes: int


def binaries(jobs: Sequence[Job]) -> list[Binary]:
    """Compiles the jobs side by side. Most of the time goes to Triton's passes and to ptxas, which need no GIL."""
    if len(jobs) < 2:
        return list(map(_binary, jobs))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_binary, jobs))


def cache_key(job: Job, *others: object) -> bytes:
    function, variant, target = job
    tools = compiler_version(), toolchain.identity(target)
    return repr((tools, function.text, function.pointers, variant, target, others)).encode()


def _binary(job: Job) -> Binary:
    entry, is_from_disk = disk_cache.cached(cache_key(job), lambda: _entry(job))
    with lock:
        totals.kernels_compiled += not is_from_disk
        totals.cache_hits += is_from_disk
        totals.disk_cache_hits += is_from_disk
    facts, _, code = entry.partition(b"\n")
    return Binary(code=code, **json.loads(facts))


def _entry(job: Job) -> bytes:
    """Compiles a job to what the disk cache keeps: a line of JSON, and then the code."""
    function, _, target = job
    try:
        compiled = compile_with_triton(job)
    except Exception as error:
        raise CompileError(
            f"Triton rejects {function.name} for {function.described} on {target.name}: {error}"
        ) from error
    facts = compiled.metadata
    if getattr(facts, "global_scratch_size", 0) or getattr(facts, "profile_scratch_size", 0):
        raise CompileError(f"Triton gives {function.name} scratch memory of its own; turn its instrumentation off")
    header = {"name": facts.name, "threads": facts.num_warps * target.warp_size, "shared_bytes": facts.shared}
    return json.dumps(header).encode() + b"\n" + bytes(compiled.kernel)


def compile_with_triton(job: Job) -> Any:
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.language.extra import libdevice

    function, variant, target = job
    constants = variant.constants(tl.int32, tl.int64)
    types = [f"*{triton_type(dtype)}" for dtype in function.pointer_types]
    types += ["i64"] * len(function.symbols) + ["constexpr"] * len(constants)
    multiples = [variant.is_aligned and walks for walks in function.walks] + [False] * function.reports_faults
    multiples += variant.multiples
    hints = {(number,): [["tt.divisibility", UNIT]] for number, holds in enumerate(multiples) if holds}
    options: dict[str, object] = {
        "num_warps": max(variant.blocks.threads // target.warp_size, 1),
        "num_stages": 1,
        # A fused multiply-add in `x * scale - max` can turn a softmax of huge logits into NaN.
        "enable_fp_fusion": False,
        "sanitize_overflow": False,
    }
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False
    with language_lock, defined(function, {"jit": triton.JITFunction, "tl": tl, "libdevice": libdevice}) as kernel:
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, hints)
        source.hash()  # it parses the kernel, and remembers the result
    front_end = source.make_ir

    def make_ir(*arguments: object) -> object:
        with language_lock, _readable(function):
            return front_end(*arguments)

    source.make_ir = make_ir
    return triton.compile(source, GPUTarget(target.backend, target.architecture, target.warp_size), options)


def triton_type(dtype: torch.dtype) -> str:
    """A dtype as Triton spells it in a signature."""
    name = memory_type(dtype).removeprefix("tl.")
    return name.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")


@contextmanager
def defined(function: TritonFunction, names: Mapping[str, object]) -> Iterator[Any]:
    """Runs a kernel's source among `names`, and gives the kernel."""
    with _readable(function) as path:
        scope = {"__name__": "fusewright_kernel", **names}
        exec(compile(function.text, path, "exec"), scope)
        yield scope[function.name]


@contextmanager
def _readable(function: TritonFunction) -> Iterator[str]:
    """Gives a kernel's source a path. Triton reads it back through `inspect`, which asks `linecache`."""
    path = f"<fusewright {hashlib.sha256(function.text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(function.text), None, function.text.splitlines(keepends=True), path)
    try:
        yield path
    finally:
        linecache.cache.pop(path, None)
