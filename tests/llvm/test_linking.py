import sys

import pytest
import torch
from helpers import run_python

import fusewright

SCATTERED_ADDRESS_SPACE = """
import ctypes, mmap, torch
from helpers import compilation_of
from fusewright import loader, pipeline

x = torch.linspace(-3, -1, 100)
warm, compilation = (compilation_of(lambda x: ((x + shift).exp().sin(),), x) for shift in (1, 2))
kept = loader.load(warm, trusts_layouts=True)
kept([x])
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p


def reserve(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))


# Fill every gap, then leave single pages 4 GiB apart as the first places that the system will offer.
start = reserve(64 << 30)
for size in (1 << 24, 1 << 18, mmap.PAGESIZE):
    while reserve(size) > start:
        pass
for number in range(1, 16):
    libc.munmap(ctypes.c_void_p(start + (number << 32)), ctypes.c_size_t(mmap.PAGESIZE))
torch.testing.assert_close(loader.load(compilation, trusts_layouts=True)([x])[0], (x + 2).exp().sin())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it arranges Linux's address space")
def test_code_stays_within_reach_of_its_constants():
    run_python(SCATTERED_ADDRESS_SPACE)


AS_ON_WINDOWS = """
import llvmlite.binding as llvm

triple, create = llvm.get_process_triple(), llvm.create_lljit_compiler
llvm.get_process_triple = lambda: triple + "-elf"
llvm.create_lljit_compiler = lambda machine, suppress_errors: create(machine, suppress_errors=suppress_errors)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it arranges Linux's address space")
def test_and_reaches_them_anywhere_with_the_only_linker_that_windows_has():
    run_python(AS_ON_WINDOWS + SCATTERED_ADDRESS_SPACE)


@pytest.mark.parametrize("count", [1, 5, 100])
def test_float16_with_the_sign_of_a_float64_needs_no_library_call(count):
    def fn(x, y):
        return torch.copysign(x + 1, (y * y - 1).half()), (y + 1).half().erf(), (y * 3).half().tanh()

    args = torch.randn(count).half(), torch.randn(count, dtype=torch.float64)
    torch.testing.assert_close(fusewright.compile(fn, args)(*args), fn(*args))
