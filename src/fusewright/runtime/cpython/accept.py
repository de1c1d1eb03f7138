"""Emits the check of a call's arguments, for programs that nothing else guards."""

from collections.abc import Mapping

from fusewright.host.emit.records import Record
from fusewright.host.emit.sizes import SizeValues
from fusewright.host.ir import HostProgram
from fusewright.ir.buffer import Buffer
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I64, PTR, Value
from fusewright.llvm.target import host_target
from fusewright.runtime.cpython.support import Support
from fusewright.runtime.tensors import dimension_of

# For a symbol's name, its least and greatest value.
Ranges = Mapping[str, tuple[int, int]]
ACCEPTS = "host_accepts"


def emit_accepts(program: HostProgram, count: int, ranges: Ranges, support: Support) -> Function:
    """Whether the first `count` inputs, all of them buffers, are laid out as traced and have sizes within `ranges`."""
    builder = Builder(host_target(), ACCEPTS, [PTR], BOOL)

    def refuse() -> None:
        builder.leave(builder.constant(BOOL, False))

    def require(condition: Value) -> None:
        with builder.when(~condition, rarely=True):
            refuse()

    arguments, size = Record(builder.parameters[0]), SizeValues(builder, refuse)
    for binding in program.bindings:
        dim, is_stride = dimension_of(binding)
        tensor = arguments.address(program.inputs.index(binding.value))
        found = builder.call("dimension", I64, tensor, builder.integer(dim), builder.constant(BOOL, is_stride))
        low, high = ranges[binding.symbol.name]
        require((found >= low) & (found <= high))
        size.known[binding.symbol] = found
    for number, buffer in enumerate(program.inputs[:count]):
        assert isinstance(buffer, Buffer)
        require(support.fits(arguments.address(number), buffer, size))
    return builder.finish(builder.constant(BOOL, True))
