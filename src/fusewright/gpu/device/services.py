"""CPython's services for host code whose kernels are on one GPU, which is the current device during a call.

Memory comes from PyTorch's allocator, as in `runner.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import torch

from fusewright.gpu.device.driver import TRAILING_WORDS
from fusewright.gpu.device.runner import GpuInterpreter
from fusewright.gpu.device.sites import LaunchSite, site_functions
from fusewright.host.emit.records import Record
from fusewright.host.emit.services import DeviceServices
from fusewright.host.ir import Launch
from fusewright.ir.algebra.arith import substitute
from fusewright.ir.algebra.index import Atom, Index
from fusewright.ir.buffer import Buffer, Strided
from fusewright.llvm.ssa import BOOL, I32, I64, PTR, Value
from fusewright.runtime import tensors
from fusewright.runtime.cpython.entries import CallRecord
from fusewright.runtime.cpython.services import CPythonServices, HostCode
from fusewright.runtime.cpython.support import Support
from fusewright.support import torch_private


class Given(IntEnum):
    """The tuple that a call passes after its arguments. Only a program that can fault has the last two."""

    STREAM = 0
    STATUS = 1  # its address
    MARK = 2  # a function, called after the last launch that can fault


class GpuServices(CPythonServices, DeviceServices):
    """Takes memory from PyTorch's GPU allocator, and queues each launch through the driver."""

    def __init__(self, interpreter: GpuInterpreter, support: Support) -> None:
        super().__init__(interpreter.program, len(interpreter.program.inputs), support, fills=False)
        self._interpreter = interpreter
        (self._device,) = interpreter.devices
        self._given_items = Record(self._call.address(CallRecord.GIVEN))
        self._stream = self._given_integer(Given.STREAM).to(PTR)
        self._sites: dict[object, LaunchSite] = {}
        self._typed_arenas: dict[torch.dtype, int] = {}

    def emit(self, *, trusts_layouts: bool) -> HostCode:
        code = super().emit(trusts_layouts=trusts_layouts)
        return replace(code, functions=[*site_functions(self.builder.target), *code.functions])

    def take_arena(self, nbytes: Value) -> Value:
        """Allocates the arena on the GPU, and gives its address.

        It is kept as a tensor of each dtype that ATen sees in it, so that a view is one quick call.
        """
        python = self._python
        with python.temporaries():
            arena = self._empty((nbytes,), (1,), torch.uint8, self._device)
            for dtype in dict.fromkeys([torch.uint8, *self._interpreter.dtypes_seen_in_arena]):
                self._typed_arenas[dtype] = python.new_slot()
                typed = arena if dtype == torch.uint8 else python.call(torch.Tensor.view, arena, dtype)
                python.put(self._typed_arenas[dtype], typed)
            return self._address_of(arena, "the arena").to(I64)

    def take_scratch(self, nbytes: Value) -> Value:
        return self._address_of(self._empty((nbytes,), (1,), torch.uint8, self._device), "scratch")

    def allocate(self, buffer: Buffer) -> None:
        self._define(buffer, self._empty(buffer.sizes, buffer.strides, buffer.dtype, buffer.device))

    def queue(self, launch: Launch, addresses: Sequence[Value]) -> None:
        builder = self.builder
        python = self._python
        interpreter = self._interpreter
        kernel = interpreter.gpu_kernels[launch.kernel.name]
        function = kernel.function
        site = self._sites.setdefault((kernel, launch.symbols), LaunchSite(kernel))
        own_symbols: dict[Atom, Index] = dict(zip(function.symbols, launch.symbols, strict=True))
        with python.temporaries():
            scratch = [self.take_scratch(self.size(substitute(each, own_symbols))) for each in function.scratch_bytes]
            parameters = [*addresses, *scratch]
            if function.reports_faults:
                parameters.append(self._given_integer(Given.STATUS) + interpreter.status_offsets[id(launch)])
            parameters += map(self.size, launch.symbols)
            words = Record.on_stack(builder, [*parameters, *TRAILING_WORDS]).pointer
            count = len(parameters)
            plan = builder.call("PyByteArray_AsString", PTR, python.constant(site.plan))

            def is_stale() -> Value:
                return ~builder.call("plan_holds", BOOL, plan, words, builder.integer(count))

            # Another thread may plan for other sizes before Python returns.
            with builder.when(is_stale(), rarely=True), builder.repeat(is_stale), python.temporaries():
                python.call(site.replan, words.to(I64))
            all_words = builder.integer(count + len(TRAILING_WORDS))
            name = builder.string(launch.kernel.name)
            code = builder.call(
                "queue_launch", I32, plan, words, all_words, self._stream, name, self.is_profiled().ne(0)
            )
            with builder.when(code.ne(0), rarely=True), python.temporaries():
                python.call(site.fail, code.to(I64))
            if id(launch) in interpreter.last_faulting:
                python.made_by("PyObject_CallNoArgs", self._given_items.address(Given.MARK))

    def _conforming(self, buffer: Buffer) -> tensors.Conforming:
        return self._interpreter.conforming(buffer)

    def _arena_tensor(self, view: Strided) -> Value:
        start = self.size(self.offsets[view.buffer]) // view.dtype.itemsize + self.size(view.offset)
        arena = self._python.in_slot(self._typed_arenas[view.dtype])
        return self._python.call(torch_private.reinterpret_tensor, arena, view.sizes, view.strides, start)

    def _empty(self, sizes: object, strides: object, dtype: torch.dtype, device: torch.device) -> Value:
        make = torch_private.empty_strided_cpu if device.type == "cpu" else torch_private.empty_strided_cuda
        return self._python.call(make, sizes, strides, dtype)

    def _address_of(self, tensor: Value, name: str) -> Value:
        place = self.builder.stack(I64, 1)
        self._store_address(tensor, name, place)
        return self.builder.load(PTR, place)

    def _given_integer(self, item: Given) -> Value:
        return self.builder.call("PyLong_AsLongLong", I64, self._given_items.address(item))
