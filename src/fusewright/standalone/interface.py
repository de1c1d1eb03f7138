"""A library's arguments and results, as its header and `describe` give them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fusewright.host.ir import HostProgram, View
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.ceilings import ceiling
from fusewright.ir.algebra.index import Atom, Index, Symbol, Symbolic, by_rank, symbols
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.printer import Printer
from fusewright.program.signature import FixedSlot, IntegerSlot, Signature, TensorSlot
from fusewright.program.sizes import renamed
from fusewright.program.trees import Tree
from fusewright.standalone.language_model import Encoder
from fusewright.support.errors import BuildError

Returned: TypeAlias = Strided | Index | bool | float

DLPACK_CODES = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), "kDLInt"),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32, torch.uint64), "kDLUInt"),
    **dict.fromkeys((torch.float16, torch.float32, torch.float64), "kDLFloat"),
    **dict.fromkeys((torch.complex64, torch.complex128), "kDLComplex"),
    torch.bfloat16: "kDLBfloat",
    torch.bool: "kDLBool",
}
_NUMBER_TYPES = {bool: torch.bool, float: torch.float64}
VARIES = -1


@dataclass(frozen=True)
class Port:
    """An argument or a result, as an `fw_tensor_info`. It has no `shape` if even its rank varies."""

    name: str
    text: str
    dtype: torch.dtype
    shape: Sequence[int] | None
    order: Sequence[int] = ()
    is_updated: bool = False
    fixed_layout: str = ""  # the error for other strides than those of `order`, if the model can tell them apart
    notes: Sequence[str] = ()  # on the sizes from data that it is the first to have

    def __post_init__(self) -> None:
        if self.dtype not in DLPACK_CODES:
            raise BuildError(f"cannot build the program, since {self.name} is {self.dtype}, which C cannot be given")


def returned_by(program: HostProgram) -> list[Returned | None]:
    """What a program returns. A constant that is no number, such as a string, is given as None."""
    views: dict[object, Strided] = {each.result: each.source for each in program.walk() if isinstance(each, View)}
    found = (each.whole if isinstance(each, Buffer) else views.get(each, each) for each in program.outputs)
    return [each if isinstance(each, Strided | Symbolic | int | float) else None for each in found]


def arguments_of(signature: Signature, updated: Sequence[int]) -> list[Port]:
    """Describes each argument that is not fixed. `updated` has the positions of those that the model writes into."""
    read = (signature.names[each.leaf] for each in signature.layout_reads)
    fixed = {name: f"{name} must be laid out as its example, since the model reads its strides" for name in read}
    ports: list[Port] = []
    for name, slot in zip(signature.names, signature.slots, strict=True):
        if isinstance(slot, TensorSlot):
            shape = [size if isinstance(size, int) else VARIES for size in slot.sizes]
            ports.append(
                Port(name, str(slot), slot.dtype, shape, slot.order, len(ports) in updated, fixed.get(name, ""))
            )
        elif isinstance(slot, IntegerSlot):
            ports.append(Port(name, str(slot), torch.int64, []))
    return ports


def least_shapes(signature: Signature) -> list[list[int]]:
    """For each tensor argument, each size that is fixed, and the least of each that is a symbol."""

    def least(size: Index) -> int:
        if isinstance(size, Symbol):
            return signature.dimensions[size.name].low
        return size if isinstance(size, int) else 0

    return [[least(size) for size in slot.sizes] for slot in signature.slots if isinstance(slot, TensorSlot)]


def encoder_input(encoder: Encoder, arguments: Sequence[Port]) -> Port:
    """Describes the source of a request, which is one row of the step's `inputs`."""
    if encoder.shape is None:
        return Port("the source", f"int64[1 to {encoder.most_results} tokens]", torch.int64, [VARIES])
    *_, inputs, _input_mask, _kept = arguments
    text = f"{str(inputs.dtype).removeprefix('torch.')}{list(encoder.shape)}"
    return Port("the source", text, inputs.dtype, encoder.shape)


