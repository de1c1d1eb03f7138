"""A plan as JSON. Only the compiler that wrote one reads it, so this mirrors the classes and promises nothing."""

import dataclasses
from typing import Any

from torch import fx

from fusewright.host import ir as host_ir
from fusewright.ir.algebra.index import Compound, IndexOp, Polynomial, Symbol, product
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.formats import NumberFormat
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding
from fusewright.program import formulas
from fusewright.program.archive.graph_json import read_graph, write_graph
from fusewright.program.archive.value_json import decode, encode
from fusewright.program.plan import VersionPlan
from fusewright.program.regions import Region
from fusewright.program.sizes import Condition
from fusewright.runtime.custom_ops import auto_functionalized_at_offsets
from fusewright.runtime.frozen import Freezing, Packing

_RECORDS = [each for each in vars(host_ir).values() if isinstance(each, type) and dataclasses.is_dataclass(each)]
_RECORDS += [Buffer, NumberFormat, Opaque, Strided, Origin, Binding, Freezing, Packing, Region, VersionPlan]
_MAKERS: dict[str, Any] = {
    **{each.__name__: each for each in (*_RECORDS, Symbol)},
    "Condition": formulas.condition,
    "Compound": lambda function, left, right: Compound.of(IndexOp(function), left, right),
    "Polynomial": lambda *terms: sum(product(term) for term in terms),
}


def write_plan(plan: VersionPlan) -> list[Any]:
    """A table of records, each of which refers to earlier ones by number. The last is the plan."""
    table: list[Any] = []
    numbers: dict[int, tuple[int, object]] = {}

    def record(value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            return {"graph": write_graph(value)}
        if value is auto_functionalized_at_offsets:  # a stored graph may not call it, so it is no ordinary function
            return {"updating": None}
        if type(value).__name__ not in _MAKERS:
            return NotImplemented
        if id(value) not in numbers:
            table.append([type(value).__name__, encode(_parts(value), record)])
            numbers[id(value)] = len(table) - 1, value
        return {"record": numbers[id(value)][0]}

    record(plan)
    return table


def _parts(value: Any) -> list[Any]:
    match value:
        case Symbol():
            return [value.name, value.low, value.hint, value.high]
        case Condition():
            return [value.text]
        case Compound():
            return [str(value.function), value.left, value.right]
        case Polynomial():
            return [[factor, *monomial] for monomial, factor in value.terms.items()]
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def read_plan(table: list[Any]) -> VersionPlan:
    made: list[Any] = []

    def record(data: dict[str, Any]) -> Any:
        if "graph" in data:
            return read_graph(data["graph"])
        if "updating" in data:
            return auto_functionalized_at_offsets
        return made[data["record"]] if "record" in data else NotImplemented

    for kind, parts in table:
        made.append(_MAKERS[kind](*decode(parts, record)))
    plan: VersionPlan = made[-1]
    return plan
