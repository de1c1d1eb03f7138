"""Runs a graph from a file on fake tensors of the example's sizes, to check each step against the limits.

Tracing computes Python numbers and lists for real and unrolls some operators, so a few nodes could keep it busy for
ever. This takes the same steps, but looks before each one.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.export import as_inference
from fusewright.capture.export.failures import quietly
from fusewright.capture.tracing.corrections import tracing_as_eager
from fusewright.capture.tracing.recurrent import becomes_a_loop
from fusewright.lowering.rules.recurrent import GATES
from fusewright.program import limits
from fusewright.program.archive.consistency import check_tensor_size
from fusewright.program.interpreter import GraphInterpreter, Values, leave_transforms
from fusewright.program.model import Model
from fusewright.program.regions import Region, uncovered
from fusewright.program.signature import FixedSlot, IntegerSlot, Slot
from fusewright.program.sizes import Symbols, evaluate
from fusewright.support import torch_private

_ARITHMETIC_MODULES = ("_operator", "math", "builtins")
# Operators that make as many results, or take as many steps, as one of their arguments says.
_COUNTS = {
    **dict.fromkeys(("chunk", "unsafe_chunk"), "chunks"),
    **dict.fromkeys(("tensor_split", "hsplit", "vsplit", "dsplit"), "sections"),
    **{"diff": "n", "combinations": "r"},
}
_SPLITS = ("split", "split_copy", "unsafe_split", "unbind", "unbind_copy")
# For each function that can make a huge integer out of two small ones, about how many bits it would have.
_RESULT_BITS: dict[Any, Callable[[int, int], int]] = {
    operator.mul: lambda left, right: left.bit_length() + right.bit_length() - 1,
    operator.pow: lambda base, exponent: max(base.bit_length() - 1, 0) * exponent,
    operator.lshift: lambda number, places: number.bit_length() + places,
    round: lambda _, digits: -4 * digits,  # it divides by a power of ten
}


def try_graphs(model: Model) -> None:
    """Raises LimitError. Any other fault is left to tracing, which alone can tell whether it is one."""
    signature = model.signature
    for case in model.cases:
        # A further case is tried at the first sizes that lead to it, which are those that it will be traced at.
        others = [Region({}, each.conditions) for each in model.cases if each is not case]
        sizes = signature.examples if case is model.cases[0] else next(uncovered(signature, others), None)
        _try_graph(model, case.graph, sizes or signature.examples)


def _try_graph(model: Model, graph: fx.GraphModule, examples: Symbols) -> None:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = torch_private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with (
        contained(),
        as_inference(tests_size_one=False),
        tracing_as_eager(),
        mode,
        torch_private.enable_python_dispatcher(),
    ):
        try:
            inputs = [_example(slot, examples) for slot in (*model.signature.slots, *model.weights.slots.values())]
            results = _Trial(mode).run(graph, *inputs)
        except _Stopped as stopped:
            raise stopped.error from None
        except Exception:
            return
    most = limits.RESULT_FACTOR * sum(_bytes_of(inputs)) + limits.RESULT_SLACK_BYTES
    limits.require(max(_bytes_of(results), default=0), most, "the number of bytes in a result")


def _bytes_of(values: Sequence[Any]) -> Iterator[int]:
    """Of each strided tensor whose size does not depend on data."""
    for value in values:
        if torch_private.storage_of(value) is not None and isinstance(nbytes := value.untyped_storage().nbytes(), int):
            yield nbytes


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """A faulty graph must not leave this thread inside `vmap` or autocast, nor have PyTorch log a traceback."""
    depth = torch_private.transform_depth()
    autocasts = {each: (torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")}
    try:
        with quietly():
            yield
    finally:
        leave_transforms(depth)
        for device, (is_enabled, dtype) in autocasts.items():
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)


def _example(slot: Slot, examples: Symbols) -> Any:
    if isinstance(slot, FixedSlot | IntegerSlot):
        return slot.value if isinstance(slot, FixedSlot) else evaluate(slot.size, examples)
    sizes = [evaluate(size, examples) for size in slot.sizes]
    return torch.empty_strided(sizes, slot.strides(sizes), dtype=slot.dtype, device=slot.device)


class _Stopped(BaseException):
    """Carries a LimitError out of a subgraph, past operators and interpreters that catch or reword exceptions."""

    def __init__(self, error: limits.LimitError) -> None:
        self.error = error


@contextlib.contextmanager
def _stopping() -> Iterator[None]:
    try:
        yield
    except limits.LimitError as error:
        raise _Stopped(error) from None


class _Trial(GraphInterpreter):
    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode = mode
        self._steps = 0
        self._degrees: dict[fx.Node, int] = {}

    def run(self, module: fx.GraphModule, *inputs: Any) -> Any:
        with _stopping():
            self._steps += len(module.graph.nodes)
            limits.require(self._steps, 2 * limits.NODES, "the number of nodes, with each use of a subgraph")
            return super().run(module, *inputs)

    def watch(self, node: fx.Node, values: Values) -> None:
        _check_values(values[node])
        if isinstance(values[node], int | torch.SymInt):
            self._degrees[node] = self._degree(node, values)
            limits.require(self._degrees[node], limits.DEGREE, "the degree of a size")

    def _degree(self, node: fx.Node, values: Values) -> int:
        """Any integer that is not plain arithmetic, such as a size, will be a symbol in tracing."""
        degrees = [self._degrees.get(each, 0) if isinstance(each, fx.Node) else 0 for each in _leaves(node.args)]
        if not _is_arithmetic(node.target):
            return max([1, *degrees])
        last = node.args[-1]
        return _degree_of(node.target, degrees, values[last] if isinstance(last, fx.Node) else last)

    def attribute(self, held: Any) -> Any:
        if isinstance(held, torch.Tensor):
            return self._mode.from_tensor(held, static_shapes=True)
        return super().attribute(held)

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Control flow is left to PyTorch, since fake tensors have no values to branch on."""
        target: Any = node.target
        _check_values([args, kwargs])
        if _is_arithmetic(target):
            if kwargs or any(isinstance(each, Sequence | Mapping) for each in args):
                raise limits.LimitError(f"{target.__name__} may be applied only to numbers, given by position")
            return _apply(target, *args)
        if isinstance(target, torch_private.OpOverload) and target.namespace == "aten":
            names = (each.name for each in torch_private.schema(target).arguments)
            steps = _unrolled(target.overloadpacket.__name__, dict(zip(names, args, strict=False), **kwargs))
            limits.require(steps if isinstance(steps, int) else 0, limits.ITEMS, f"the number of steps in {target}")
        return target(*args, **kwargs)


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Raises LimitError rather than compute a huge integer."""
    bits = _RESULT_BITS.get(function)
    if bits and len(operands) == 2 and isinstance(operands[0], int) and isinstance(operands[1], int):
        limits.require(bits(*operands), limits.INTEGER_BITS, "the number of bits in an integer")
    return function(*operands)


def _degree_of(function: Any, degrees: Sequence[int], last_operand: object) -> int:
    """The degree of a function's result as a polynomial in sizes. A quotient counts as a new size."""
    if function is operator.mul:
        return sum(degrees)
    if function is operator.pow and isinstance(last_operand, int) and not degrees[-1]:
        return degrees[0] * abs(last_operand)
    highest = max(degrees, default=0)
    return min(highest, 1) if function in (operator.floordiv, operator.truediv, operator.mod) else highest


