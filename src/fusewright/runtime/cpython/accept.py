"""Emits the check of a call's arguments, for programs that nothing else guards."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusewright.host.emit.records import Record
from fusewright.host.emit.sizes import SizeValues
from fusewright.host.ir import HostProgram
from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Buffer
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I64, PTR, Value
from fusewright.llvm.target import host_target
from fusewright.runtime.cpython.support import Support
from fusewright.runtime.tensors import dimension_of

ACCEPTS = "host_accepts"


@dataclass(frozen=True)
class Acceptance:
    """A call is accepted if `margin` is not negative.

    Each symbol of that has a value: a number, or the name of a symbol that the host program binds.
    """

    margin: Index
    values: Mapping[Symbol, int | str]


def emit_accepts(program: HostProgram, count: int, acceptance: Acceptance, support: Support) -> Function:
    """Whether the first `count` inputs, all of them buffers, are laid out as traced and have accepted sizes."""
    builder = Builder(host_target(), ACCEPTS, [PTR], BOOL)

    def refuse() -> None:
        builder.leave(builder.constant(BOOL, False))

    def require(condition: Value) -> None:
        with builder.when(~condition, rarely=True):
            refuse()

    arguments = Record(builder.parameters[0])
    size = SizeValues(builder, refuse)
    for binding in program.bindings:
        dim, is_stride = dimension_of(binding)
        tensor = arguments.address(program.inputs.index(binding.value))
        found = builder.call("dimension", I64, tensor, builder.integer(dim), builder.constant(BOOL, is_stride))
        require(found >= 0)
        size.known[binding.symbol] = found
    bound = {binding.symbol.name: binding.symbol for binding in program.bindings}
    for symbol, value in acceptance.values.items():
        size.known[symbol] = size(bound[value] if isinstance(value, str) else value)
    require(size(acceptance.margin) >= 0)
    for number, buffer in enumerate(program.inputs[:count]):
        assert isinstance(buffer, Buffer)
        require(support.fits(arguments.address(number), buffer, size))
    return builder.finish(builder.constant(BOOL, True))
