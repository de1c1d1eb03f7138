"""The systems that a library can be built for, and the instruction sets that it holds code for on each."""

import platform
import sys
from dataclasses import dataclass, replace

from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.target import KIB, Target, host_target, named_targets
from fusewright.support.errors import OptionError


@dataclass(frozen=True)
class Platform:
    """A system and a family of CPUs. `triple` is LLVM's name for it, and `zig_target` the linker's."""

    name: str
    triple: str
    zig_target: str  # it also says how old the system may be
    library_suffix: str

    @property
    def system(self) -> str:
        return self.name.partition("-")[0]

    @property
    def is_x86(self) -> bool:
        return self.name.endswith("x86_64")

    def library_file(self, name: str) -> str:
        return f"lib{name}{self.library_suffix}"


PLATFORMS = {
    each.name: each
    for each in (
        Platform("linux-x86_64", "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.28", ".so"),
        Platform("linux-aarch64", "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.28", ".so"),
        Platform("macos-x86_64", "x86_64-apple-macosx12.0", "x86_64-macos.12.0", ".dylib"),
        Platform("macos-aarch64", "arm64-apple-macosx12.0", "aarch64-macos.12.0", ".dylib"),
        Platform("windows-x86_64", "x86_64-w64-windows-gnu", "x86_64-windows-gnu", ".dll"),
    )
}
_OTHER_NAMES = {"darwin": "macos", "win32": "windows", "arm64": "aarch64", "amd64": "x86_64"}


def find_platform(name: str | None) -> Platform:
    """The platform of that name, or this machine's for None."""
    spelt = f"{sys.platform}-{platform.machine()}" if name is None else str(name)
    known = "-".join(_OTHER_NAMES.get(part, part) for part in spelt.lower().split("-"))
    if known not in PLATFORMS:
        raise OptionError(f"cannot build for the target {spelt!r}; the known ones are {', '.join(PLATFORMS)}")
    return PLATFORMS[known]


@dataclass(frozen=True)
class Variant:
    """An instruction set. One that only multiplies integers better than its `base` shares all other code with that."""

    target: Target
    features: tuple[str, ...]  # that the runtime tests for
    base: "Variant | None" = None

    @property
    def identifier(self) -> str:
        return self.target.name.replace("-", "_")


# Each row has an instruction set, its features, and those that add instructions for integers. The best come first.
_X86 = [
    ("avx512", ("avx2", "avx512f"), {"avx512-vnni": ("avx512vnni",)}),
    ("avx2", ("avx2",), {"avx-vnni": ("avxvnni",)}),
]
_ARM = [("neon", ("neon",), {"neon-i8mm": ("dotprod", "i8mm"), "neon-dotprod": ("dotprod",)})]
# A typical CPU for each width of vectors, and the size of its L2 cache.
_TYPICAL = {512: ("skylake-avx512", 1024 * KIB), 256: ("skylake", 512 * KIB), 128: ("generic", 512 * KIB)}


def variants_of(where: Platform) -> list[Variant]:
    """A platform's instruction sets, in the order in which the runtime tries them."""
    variants = []
    for name, features, extensions in _X86 if where.is_x86 else _ARM:
        base = Variant(_target(name, where), features)
        variants += [Variant(_target(own, where), (*features, *more), base) for own, more in extensions.items()]
        variants.append(base)
    return variants


def _target(name: str, where: Platform) -> Target:
    """The target for an instruction set. Code that this machine could run is scheduled for it, as a Program's is."""
    named = named_targets()[name]
    host = host_target()
    # No built product is in bfloat16, so the runtime does not test for that.
    target = replace(named, triple=where.triple, features=named.features - {"bf16"}, panel_bytes=CACHE_LINE)
    if (host.is_x86, host.vector_bits) == (where.is_x86, target.vector_bits):
        return replace(target, tune=host.cpu, l1_bytes=host.l1_bytes, l2_bytes=host.l2_bytes, l3_bytes=host.l3_bytes)
    tune, l2_bytes = _TYPICAL[target.vector_bits]
    return replace(target, tune=tune, l2_bytes=l2_bytes)