def _is_arithmetic(function: Any) -> bool:
    return getattr(function, "__module__", None) in _ARITHMETIC_MODULES and function is not operator.getitem


def _unrolled(name: str, arguments: Mapping[str, Any]) -> object:
    """How many results or steps an ATen operator becomes. It is no int if that is unknown."""
    if name in _COUNTS:
        return arguments.get(_COUNTS[name])
    if name in _SPLITS and isinstance(length := arguments.get("split_size", 1), int):
        return arguments["self"].size(arguments.get("dim", 0)) // max(length, 1)
    if name in GATES and "input" in arguments:
        x, dropout, train = (arguments[each] for each in ("input", "dropout", "train"))
        return None if becomes_a_loop([x], dropout, train) else x.size(int(arguments["batch_first"]))
    return None


def _leaves(value: Any) -> Iterator[Any]:
    """An empty container counts as one, so that the count bounds the time to walk through."""
    if isinstance(value, list | tuple | dict) and value:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _check_values(values: Any) -> None:
    for count, value in enumerate(_leaves(values), 1):
        limits.require(count, limits.ITEMS, "the number of values that a node takes or returns")
        if isinstance(value, int):
            limits.require(value.bit_length(), limits.INTEGER_BITS, "the number of bits in an integer")
        elif isinstance(value, torch.Tensor):
            check_tensor_size([size if isinstance(size, int) else 1 for size in value.shape], value.dtype.itemsize)
