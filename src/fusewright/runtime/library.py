"""Machine code in memory: loaded once per content, and unloaded when its last user goes."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from fusewright.llvm.assemble import object_code, unoptimised_object_code
from fusewright.llvm.link import Library
from fusewright.llvm.target import Target, host_target
from fusewright.runtime.counters import totals
from fusewright.support import disk_cache
from fusewright.support.shared_lock import lock
from fusewright.support.version import compiler_version

Assembler = Callable[[str, Target], bytes]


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
    kept: Callable[[], bytes]  # the same, but counted in no statistics


def kernels_from_source(text: str, names: Sequence[str], target: Target, assemble: Assembler) -> KernelCode:
    fetch = functools.cache(lambda: cached_object(text, target, assemble) if names else (b"", True))
    produce = functools.cache(lambda: _counted(*fetch(), len(names)))
    return KernelCode(names, hashlib.sha256((target.name + text).encode()).digest(), produce, lambda: fetch()[0])


def _counted(code: bytes, is_from_disk: bool, kernels: int) -> bytes:
    with lock:
        totals.kernels_compiled += 0 if is_from_disk else kernels
        totals.cache_hits += kernels * is_from_disk
        totals.disk_cache_hits += kernels * is_from_disk
    return code


def kernels_from_disk(code: bytes, names: Sequence[str], identity: bytes) -> KernelCode:
    return KernelCode(names, identity, lambda: _counted(code, True, len(names)), lambda: code)


def kernels_from_object(code: bytes, names: Sequence[str]) -> KernelCode:
    return KernelCode(names, hashlib.sha256(code).digest(), lambda: code, lambda: code)


@dataclass(frozen=True)
class HostModule:
    text: str
    entries: Sequence[str]
    imports: Mapping[str, int]


_loaded: WeakValueDictionary[bytes, Library] = WeakValueDictionary()


def load(kernels: KernelCode, host: HostModule | None = None) -> Library:
    """Links kernels, and any host code that calls them, as one library, unless a live graph has it already."""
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
