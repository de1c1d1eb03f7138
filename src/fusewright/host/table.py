"""Runs a host program that needs no ATen as one native call, with no Python between its kernels.

The launches are written once as a table in which each word is a constant plus two *slots*. A call
fills in the slots: the arena, the addresses of its tensors and the values of symbolic sizes.
"""

import functools
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.host.interpreter import fault_error, null_address, read_binding
from fusewright.host.ir import Allocate, CallAten, Deallocate, HostProgram, Launch, View
from fusewright.host.plan import live_bytes
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.index import Index, Symbolic, evaluate
from fusewright.ir.program import Value, map_leaves, values_in
from fusewright.runtime import arenas, outputs, threads
from fusewright.runtime.counters import count_call

_NOTHING, _ARENA, _SCRATCH = range(3)


def fits_a_table(program: HostProgram) -> bool:
    launches = [each for each in program.instructions if isinstance(each, Launch)]
    return not any(isinstance(each, CallAten) for each in program.instructions) and all(
        len(each.inputs) + len(each.outputs) + len(each.symbols) <= threads.MOST_TABLE_ARGUMENTS for each in launches
    )


class LaunchTable:
    """Does what the interpreter would, for inputs that are laid out as they were traced."""

    def __init__(self, program: HostProgram, kernels: Mapping[str, int]) -> None:
        self._kernels = kernels  # keeps the code loaded
        self._bindings = [(program.inputs.index(each.value), each) for each in program.bindings]
        self._constants, self._results = list(program.constants.values()), program.outputs
        allocations = [each for each in program.instructions if isinstance(each, Allocate)]
        launches = [each for each in program.instructions if isinstance(each, Launch)]
        self._fresh = [(each.buffer, each.buffer.nbytes) for each in allocations if each.offset is None]
        self._views = [each for each in program.instructions if isinstance(each, View)]
        self._origins = [each.origins for each in launches]
        self._counts = len(allocations), sum(isinstance(each, Deallocate) for each in program.instructions)
        self._memory, self._live = (program.arena_bytes, program.scratch_bytes), set(live_bytes(program))
        # A call's objects are its arguments, the constants, its fresh tensors and its views, in that order.
        values = [
            *program.inputs,
            *program.constants,
            *(each for each, _ in self._fresh),
            *(each.result for each in self._views),
        ]
        numbers = {value: number for number, value in enumerate(values)}
        offsets = {each.buffer: each.offset for each in allocations if each.offset is not None}
        tensors = dict.fromkeys(
            buffer for each in launches for buffer in each.inputs + each.outputs if buffer not in offsets
        )
        self._tensors = [(numbers[buffer], buffer.name) for buffer in tensors]
        self._numbers = {
            value: numbers[value]
            for value in (*(each.source.buffer for each in self._views), *values_in(program.outputs))
        }
        self._slots: dict[Value | Symbolic, int] = {buffer: _SCRATCH + 1 + at for at, buffer in enumerate(tensors)}
        words = array("q", [len(launches)])
        for launch in launches:
            arguments = [
                self._word(offsets[each], _ARENA) if each in offsets else self._word(0, self._slots[each])
                for each in launch.inputs + launch.outputs
            ]
            header = [
                self._word(kernels[launch.kernel.name]),
                self._word(0, _SCRATCH),
                self._word(program.scratch_bytes),
            ]
            record = [*header, self._word(launch.kernel.work), *arguments, *map(self._word, launch.symbols)]
            words.extend([len(record), *(part for word in record for part in word)])
        self._table = words.tobytes()
        self._symbolic = [each for each in self._slots if isinstance(each, Symbolic)]
        del self._slots
        self._last: _Sizes | None = None

    def returns_only_fresh_static_tensors(self, count: int) -> bool:
        fresh = {buffer for buffer, _ in self._fresh}
        return not self._bindings and len(self._results) == count and fresh.issuperset(values_in(self._results))

    def _word(self, index: Index, base: int = _NOTHING) -> tuple[int, int]:
        if isinstance(index, int):
            return index, base
        return 0, base | self._slots.setdefault(index, _SCRATCH + 1 + len(self._slots)) << 32

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        numbers = [read_binding(binding, arguments[at]) for at, binding in self._bindings]
        sizes = self._last
        if sizes is None or sizes.numbers != numbers:
            sizes = self._last = _Sizes(self, numbers)
        objects: list[Any] = [*arguments, *self._constants, *[outputs.empty(*layout) for layout in sizes.fresh]]
        addresses = [objects[at].data_ptr() or null_address(objects[at], name) for at, name in self._tensors]
        count = threads.available()
        nbytes = sizes.arena_bytes + sizes.scratch_bytes * count
        arena = arenas.acquire(nbytes) if nbytes else None
        try:
            start = arena.address if arena else 0
            failed, status = threads.run_table(
                self._table, [0, start, start + sizes.arena_bytes, *addresses, *sizes.slots], count
            )
        finally:
            if arena is not None:
                arenas.release(arena)
        allocations, deallocations = self._counts
        count_call(allocations, allocations if status else deallocations, sizes.peak_bytes)
        if status:
            objects.clear()  # the traceback keeps this frame
            raise fault_error(status, self._origins[failed])
        for at, shape, strides, offset in sizes.views:
            objects.append(objects[at].as_strided(shape, strides, objects[at].storage_offset() + offset))

        def result(leaf: object) -> object:
            if isinstance(leaf, Buffer | Opaque):
                return objects[self._numbers[leaf]]
            return evaluate(leaf, sizes.symbols) if isinstance(leaf, Symbolic) else leaf

        return [
            objects[self._numbers[each]] if type(each) is Buffer else map_leaves(result, each) for each in self._results
        ]


class _Sizes:
    """Everything about a call that depends only on its symbols."""

    def __init__(self, table: LaunchTable, numbers: list[int]) -> None:
        self.numbers = numbers
        self.symbols = {binding.symbol: number for (_, binding), number in zip(table._bindings, numbers, strict=True)}
        size = functools.cache(lambda index: evaluate(index, self.symbols))

        def layout(view: Buffer | Strided) -> tuple[tuple[int, ...], tuple[int, ...]]:
            return tuple(map(size, view.sizes)), tuple(map(size, view.strides))

        self.arena_bytes, self.scratch_bytes = map(size, table._memory)
        self.peak_bytes = max(map(size, table._live), default=0)
        self.slots = list(map(size, table._symbolic))
        self.fresh = [(*layout(buffer), buffer.dtype, size(nbytes)) for buffer, nbytes in table._fresh]
        self.views = [
            (table._numbers[each.source.buffer], *layout(each.source), size(each.source.offset))
            for each in table._views
        ]
