"""Machine code in memory: loaded once per content, and unloaded when its last user goes."""

import ctypes
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import llvmlite.binding as llvm

from fusewright.llvm.assemble import object_code, unoptimised_object_code
from fusewright.llvm.target import Target, host_target
from fusewright.runtime.counters import lock, totals
from fusewright.support import disk_cache
from fusewright.support.version import compiler_version

Assembler = Callable[[str, Target], bytes]

# A linker keeps 9 KiB of every library that it ever had, until it and all its libraries are gone.
_LIBRARIES_PER_LINKER = 16
_serial_numbers = itertools.count()


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps a library in one piece. The older linker may put constants beyond the reach of code, and aborts.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library(Mapping[str, int]):
    """The addresses of some functions, valid for as long as this object lives."""

    def __init__(
        self, objects: Sequence[bytes], names: Sequence[str], imports: Mapping[str, int] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for each in objects:
            builder.add_object_img(each)
        for name in names:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with lock:
            number = next(_serial_numbers)
            self._linker = _linker(number // _LIBRARIES_PER_LINKER)
            # The linker never accepts a name again, even after its library has gone.
            self._tracker = builder.link(self._linker, f"fusewright{number}")
        self._addresses = {name: self._tracker[name] for name in names}
        self.nbytes, self.kernel_count = sum(map(len, objects)), len(names)

    def __getitem__(self, name: str) -> int:
        return int(self._addresses[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)


def address_in(shared_library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(shared_library[name], ctypes.c_void_p).value or 0


def cached_object(text: str, target: Target, assemble: Assembler = object_code) -> tuple[bytes, bool]:
    """The object code for LLVM text, and whether it came from the disk cache."""
    key = "\n".join([compiler_version(), target.triple, target.cpu, *sorted(target.features), text])
    return disk_cache.cached(key.encode(), lambda: assemble(text, target))


@dataclass(frozen=True)
class KernelCode:
    """A graph's kernels. `identity` is equal only for equal code, and `produce` gives that as an object."""

    names: Sequence[str]
    identity: bytes
    produce: Callable[[], bytes]


def kernels_from_source(text: str, names: Sequence[str], target: Target, assemble: Assembler) -> KernelCode:
    @functools.cache
    def produce() -> bytes:
        code, is_from_disk = cached_object(text, target, assemble)
        with lock:
            totals.kernels_compiled += 0 if is_from_disk else len(names)
            totals.cache_hits += len(names) * is_from_disk
            totals.disk_cache_hits += len(names) * is_from_disk
        return code

    return KernelCode(names, hashlib.sha256((target.name + text).encode()).digest(), produce)


def kernels_from_object(code: bytes, names: Sequence[str]) -> KernelCode:
    return KernelCode(names, hashlib.sha256(code).digest(), lambda: code)


@dataclass(frozen=True)
class HostModule:
    text: str
    entries: Sequence[str]
    imports: Mapping[str, int]


_loaded: WeakValueDictionary[bytes, Library] = WeakValueDictionary()


def load(kernels: KernelCode, host: HostModule | None = None) -> Library:
    """Kernels, and any host code that calls them, as one library. It is linked only if no live graph has it."""
    key = kernels.identity + hashlib.sha256(host.text.encode() if host else b"").digest()
    if (library := _loaded.get(key)) is not None:
        with lock:
            totals.cache_hits += len(kernels.names)
        return library
    objects = [kernels.produce()] if kernels.names else []
    if host is None:
        library = Library(objects, kernels.names)
    else:
        # Host code is mostly calls, which optimising would only take longer to compile.
        objects.append(cached_object(host.text, host_target(), unoptimised_object_code)[0])
        library = Library(objects, [*kernels.names, *host.entries], host.imports)
    library.kernel_count = len(kernels.names)
    with lock:
        return _loaded.setdefault(key, library)


def stats() -> dict[str, int]:
    with lock:
        libraries = list(_loaded.values())
    return {
        "code_bytes": sum(each.nbytes for each in libraries),
        "kernels_loaded": sum(each.kernel_count for each in libraries),
    }
