"""Host code asks for nothing but the table of services, so a runtime with no Python in it can run a program."""

import ctypes
import re

import pytest
import torch
from helpers import compilation_of

from fusewright.host.emit.program import emit_program
from fusewright.host.emit.records import Record
from fusewright.host.emit.services import Services, ThreadServices
from fusewright.host.emit.team import team_functions
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import Builder, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import I8, I64, PTR
from fusewright.llvm.target import host_target

OVERFLOW, BAD_SIZES, BAD_INDEX = 1, 2, 3


class OneAfterAnother(ThreadServices):
    def parallel_for(self, count, body, context):
        with count.builder.loop(0, count) as thread:
            count.builder.call_void(body, thread, thread + 1, context)

    def yield_thread(self, builder):
        pass


class Pointers(Services):
    """`status = run(addresses of the inputs and outputs)`, with the arena on the stack."""

    def __init__(self, program):
        super().__init__(Builder(host_target(), "run", [PTR], I64))
        self.order = [*program.inputs, *program.outputs]

    def threads(self):
        return self.builder.integer(3)

    def is_profiled(self):
        return self.builder.integer(0)

    def take_arena(self, nbytes):
        return self.builder.instruction(PTR, f"alloca {I8}, {nbytes}, align 64").to(I64)

    def allocate(self, buffer):
        assert buffer in self.order

    def store_address(self, buffer, place):
        self.builder.store(Record(self.builder.parameters[0])[self.order.index(buffer)], place)

    def deallocate(self, value):
        assert value in self.offsets

    def fail_overflow(self):
        self.builder.leave(self.builder.integer(OVERFLOW))

    def fail_checks(self, checks):
        self.builder.leave(self.builder.integer(BAD_SIZES))

    def fail_launch(self, launches, fault):
        self.builder.leave(self.builder.integer(BAD_INDEX))

    def unused(self, *_):
        pytest.fail("a static program of kernels needs no such service")

    read = conform = take_scratch = view = fallback = start = wait = unused


def test_a_runtime_of_plain_pointers_runs_a_program():
    def model(table, rows, weight):
        return ((table[rows].tanh() @ weight).softmax(0),)

    table, rows, weight = torch.randn(50, 96), torch.randint(50, (200,)), torch.randn(96, 64) / 10
    compilation = compilation_of(model, table, rows, weight)
    services = Pointers(compilation.host)
    emit_program(compilation.host, services, ())
    kernels = [each.function for each in compilation.kernels]
    team = team_functions(host_target(), OneAfterAnother())
    text = module_text([*kernels, *team, services.builder.finish(services.builder.integer(0))])
    assert compilation.host.arena_bytes and not re.search(r"^declare \S+ @(?!llvm\.)", text, re.MULTILINE)

    library, result = Library([object_code(text, host_target())], ["run"]), torch.empty(200, 64)
    addresses = (ctypes.c_void_p * 4)(*(each.data_ptr() for each in (table, rows, weight, result)))
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library["run"])
    assert run(addresses) == 0
    torch.testing.assert_close((result,), model(table, rows, weight))
    rows[7] = 50
    assert run(addresses) == BAD_INDEX
