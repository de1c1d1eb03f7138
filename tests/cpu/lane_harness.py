"""Runs an emitter over tensors, in this process or on an emulated Arm CPU."""

import ctypes
import re
from collections.abc import Callable, Sequence

import arm
import pytest
import torch

from fusewright.cpu.dtypes import from_memory, memory_type, to_memory
from fusewright.cpu.elementwise import apply
from fusewright.ir.ops import Op
from fusewright.llvm.assemble import assembly, object_code
from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import I64, PTR, Value
from fusewright.llvm.target import Target, host_target, named_targets

Emitter = Callable[..., Value]

TARGETS = [named_targets()[name] for name in ("host", "sse2", "avx2", "avx512", "neon")]
RUNNABLE = [target for target in TARGETS if target.runs_here or arm.is_emulated(target)]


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


def _call(function: Function, target: Target, count: int, tensors: Sequence[torch.Tensor]) -> None:
    def enter(builder, words):
        builder.call_void(function.name, words[0], *(words.address(1 + at) for at in range(len(tensors))))

    if arm.is_emulated(target):
        arm.call(function, target, enter, count, *map(arm.memory, tensors))
    else:
        library = Library([object_code(module_text([function]), target)], [function.name])
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(tensors))
        signature(library[function.name])(count, *(tensor.data_ptr() for tensor in tensors))


def run(
    emit: Emitter,
    *inputs: torch.Tensor,
    result: torch.dtype | None = None,
    target: Target | None = None,
    lanes: int | None = None,
) -> torch.Tensor:
    target, result, count = target or host_target(), result or inputs[0].dtype, len(inputs[0])
    lanes = lanes or target.lanes(32)
    function = mapping(emit, [tensor.dtype for tensor in inputs], result, target, lanes)
    padded = [torch.cat([tensor, tensor.new_zeros(-count % lanes)]) for tensor in inputs]
    output = torch.empty(len(padded[0]), dtype=result)
    _call(function, target, len(output), [output, *padded])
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