def results_of(signature: Signature, versions: Sequence[tuple[HostProgram, Mapping[str, str]]]) -> list[Port]:
    """Describes each result, as far as all versions agree.

    Each version comes with the signature's name for each of its symbols. The first is the most general.
    """
    ports = []
    general, names = versions[0]
    spelling = _Spelling(signature, general, names)
    for name, *each in zip(
        signature.results.paths("result"), *(returned_by(host) for host, _ in versions), strict=True
    ):
        if len({(other is None, isinstance(other, Strided)) for other in each}) > 1:
            raise BuildError(f"cannot build the program, since the type of {name} depends on the sizes of a call")
        if (first := each[0]) is None:
            continue
        if not isinstance(first, Strided):
            dtype = _NUMBER_TYPES.get(type(first), torch.int64)
            ports.append(Port(name, str(dtype).removeprefix("torch."), dtype, []))
            continue
        if any(other.dtype != first.dtype for other in each):
            raise BuildError(f"cannot build the program, since the dtype of {name} depends on the sizes of a call")
        shape = None
        if all(other.rank == first.rank for other in each):
            by_dim = zip(*(other.sizes for other in each), strict=True)
            shape = [sizes[0] if len({*sizes}) == 1 and isinstance(sizes[0], int) else VARIES for sizes in by_dim]
        text = f"{str(first.dtype).removeprefix('torch.')}[{', '.join(map(spelling.of, first.sizes))}]"
        ports.append(Port(name, text, first.dtype, shape, notes=spelling.new_notes()))
    return ports


class _Spelling:
    """Writes a version's sizes in the user's own names. Those that only the call can tell are #1, #2 and so on."""

    def __init__(self, signature: Signature, program: HostProgram, names: Mapping[str, str]) -> None:
        self._signature = signature
        self._names = names
        self._known = {binding.symbol for binding in program.bindings}
        self._stand_ins: dict[Atom, Index] = {}
        self._notes: list[str] = []

    def of(self, size: Index) -> str:
        for symbol in sorted(symbols(size) - self._known - self._stand_ins.keys(), key=by_rank):
            name = f"#{len(self._stand_ins) + 1}"
            self._stand_ins[symbol] = Symbol(name, symbol.low, symbol.hint)
            most = ceiling(symbol, self._known)
            limit = "" if most is None else f", and is at most {self.of(most)}"
            self._notes.append(f"{name} is found in the call{limit}")
        text = Printer(str).index(arith.substitute(size, self._stand_ins))
        return self._signature.spelt(renamed(text, self._names))

    def new_notes(self) -> list[str]:
        """A sentence on each such size that has been written since the last time."""
        notes, self._notes = self._notes, []
        return notes


def nesting_of(signature: Signature, program: HostProgram) -> str:
    """JSON from which `numpy_module.py` flattens arguments and nests results, as a Program does."""

    def argument(slot: object) -> dict[str, Any]:
        if isinstance(slot, FixedSlot):
            return {"kind": "fixed", "repr": repr(slot.value)}
        return {"kind": "tensor" if isinstance(slot, TensorSlot) else "number"}

    def result(output: object, returned: Returned | None) -> dict[str, Any]:
        if returned is None:
            value = output if isinstance(output, str | None) else repr(output)
            return {"kind": "fixed", "value": value, "repr": repr(value)}
        return {"kind": "tensor" if isinstance(returned, Strided) else "number"}

    arguments = map(argument, signature.slots)
    results = map(result, program.outputs, returned_by(program))
    parameters = {name: _described(tree, arguments) for name, tree in signature.parameters.items()}
    return json.dumps(
        {
            "parameters": parameters,
            "ordered_keywords": signature.ordered_keywords,
            "results": _described(signature.results, results),
        },
        default=str,
    )


def _described(tree: Tree, leaves: Iterator[dict[str, Any]]) -> dict[str, Any]:
    if tree.kind == "leaf":
        return next(leaves)
    kind = "namedtuple" if tree.is_named_tuple else tree.kind
    return {
        "kind": kind,
        "keys": list(tree.keys),
        "ordered": tree.is_ordered,
        "children": [_described(each, leaves) for each in tree.children],
    }
