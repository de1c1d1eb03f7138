"""Runs an emitter over tensors, through a small JIT of its own."""

import ctypes
import functools
import itertools
import re
from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
import pytest
import torch

from fusewright.cpu.dtypes import from_memory, memory_type, to_memory
from fusewright.cpu.elementwise import apply
from fusewright.ir.ops import Op
from fusewright.llvm.assemble import assembly, object_code
from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.ssa import I64, PTR, Value
from fusewright.llvm.target import Target, host_target, named_targets

Emitter = Callable[..., Value]

TARGETS = [named_targets()[name] for name in ("host", "sse2", "avx2", "avx512", "neon")]
RUNNABLE = [target for target in TARGETS if target.runs_here]

_library_numbers = itertools.count()


@pytest.fixture
def one_thread():
    """On a busy machine, waking eager's threads takes far longer than these small references."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def emitter(op: Op) -> Emitter:
    return lambda *operands: apply(op, list(operands))


def mapping(
    emit: Emitter,
    sources: Sequence[torch.dtype],
    result: torch.dtype,
    target: Target,
    lanes: int,
    name: str = "mapping",
) -> Function:
    """A function of a count, an output and inputs."""
    builder = Builder(target, name, [I64, PTR, *(PTR for _ in sources)], None)
    count, output, *inputs = builder.parameters
    with builder.loop(0, count, lanes) as index:
        operands = []
        for pointer, dtype in zip(inputs, sources, strict=True):
            type = memory_type(dtype).times(lanes)
            operands.append(from_memory(builder.load(type, pointer.advance(type, index)), dtype))
        value = to_memory(emit(*operands), result)
        builder.store(value, output.advance(value.type, index))
    return builder.finish()


@functools.cache
def _jit():
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(function: Function, target: Target):
    """The loaded library, which must outlive every call into it."""
    code = object_code(module_text([function]), target)
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    return library.export_symbol(function.name).link(_jit(), f"lanes{next(_library_numbers)}")


def run(
    emit: Emitter,
    *inputs: torch.Tensor,
    result: torch.dtype | None = None,
    target: Target | None = None,
    lanes: int | None = None,
) -> torch.Tensor:
    target, result, count = target or host_target(), result or inputs[0].dtype, len(inputs[0])
    lanes = lanes or target.lanes(32)
    library = link(mapping(emit, [tensor.dtype for tensor in inputs], result, target, lanes), target)
    padded = [torch.cat([tensor, tensor.new_zeros(-count % lanes)]) for tensor in inputs]
    output = torch.empty(len(padded[0]), dtype=result)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(inputs)))
    signature(library["mapping"])(len(output), output.data_ptr(), *(tensor.data_ptr() for tensor in padded))
    return output[:count]


def called_symbols(functions: Sequence[Function], target: Target) -> set[str]:
    text = assembly(module_text(functions), target)
    return set(re.findall(r"^\s*(?:callq?|jmpq?|bl|b)\s+\*?([A-Za-z_]\w*)", text, re.MULTILINE))


def assert_same(actual: torch.Tensor, expected: torch.Tensor, note: object = "") -> None:
    """Equal values, NaNs and signs of zero."""
    wrong = actual != expected
    if actual.is_floating_point():
        wrong = (wrong | (actual.signbit() != expected.signbit())) & ~(actual.isnan() & expected.isnan())
    places = wrong.nonzero().flatten()[:5].tolist()
    assert not places, (note, [(place, actual[place].item(), expected[place].item()) for place in places])
