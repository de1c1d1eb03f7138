"""A GPU kernel, ready to launch. It makes and keeps a binary for each variant that its calls need."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fusewright.gpu.codegen.blocks import UNIT
from fusewright.gpu.codegen.emit import TritonFunction
from fusewright.gpu.codegen.generator import TritonSource
from fusewright.gpu.codegen.variants import Variant, typical_variant, variant_for
from fusewright.gpu.device.binaries import Binary, Job, binaries, cache_key
from fusewright.gpu.device.driver import Launcher, driver_for
from fusewright.gpu.device.streams import GpuStream, Stream
from fusewright.gpu.targets import INTERPRETER, GpuTarget
from fusewright.ir.algebra.index import evaluate
from fusewright.support import disk_cache

_MOST_REMEMBERED_SIZES = 1024
# Below this many elements every choice of blocks takes about as long as the launch itself.
_WORTH_TUNING = 1 << 18
# A program may have this much shared memory on the GPUs of both vendors.
_MOST_SHARED_BYTES = 64 << 10

# What launches a kernel, given a number of programs, a stream and its parameters; and that number.
Plan = tuple[Callable[[int, int, Sequence[int]], None], int]


class GpuKernel:
    def __init__(self, source: TritonSource, target: GpuTarget, *, autotunes: bool) -> None:
        self.function: TritonFunction = source.function
        self.device: torch.device = source.device
        self.target = target
        self.compiled: dict[Variant, Binary] = {}
        self._autotunes = autotunes and self.function.is_repeatable
        self._plans: dict[tuple[tuple[int, ...], bool], Plan] = {}

    def current_stream(self) -> Stream:
        if self.target == INTERPRETER:
            return Stream()
        stream = GpuStream(self.device)
        with stream.selected():
            driver_for(self.target.backend).prepare_thread(self.device.index or 0)
        return stream

    def launch(self, stream: Stream, addresses: list[int], status: int, values: tuple[int, ...]) -> None:
        """Queues the kernel on a stream.

        `addresses` are those of its inputs and outputs, and `values` those of its symbols.
        """
        function = self.function
        if function.scratch_bytes:
            sizes = function.sizes(values)
            counts = (evaluate(count, sizes) for count in function.scratch_bytes)
            scratch = [torch.empty(count, dtype=torch.uint8, device=self.device) for count in counts]
            addresses += map(torch.Tensor.data_ptr, scratch)
        words = [*addresses, status, *values] if function.reports_faults else [*addresses, *values]
        with stream.selected():
            launcher, programs = self.plan(stream, words)
            if programs:
                launcher(programs, stream.handle, words)

    def plan(self, stream: Stream, words: list[int]) -> Plan:
        """The launcher and the number of programs for a launch with these parameters, on the current device."""
        function = self.function
        is_aligned = not any(address % UNIT for address in itertools.compress(words, function.walks))
        key = tuple(words[len(function.pointer_types) :]), is_aligned
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_REMEMBERED_SIZES:
                self._plans.clear()
            plan = self._plan(stream, words, *key)
            self._plans[key] = plan
        return plan

    def _plan(self, stream: Stream, words: list[int], values: tuple[int, ...], aligned: bool) -> Plan:
        variant = variant_for(self.function, values, is_aligned=aligned)
        if self.target == INTERPRETER:
            return self._interpreted(variant, values)
        while variant.blocks.rows > 1 and not self._fits(variant):
            variant = replace(variant, blocks=replace(variant.blocks, rows=variant.blocks.rows // 2))
        is_large = self._programs(variant, values) * variant.blocks.elements >= _WORTH_TUNING
        if self._autotunes and is_large and isinstance(stream, GpuStream) and not stream.is_capturing:
            variant = self._fastest(variant, stream, words, values)
        return self._launcher(variant), self._programs(variant, values)

    def _interpreted(self, variant: Variant, values: tuple[int, ...]) -> Plan:
        from fusewright.gpu.device import interpret

        function = self.function
        variant = replace(variant, blocks=interpret.coarsened(variant.blocks, self._programs(variant, values)))
        return lambda count, _, words: interpret.run(function, variant, count, words), self._programs(variant, values)

    def _programs(self, variant: Variant, values: Sequence[int]) -> int:
        return self.function.shape.programs(variant.blocks, self.function.sizes(values))

    def job(self, variant: Variant) -> Job:
        return self.function, variant, self.target

    def _fits(self, variant: Variant) -> bool:
        """Whether a variant's shared memory is within the limit.

        Triton may pass a whole tile through shared memory to change its layout. Only compiling tells.
        """
        _compile([(self, variant)])
        return self.compiled[variant].shared_bytes <= _MOST_SHARED_BYTES

    def _launcher(self, variant: Variant) -> Launcher:
        _compile([(self, variant)])
        return driver_for(self.target.backend).launcher(self.compiled[variant], self.device.index or 0)

    def _fastest(self, first: Variant, stream: GpuStream, words: list[int], values: tuple[int, ...]) -> Variant:
        """Times neighbours of the heuristic's choice on the call's own data, once for sizes of this order."""
        variants = [first, *(replace(first, blocks=each) for each in self.function.shape.alternatives(first.blocks))]

        def seconds(variant: Variant) -> float:
            programs = self._programs(variant, values)
            return stream.seconds(functools.partial(self._launcher(variant), programs, stream.handle, words))

        def measure() -> bytes:
            usable = [first, *filter(self._fits, variants[1:])]
            return bytes([variants.index(min(usable, key=seconds))])

        key = cache_key(self.job(first), "fastest", stream.device_name(), self._programs(first, values).bit_length())
        choice, _ = disk_cache.cached(key, measure)
        return variants[choice[0]]


def _compile(wanted: Sequence[tuple[GpuKernel, Variant]]) -> None:
    missing = [(kernel, variant) for kernel, variant in wanted if variant not in kernel.compiled]
    made = binaries([kernel.job(variant) for kernel, variant in missing])
    for (kernel, variant), binary in zip(missing, made, strict=True):
        kernel.compiled[variant] = binary


def compile_ahead(kernels: Sequence[GpuKernel]) -> None:
    """Compiles each kernel for the sizes that it was traced with."""
    _compile([(kernel, typical_variant(kernel.function)) for kernel in kernels if kernel.target != INTERPRETER])
