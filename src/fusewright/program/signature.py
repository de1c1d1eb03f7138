"""What a program takes and returns, and the errors for calls that do not fit."""

import functools
import inspect
import keyword
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any, NoReturn

import torch

from fusewright.ir.algebra.index import Index
from fusewright.program.layouts import IN_GRAPH, LayoutRead
from fusewright.program.size_checks import Dimension, Given, SizeChecks
from fusewright.program.sizes import Condition, DimNames, Symbols, evaluate, renamed, spelt, symbol
from fusewright.program.trees import Tree, check_order
from fusewright.support import torch_private
from fusewright.support.errors import ArgumentError


@dataclass(frozen=True)
class TensorSlot:
    """A tensor's place among the arguments or weights. `order` lists the dimensions from the outermost in memory."""

    dtype: torch.dtype
    sizes: Sequence[Index]
    order: Sequence[int]
    device: torch.device
    dim_names: DimNames = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        sizes = ", ".join(spelt(size, self.dim_names) for size in self.sizes)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"

    @property
    def shape(self) -> list[int]:
        """The sizes of a slot that has no symbol, as a weight's."""
        return [evaluate(size, {}) for size in self.sizes]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def strides(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        strides = [1] * len(sizes)
        step = 1
        for dim in reversed(self.order):
            strides[dim] = step
            step = step * sizes[dim]
        return tuple(strides)


@dataclass(frozen=True)
class IntegerSlot:
    size: Index
    dim_names: DimNames = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return f"int {spelt(self.size, self.dim_names)}"


@dataclass(frozen=True)
class FixedSlot:
    """A Python value that is part of the graph."""

    value: object

    def __str__(self) -> str:
        return repr(self.value)


Slot = TensorSlot | IntegerSlot | FixedSlot


def sizes_in(slot: Slot) -> Sequence[Index]:
    """The sizes of a tensor's slot, or the one that an integer's stands for."""
    if isinstance(slot, TensorSlot):
        return slot.sizes
    return [slot.size] if isinstance(slot, IntegerSlot) else []


def made_up(slot: Slot, symbols: Symbols, value: int) -> Any:
    """An argument that fits the slot at these sizes. A tensor is filled with `value`."""
    if isinstance(slot, FixedSlot | IntegerSlot):
        return slot.value if isinstance(slot, FixedSlot) else evaluate(slot.size, symbols)
    sizes = [evaluate(size, symbols) for size in slot.sizes]
    return torch.empty_strided(sizes, slot.strides(sizes), dtype=slot.dtype, device=slot.device).fill_(value)


def slot_for(tensor: torch.Tensor, sizes: Sequence[Index]) -> TensorSlot:
    """The slot with this tensor's dtype and order. One that has gaps or repeats elements is taken as contiguous."""
    dims = range(tensor.dim())
    shape, strides = (
        [torch_private.example_of(each) for each in numbers] for numbers in (tensor.shape, tensor.stride())
    )
    orders = dims, sorted(dims, key=lambda dim: (-strides[dim], shape[dim] == 1))
    plain, permuted = (TensorSlot(tensor.dtype, list(sizes), list(order), tensor.device) for order in orders)
    # A convolution takes its result's layout even from the stride of a size of 1, as in a 1 x 1 weight.
    if all(isinstance(size, int) and size > 0 for size in sizes) and list(permuted.strides(shape)) == strides:
        return permuted
    for slot in (plain, permuted):
        if all(size < 2 or got == dense for size, got, dense in zip(shape, strides, slot.strides(shape), strict=True)):
            return slot
    return plain


def check_tensor(name: str, value: Any, dtype: torch.dtype, rank: int, device: torch.device) -> None:
    if not isinstance(value, torch.Tensor):
        _refuse(name, "a tensor", type(value).__name__)
    if value.layout != torch.strided or value.is_nested:
        _refuse(name, "a strided tensor", "a nested one" if value.is_nested else value.layout)
    if value.device != device:
        _refuse(name, f"on {device}", f"a tensor on {value.device}")
    if value.dtype != dtype:
        _refuse(name, dtype, value.dtype)
    if value.dim() != rank:
        _refuse(name, f"of rank {rank}", f"rank {value.dim()}, with shape {list(value.shape)}")
    if not torch_private.has_own_memory(value):
        _refuse(name, "a tensor that holds its own data", f"a wrapper ({type(value).__name__})")


def _spelling(value: object) -> str:
    """What fixed values are compared by, since 1 equals True and NaN is unequal to itself. NumPy's floats are plain."""
    return repr(float(value) if isinstance(value, float) else value)


def is_plain_default(value: object) -> bool:
    """Whether a parameter's default is a value that can be stored and compared."""
    return value is None or type(value) in (bool, int, float, str)


def _refuse(name: str, expected: object, came: object) -> NoReturn:
    raise ArgumentError(f"{name} must be {expected}, but got {came}")


@dataclass(frozen=True, eq=False)
class Signature:
    """The calls that a program takes, and how their results nest.

    The first `positional` parameters may be given by position, and `slots` describes the leaves of all, in order.
    `declared` is the signature of the model's Python, whose further parameters the example left at their defaults.
    `ordered_keywords` are those that the model takes as `**kwargs`, if it can tell in which order they come.
    """

    parameters: Mapping[str, Tree]
    positional: int
    slots: Sequence[Slot]
    dimensions: Mapping[str, Dimension]
    conditions: Sequence[Condition]
    results: Tree
    dim_names: DimNames = field(default_factory=dict)
    declared: inspect.Signature | None = None
    layout_reads: Sequence[LayoutRead] = ()
    ordered_keywords: Sequence[str] = ()

    def as_python(self) -> inspect.Signature:
        """What `inspect.signature` gives for the model. An ExportedProgram knows only the example's parameters."""
        if self.declared is not None:
            return self.declared
        parameters: dict[str, inspect.Parameter] = {}
        for at, name in enumerate(self.parameters):
            kind: Any = Parameter.POSITIONAL_OR_KEYWORD if at < self.positional else Parameter.KEYWORD_ONLY
            if not name.isidentifier() or keyword.iskeyword(name):
                name, kind = (
                    ("args", Parameter.VAR_POSITIONAL) if at < self.positional else ("kwargs", Parameter.VAR_KEYWORD)
                )
            parameters[name] = Parameter(name, kind)
        return inspect.Signature(sorted(parameters.values(), key=lambda each: each.kind))

    def with_dim_names(self, dim_names: DimNames) -> "Signature":
        slots = [each if isinstance(each, FixedSlot) else replace(each, dim_names=dim_names) for each in self.slots]
        return replace(self, slots=slots, dim_names=dim_names)

    def spelt(self, formula: str) -> str:
        """A symbol's name, or the text of a condition, in the user's own names."""
        return renamed(formula, self.dim_names)

    @functools.cached_property
    def names(self) -> list[str]:
        return [path for name, tree in self.parameters.items() for path in tree.paths(name)]

    @functools.cached_property
    def size_checks(self) -> SizeChecks:
        given = []
        for leaf, (name, slot) in enumerate(zip(self.names, self.slots, strict=True)):
            if isinstance(slot, TensorSlot):
                given += [Given(leaf, dim, size, f"size {dim} of {name}") for dim, size in enumerate(slot.sizes)]
            elif isinstance(slot, IntegerSlot):
                given.append(Given(leaf, None, slot.size, name))
        return SizeChecks(given, self.dimensions, self.conditions, self.dim_names)

    @functools.cached_property
    def derived_symbols(self) -> list[str]:
        """The symbols that no size equals, such as `n` where the only size is `2 * n`."""
        sizes = {each.size for each in self.size_checks.given}
        return [name for name in self.dimensions if symbol(name) not in sizes]

    @property
    def examples(self) -> Symbols:
        return {name: each.example for name, each in self.dimensions.items()}

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The leaves of a call, in the order of `slots`."""
        given = dict(zip(self.parameters, args, strict=False), **kwargs)
        is_whole = len(given) == len(args) + len(kwargs) and given.keys() == self.parameters.keys()
        if not is_whole or len(args) > self.positional:
            given = self._apart_from_defaults(args, kwargs)
        if self.ordered_keywords:
            check_order(
                "its keyword arguments", self.ordered_keywords, [*filter(self.ordered_keywords.__contains__, kwargs)]
            )
        leaves: list[Any] = []
        for name, tree in self.parameters.items():
            tree.flatten(given[name], name, leaves)
        return leaves

    def _apart_from_defaults(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, if the call differs from the example only in which defaults it spells out."""
        declared = self.as_python().parameters
        names = [name for name, each in declared.items() if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        by_position = list(dict.fromkeys([*names, *list(self.parameters)[: self.positional]]))
        defaults = {name: each.default for name, each in declared.items() if is_plain_default(each.default)}
        given = dict(zip(by_position, args, strict=False), **kwargs)
        extra = given.keys() - self.parameters.keys()
        are_defaults = all(
            name in defaults and is_plain_default(given[name]) and _spelling(given[name]) == _spelling(defaults[name])
            for name in extra
        )
        fixed = {name for name, slot in zip(self.names, self.slots, strict=True) if isinstance(slot, FixedSlot)}
        found = {name: defaults[name] for name in fixed & defaults.keys()} | given
        if len(given) != len(args) + len(kwargs) or not are_defaults or not found.keys() >= self.parameters.keys():
            raise ArgumentError(self._mismatch(args, kwargs))
        return found

    def _mismatch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        names = list(self.parameters)
        count = len(args) + len(kwargs)
        takes = f"the program takes {len(names)} argument{'s' * (len(names) != 1)} ({', '.join(names)})"
        if len(args) > self.positional:
            by_name = f", {self.positional} of them by position" if self.positional < len(names) else ""
            return f"{takes}{by_name}, but got {len(args)} by position"
        for name in kwargs:
            if name not in names[len(args) :]:
                return f"{takes}, but got {name} twice" if name in names else f"{takes}, but got an unknown one, {name}"
        missing = [name for name in names[len(args) :] if name not in kwargs]
        return f"{takes}, but got {count}: {', '.join(missing)} {'is' if len(missing) == 1 else 'are'} missing"

    def check(self, leaves: Sequence[Any]) -> Symbols:
        """The values of the symbols in a call, if it is one that the model was captured for."""
        found: list[int] = []
        for name, slot, leaf in zip(self.names, self.slots, leaves, strict=True):
            if isinstance(slot, TensorSlot):
                check_tensor(name, leaf, slot.dtype, len(slot.sizes), slot.device)
                found += leaf.shape
            elif isinstance(slot, IntegerSlot):
                if type(leaf) is not int:
                    _refuse(name, "an int", type(leaf).__name__)
                found.append(leaf)
            elif _spelling(leaf) != _spelling(slot.value):
                came = "a tensor" if isinstance(leaf, torch.Tensor) else repr(leaf)
                _refuse(name, f"{slot.value!r}, which was fixed when the program was compiled", came)
        symbols = self.size_checks.learn(found)
        for read in self.other_layouts(leaves) if self.layout_reads else ():
            if read.query != IN_GRAPH:
                tensor = leaves[read.leaf]
                expected = f"laid out as its example, since the model asks for {read.query}{read.place}"
                came = f"strides {tensor.stride()} and offset {tensor.storage_offset()}"
                _refuse(
                    self.names[read.leaf],
                    expected,
                    f"{came}; copy it into a tensor with strides {self._strides(leaves, read)}",
                )
        return symbols

    def other_layouts(self, leaves: Sequence[Any]) -> list[LayoutRead]:
        """The reads of a layout that would have another answer in this call than when they were traced."""
        return [
            each
            for each in self.layout_reads
            if not each.has_traced_answer(leaves[each.leaf], self._strides(leaves, each))
        ]

    def _strides(self, leaves: Sequence[Any], read: LayoutRead) -> tuple[int, ...]:
        slot = self.slots[read.leaf]
        assert isinstance(slot, TensorSlot)
        return slot.strides(leaves[read.leaf].shape)
