"""What the code generator knows about a CPU."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from fusewright.support import torch_private

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: frozenset[str]
    vector_bits: int
    registers: int
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    l3_bytes: int = 32 * KIB * KIB
    tune: str | None = None  # the CPU to schedule for, if `cpu` only names the least that must run the code
    panel_bytes: int | None = None  # of a line of packed weights, if other instruction sets read the same ones

    def lanes(self, element_bits: int) -> int:
        return self.vector_bits // element_bits

    @property
    def identity(self) -> str:
        """All its fields, spelt alike in every process."""
        return repr(vars(self) | {"features": sorted(self.features)})

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def is_linked_in_pieces(self) -> bool:
        """Whether its code is for LLVM's older linker, which may put constants and callees at any distance."""
        return self.triple.endswith("-elf")

    @property
    def has_avx512(self) -> bool:
        return self.features >= AVX512

    @property
    def family(self) -> str:
        """Its row of tuning constants in `cpu/families.py`. An unknown x86 takes Intel's, and any other CPU Arm's."""
        if not self.is_x86:
            return "arm"
        return "zen" if (self.tune or self.cpu).startswith("znver") else "intel"

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    @property
    def converts_float16(self) -> bool:
        """Whether one instruction converts between float16 and float32."""
        return "f16c" in self.features or "neon" in self.features

    @property
    def runs_here(self) -> bool:
        host = host_target()
        return self.triple == host.triple and self.features <= host.features


_SSE2 = frozenset({"sse", "sse2"})
AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
AVX512 = AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}
AMX = frozenset({"amx-tile", "amx-int8"})
# LLVM's name for each of Arm's extensions that kernels use, and PyTorch's.
_ARM_EXTENSIONS = {"dotprod": "dot", "i8mm": "i8mm", "bf16": "bf16"}


def _cache_sizes() -> dict[str, Any]:
    """Data cache sizes where the system tells them; the defaults suit most other machines."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in "123" and int(size.removesuffix("K")) > 0:
                sizes[f"l{level}_bytes"] = int(size.removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return sizes


def _arm_features(triple: str) -> set[str]:
    """The features of this Arm CPU that LLVM leaves out of its list."""
    capabilities = torch.cpu.get_capabilities()
    extensions = {name for name, key in _ARM_EXTENSIONS.items() if capabilities.get(key)}
    on_every_such_cpu = {"neon", "dotprod"} if "-apple-" in triple else {"neon"}
    return on_every_such_cpu | extensions


@functools.cache
def host_target() -> Target:
    triple = llvm.get_process_triple()
    if "-windows" in triple:
        # llvmlite has only the older linker there, which aborts unless the sections of a COFF object fall in order.
        triple += "-elf"
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        features = frozenset()
    if features >= AMX and not torch_private.may_use_amx():
        features -= AMX
    if not triple.startswith("x86_64"):
        bits = 128
        registers = 32
        if triple.startswith(("aarch64", "arm64")):
            features |= _arm_features(triple)
    elif features >= AVX512:
        bits = 512
        registers = 32
    else:
        bits = 256 if features >= AVX2 else 128
        registers = 16
    return Target("host", triple, llvm.get_host_cpu_name(), features, bits, registers, **_cache_sizes())


@functools.cache
def named_targets() -> dict[str, Target]:
    host = host_target()
    x86 = host.triple if host.is_x86 else "x86_64-unknown-linux-gnu"
    arm = host.triple if "neon" in host.features else "aarch64-unknown-linux-gnu"
    targets = (
        host,
        Target("sse2", x86, "x86-64", _SSE2, 128, 16),
        Target("avx2", x86, "x86-64", AVX2, 256, 16),
        Target("avx512", x86, "x86-64", AVX512, 512, 32),
        Target("avx-vnni", x86, "x86-64", AVX2 | {"avxvnni"}, 256, 16),
        Target("avx512-vnni", x86, "x86-64", AVX512 | {"avx512vnni"}, 512, 32),
        Target("avx512-bf16", x86, "x86-64", AVX512 | {"avx512vnni", "avx512bf16"}, 512, 32),
        Target("amx", x86, "x86-64", AVX512 | {"avx512vnni", "avx512bf16"} | AMX, 512, 32),
        Target("neon", arm, "generic", frozenset({"neon"}), 128, 32),
        Target("neon-dotprod", arm, "generic", frozenset({"neon", "dotprod"}), 128, 32),
        Target("neon-i8mm", arm, "generic", frozenset({"neon", "dotprod", "i8mm", "bf16"}), 128, 32),
    )
    return {target.name: target for target in targets}
