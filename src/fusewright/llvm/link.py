"""Links object code into this process."""

import ctypes
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from fusewright.llvm.assemble import target_machine
from fusewright.llvm.target import host_target
from fusewright.support.shared_lock import lock

# A linker keeps 9 KiB of every library that it ever had, until it and all its libraries are gone.
_LIBRARIES_PER_LINKER = 16
_serial_numbers = itertools.count()


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if host_target().is_linked_in_pieces:
        # The linker compiles a little code of its own for each library, which must be of the same kind as ours.
        return llvm.create_lljit_compiler(target_machine(host_target()), suppress_errors=True)
    # JITLink keeps a library in one piece, so code reaches its constants by short offsets.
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
        self.nbytes = sum(map(len, objects))
        self.kernel_count = len(names)

    def __getitem__(self, name: str) -> int:
        return int(self._addresses[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)


def address_in(shared_library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(shared_library[name], ctypes.c_void_p).value or 0
