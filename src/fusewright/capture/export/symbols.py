"""Reads symbolic sizes and their guards from PyTorch's tracing, as a signature's sizes and conditions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fusewright.ir.algebra.index import Index
from fusewright.program import formulas
from fusewright.program.signature import FixedSlot, IntegerSlot, Slot, slot_for
from fusewright.program.size_checks import Dimension
from fusewright.program.sizes import Condition, DimNames, spelt
from fusewright.program.trees import Tree
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

_EXAMPLE_WHEN_UNKNOWN = 8
_INTEGERS = ("Integer", "Zero", "One")


def text_of(expression: Any) -> str:
    return str(torch_private.PythonPrinter().doprint(expression))


def size_from(expression: Any) -> Index:
    """Raises ValueError or SyntaxError for a sympy expression that a formula cannot say."""
    return int(expression) if expression.is_Integer else formulas.size(text_of(expression))


def condition_from(text: str, reason: str = "") -> Condition:
    try:
        return formulas.condition(text, reason)
    except (SyntaxError, ValueError) as error:
        raise CaptureError(f"cannot check the model's condition {text}; make the sizes in it static") from error


def conditions_from(texts: Iterable[str]) -> list[Condition]:
    """Leaves out those that always hold."""
    conditions = map(condition_from, dict.fromkeys(texts))
    return [each for each in conditions if not each.always_holds]


def arguments_of(program: ExportedProgram) -> list[fx.Node]:
    """The inputs of the graph that a call passes, in the order in which it was exported."""
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in inputs if spec.kind is InputKind.USER_INPUT]


def sizes_of(argument: fx.Node) -> list[Any]:
    """The sizes of a tensor, or an integer itself, as ints and SymInts."""
    example = argument.meta.get("val")
    if isinstance(example, torch.Tensor):
        return list(example.shape)
    return [example] if type(example) in (int, torch.SymInt) else []


def shape_env_of(arguments: Iterable[fx.Node]) -> Any:
    """PyTorch's record of the symbols and guards, or None if no size is dynamic."""
    dynamic = (size for each in arguments for size in sizes_of(each) if isinstance(size, torch.SymInt))
    return next((torch_private.symbolic_parts(size)[1] for size in dynamic), None)


def limits_of(limits: Any) -> list[int | None]:
    return [int(each) if type(each).__name__ in _INTEGERS else None for each in (limits.lower, limits.upper)]


def read_slots(
    program: ExportedProgram, arguments: Sequence[fx.Node], *, is_exact: bool
) -> tuple[list[Slot], dict[str, Dimension], DimNames]:
    """The arguments' slots, with the range and the name of each symbol.

    Unless it `is_exact`, the program was traced as if no size were 0 or 1, and its ranges may just say that.
    """
    dimensions: dict[str, Dimension] = {}
    shape_env = shape_env_of(arguments)
    named = {} if shape_env is None else torch_private.dim_names(shape_env)
    alone = {str(size) for each in arguments for size in sizes_of(each)}

    def size_of(number: int | torch.SymInt) -> Index:
        if isinstance(number, int):
            return number
        expression = torch_private.symbolic_parts(number)[0]
        for symbol in expression.free_symbols:
            low, high = limits_of(program.range_constraints.get(symbol) or shape_env.var_to_range[symbol])
            if expression != symbol and len(expression.free_symbols) == 1 and str(symbol) not in alone:
                # Export keeps the true limit of `2 * n`, but says of `n` that it is at least 2.
                least, _ = limits_of(program.range_constraints.get(expression) or shape_env.bound_sympy(expression))
                start, second = (expression.subs(symbol, value) for value in (0, 1))
                low = low if least is None or second <= start else max(-int((start - least) // (second - start)), 0)
            # Dim.AUTO comes out as "at least 2", and PyTorch's own check of such a size lets 0 and 1 through.
            if low is None or (not is_exact and low == 2 and str(symbol) not in named):
                low = 0
            example = torch_private.example_of_symbol(shape_env, symbol) or _EXAMPLE_WHEN_UNKNOWN
            dimensions[str(symbol)] = Dimension(low, high, min(max(example, low), high or max(example, low)))
        return size_from(expression)

    slots: list[Slot] = []
    for example in (each.meta.get("val") for each in arguments):
        if isinstance(example, torch.Tensor):
            if example.layout != torch.strided or example.is_nested:
                raise CaptureError(f"a program takes only strided tensors, not {example.layout}")
            slots.append(slot_for(example, list(map(size_of, example.shape))))
        else:
            slots.append(IntegerSlot(size_of(example)) if isinstance(example, torch.SymInt) else FixedSlot(example))
    return slots, dimensions, {symbol: named[symbol] for symbol in dimensions if symbol in named}


def exported_conditions(
    program: ExportedProgram, parameters: Mapping[str, Tree], slots: Sequence[Slot], symbols: Iterable[str]
) -> list[Condition]:
    """The guards of an ExportedProgram. One from a file has them only as text."""
    shape_env = shape_env_of(arguments_of(program))
    if shape_env is None or not shape_env.guards:
        return conditions_from(
            _over_symbols(each, parameters, slots) for each in torch_private.exported_guards(program)
        )
    known = {*symbols}
    guards = (shape_env.replace(each.expr) for each in shape_env.guards)
    return conditions_from(text_of(each) for each in guards if {*map(str, each.free_symbols)} <= known)


def _over_symbols(guard: str, parameters: Mapping[str, Tree], slots: Sequence[Slot]) -> str:
    """Such a guard speaks of its arguments as `L['x'].size()[0]`."""
    roots = (f"L[{name.partition('[')[0]!r}]{''.join(name.partition('[')[1:])}" for name in parameters)
    paths = [path for root, tree in zip(roots, parameters.values(), strict=True) for path in tree.paths(root)]
    for path, slot in zip(paths, slots, strict=True):
        if isinstance(slot, IntegerSlot):
            guard = guard.replace(path, f"({spelt(slot.size)})")
        for dim, size in enumerate(getattr(slot, "sizes", ())):
            guard = guard.replace(f"{path}.size()[{dim}]", f"({spelt(size)})")
    return guard
