"""Machine code in memory: loaded once per content, and unloaded when its last user goes."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import llvmlite.binding as llvm

from fusewright.runtime.counters import lock, totals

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

    def __init__(self, object_code: bytes, names: Sequence[str], imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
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
        self.nbytes = len(object_code)

    def __getitem__(self, name: str) -> int:
        return int(self._addresses[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)


_loaded: WeakValueDictionary[bytes, Library] = WeakValueDictionary()


def load(content: str, names: Sequence[str], compile_object: Callable[[], bytes]) -> Library:
    """The library that `content` fully describes, compiled only if no live graph has it."""
    key = hashlib.sha256(content.encode()).digest()
    if (library := _loaded.get(key)) is not None:
        with lock:
            totals.cache_hits += len(names)
        return library
    library = Library(compile_object(), names)
    with lock:
        totals.kernels_compiled += len(names)
        return _loaded.setdefault(key, library)


def stats() -> dict[str, int]:
    with lock:
        libraries = list(_loaded.values())
    return {"code_bytes": sum(each.nbytes for each in libraries), "kernels_loaded": sum(map(len, libraries))}
