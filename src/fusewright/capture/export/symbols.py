"""Reads symbolic sizes and their guards from PyTorch's tracing, as formulas."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.ir.program import leaves
from fusewright.lowering.nodes import origin_of
from fusewright.program import formulas
from fusewright.program.signature import Dimension, DimNames, FixedSlot, IntegerSlot, Size, Slot, slot_for
from fusewright.program.trees import Tree
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

_EXAMPLE_WHEN_UNKNOWN = 8
_INTEGERS = ("Integer", "Zero", "One")
_SQUEEZES = ("squeeze", "squeeze_", "squeeze_copy")
_LAYOUT_QUERIES = ("stride", "is_contiguous")


@dataclass(frozen=True)
class Assumption:
    """A call whose result tracing gives, perhaps without a guard, as if none of its dynamic `sizes` were 1."""

    name: str
    place: str
    shape: Sequence[Any]
    sizes: Sequence[torch.SymInt]

    @property
    def is_squeeze(self) -> bool:
        return self.name in _SQUEEZES


def assumptions_of(function: Any, operands: Sequence[Any], file: str, line: int) -> Iterator[Assumption]:
    """At most one. The call may be a function's, a method's or an op's, and must have succeeded."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name not in _SQUEEZES + _LAYOUT_QUERIES or getattr(function, "namespace", "aten") != "aten":
        return
    values = [*leaves(operands)]
    shape: Sequence[Any] = next((each.shape for each in values if isinstance(each, torch.Tensor)), ())
    dims = [each for each in values if isinstance(each, int) and -len(shape) <= each < len(shape)]
    names_dims = name in _SQUEEZES and (dims or any(isinstance(each, list | tuple) and not each for each in operands))
    sizes = [size for size in ([shape[dim] for dim in dims] if names_dims else shape) if isinstance(size, torch.SymInt)]
    yield Assumption(name, f" at {file}:{line}" if file else "", shape, sizes)


def assumptions_in(module: fx.GraphModule) -> Iterator[Assumption]:
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in graph.nodes:
            if getattr(node.target, "__name__", "").startswith(_SQUEEZES):
                operands: Any = fx.map_arg((*node.args, *node.kwargs.values()), lambda each: each.meta.get("val"))
                origin = origin_of(node)
                yield from assumptions_of(node.target, operands, origin.file, origin.line)


def formula_of(expression: Any) -> Size:
    return int(expression) if expression.is_Integer else str(torch_private.PythonPrinter().doprint(expression))


def checked_condition(text: str) -> str:
    try:
        formulas.parse(text)
    except (SyntaxError, ValueError) as error:
        raise CaptureError(f"cannot check the model's condition {text}; make the sizes in it static") from error
    return text


def read_slots(
    program: torch.export.ExportedProgram,
    arguments: Sequence[fx.Node],
    parameters: Mapping[str, Tree],
    *,
    is_exact: bool,
) -> tuple[list[Slot], dict[str, Dimension], list[str], DimNames]:
    """Unless it `is_exact`, the program was traced as if no size were 0 or 1, and its ranges may just say that."""
    dimensions: dict[str, Dimension] = {}
    shape_envs = set()
    examples = [node.meta.get("val") for node in arguments]
    alone = {str(size) for each in examples for size in (each.shape if isinstance(each, torch.Tensor) else [each])}

    def size_of(number: int | torch.SymInt) -> Size:
        if isinstance(number, int):
            return number
        expression, shape_env, _ = torch_private.symbolic_parts(number)
        shape_envs.add(shape_env)
        for symbol in expression.free_symbols:
            low, high = _limits(program.range_constraints.get(symbol) or shape_env.var_to_range[symbol])
            if expression != symbol and len(expression.free_symbols) == 1 and str(symbol) not in alone:
                # Export keeps the true limit of `2 * n`, but says of `n` that it is at least 2.
                least, _ = _limits(program.range_constraints.get(expression) or shape_env.bound_sympy(expression))
                start, second = (expression.subs(symbol, value) for value in (0, 1))
                low = low if least is None or second <= start else max(-int((start - least) // (second - start)), 0)
            # Dim.AUTO comes out as "at least 2", and PyTorch's own check of such a size lets 0 and 1 through.
            low = 0 if low is None or (not is_exact and (low, high) == (2, None)) else low
            example = torch_private.example_of_symbol(shape_env, symbol) or _EXAMPLE_WHEN_UNKNOWN
            dimensions[str(symbol)] = Dimension(low, high, min(max(example, low), high or max(example, low)))
        return formula_of(expression)

    slots: list[Slot] = []
    for example in examples:
        if isinstance(example, torch.Tensor):
            if example.layout != torch.strided or example.is_nested:
                raise CaptureError(f"a program takes only strided tensors, not {example.layout}")
            slots.append(slot_for(example, list(map(size_of, example.shape))))
        else:
            slots.append(IntegerSlot(size_of(example)) if isinstance(example, torch.SymInt) else FixedSlot(example))

    guards = [env.replace(guard.expr) for env in shape_envs for guard in env.guards]
    texts = [
        str(formula_of(each))
        for each in guards
        if each.free_symbols and {*map(str, each.free_symbols)} <= {*dimensions}
    ]
    if not guards:
        texts = [_over_symbols(text, parameters, slots) for text in torch_private.exported_guards(program)]
    named = {symbol: name for env in shape_envs for symbol, name in torch_private.dim_names(env).items()}
    dim_names = {symbol: named[symbol] for symbol in dimensions if symbol in named}
    return slots, dimensions, [checked_condition(text) for text in dict.fromkeys(texts)], dim_names


def _limits(limits: Any) -> list[int | None]:
    return [int(each) if type(each).__name__ in _INTEGERS else None for each in (limits.lower, limits.upper)]


def _over_symbols(guard: str, parameters: Mapping[str, Tree], slots: Sequence[Slot]) -> str:
    """A guard of a program from a file, which speaks of its arguments as `L['x'].size()[0]`."""
    roots = (f"L[{name.partition('[')[0]!r}]{''.join(name.partition('[')[1:])}" for name in parameters)
    paths = [path for root, tree in zip(roots, parameters.values(), strict=True) for path in tree.paths(root)]
    for path, slot in zip(paths, slots, strict=True):
        if isinstance(slot, IntegerSlot):
            guard = guard.replace(path, f"({slot.size})")
        for dim, size in enumerate(getattr(slot, "sizes", ())):
            guard = guard.replace(f"{path}.size()[{dim}]", f"({size})")
    return guard
