"""What a program takes and returns, and the errors for calls that do not fit."""

import functools
import inspect
import keyword
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from fusewright.program import formulas
from fusewright.program.trees import Tree
from fusewright.support import torch_private
from fusewright.support.errors import ArgumentError

Size = int | str  # a number, or a formula
Symbols = dict[str, int]
DimNames = Mapping[str, str]  # for a symbol, the name of the user's `Dim`


@dataclass(frozen=True)
class Dimension:
    """The values that a symbol may have. `high` is None if there is no limit."""

    low: int
    high: int | None
    example: int

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"

    def __contains__(self, value: int) -> bool:
        return self.low <= value and (self.high is None or value <= self.high)


@dataclass(frozen=True)
class TensorSlot:
    """`order` lists the dimensions from the outermost in memory to the innermost."""

    dtype: torch.dtype
    sizes: Sequence[Size]
    order: Sequence[int]
    device: torch.device
    dim_names: DimNames = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        sizes = ", ".join(formulas.renamed(size, self.dim_names) for size in self.sizes)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"

    def strides(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        strides, step = [1] * len(sizes), 1
        for dim in reversed(self.order):
            strides[dim], step = step, step * sizes[dim]
        return tuple(strides)


@dataclass(frozen=True)
class IntegerSlot:
    size: Size
    dim_names: DimNames = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return f"int {formulas.renamed(self.size, self.dim_names)}"


@dataclass(frozen=True)
class FixedSlot:
    """A Python value that is part of the graph."""

    value: object

    def __str__(self) -> str:
        return repr(self.value)


Slot = TensorSlot | IntegerSlot | FixedSlot


def made_up(slot: Slot, symbols: Symbols, value: int) -> Any:
    """An argument that fits the slot at these sizes. A tensor is filled with `value`."""
    if isinstance(slot, FixedSlot | IntegerSlot):
        return slot.value if isinstance(slot, FixedSlot) else formulas.evaluate(slot.size, symbols)
    sizes = [formulas.evaluate(size, symbols) for size in slot.sizes]
    return torch.empty_strided(sizes, slot.strides(sizes), dtype=slot.dtype, device=slot.device).fill_(value)


def slot_for(tensor: torch.Tensor, sizes: Sequence[Size]) -> TensorSlot:
    """A tensor that has gaps or repeats elements is taken as contiguous."""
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
    """To compare by, since 1 equals True and NaN does not equal itself. An archive makes NumPy's floats plain."""
    return repr(float(value) if isinstance(value, float) else value)


def _refuse(name: str, expected: object, came: object) -> NoReturn:
    raise ArgumentError(f"{name} must be {expected}, but got {came}")


@dataclass(frozen=True)
class SizeRule:
    """What one size of a call must be, and the symbol that it `learns`, if it has a new one.

    The rest are the parts of the error: "{place} must be {expected}, but got 3{declared}".
    """

    leaf: int
    dim: int | None  # None for an integer
    size: Size
    learns: str | None
    place: str
    expected: str
    declared: str

    @property
    def is_computed(self) -> bool:
        """Whether it follows from earlier sizes. Its value then goes in front of `expected`."""
        return isinstance(self.size, str) and self.learns is None


@dataclass(frozen=True, eq=False)
class Signature:
    """The first `positional` parameters may be given by position. `slots` describes their leaves, in order.

    `reasons` explains the conditions that the model's own code does not spell out. `declared` is the signature of the
    model's Python, which may have further parameters that the example left at their defaults.
    """

    parameters: Mapping[str, Tree]
    positional: int
    slots: Sequence[Slot]
    dimensions: Mapping[str, Dimension]
    conditions: Sequence[str]
    results: Tree
    dim_names: DimNames = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)
    declared: inspect.Signature | None = None

    def as_python(self) -> inspect.Signature:
        """What `inspect.signature` gives for the model. An ExportedProgram knows only the example's parameters."""
        if self.declared is not None:
            return self.declared
        kinds = inspect.Parameter
        parameters = [
            kinds(name, kinds.POSITIONAL_OR_KEYWORD if at < self.positional else kinds.KEYWORD_ONLY)
            if name.isidentifier() and not keyword.iskeyword(name)
            else kinds(name.partition("[")[0], kinds.VAR_POSITIONAL)
            if at < self.positional
            else kinds("kwargs", kinds.VAR_KEYWORD)
            for at, name in enumerate(self.parameters)
        ]
        return inspect.Signature(sorted(dict.fromkeys(parameters), key=lambda each: each.kind))

    def with_dim_names(self, dim_names: DimNames) -> "Signature":
        slots = [each if isinstance(each, FixedSlot) else replace(each, dim_names=dim_names) for each in self.slots]
        return replace(self, slots=slots, dim_names=dim_names)

    def spelt(self, formula: Size) -> str:
        """A symbol, size or condition in the user's own names."""
        return formulas.renamed(formula, self.dim_names)

    @functools.cached_property
    def names(self) -> list[str]:
        return [path for name, tree in self.parameters.items() for path in tree.paths(name)]

    @functools.cached_property
    def sizes(self) -> list[tuple[int, int | None, Size]]:
        """Each size that a call brings: the leaf, its dimension unless it is an integer, and what it must be."""
        found: list[tuple[int, int | None, Size]] = []
        for number, slot in enumerate(self.slots):
            if isinstance(slot, TensorSlot):
                found += [(number, dim, size) for dim, size in enumerate(slot.sizes)]
            elif isinstance(slot, IntegerSlot):
                found.append((number, None, slot.size))
        # A symbol is best learnt where it stands alone.
        return sorted(found, key=lambda each: isinstance(each[2], str) and each[2] not in self.dimensions)

    @functools.cached_property
    def derived_symbols(self) -> list[str]:
        """Those that no size equals, such as `n` where the only size is `2 * n`."""
        sizes = {size for *_, size in self.sizes}
        return [name for name in self.dimensions if name not in sizes]

    @property
    def examples(self) -> Symbols:
        return {name: each.example for name, each in self.dimensions.items()}

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.parameters, args, strict=False), **kwargs)
        is_whole = len(given) == len(args) + len(kwargs) and given.keys() == self.parameters.keys()
        if not is_whole or len(args) > self.positional:
            raise ArgumentError(self._mismatch(args, kwargs))
        leaves: list[Any] = []
        for name, tree in self.parameters.items():
            tree.flatten(given[name], name, leaves)
        return leaves

    def _mismatch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        names, count = list(self.parameters), len(args) + len(kwargs)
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
        """The values of the symbols in a call, if it is one that the graph is right for."""
        for name, slot, leaf in zip(self.names, self.slots, leaves, strict=True):
            if isinstance(slot, TensorSlot):
                check_tensor(name, leaf, slot.dtype, len(slot.sizes), slot.device)
            elif isinstance(slot, IntegerSlot):
                if type(leaf) is not int:
                    _refuse(name, "an int", type(leaf).__name__)
            elif _spelling(leaf) != _spelling(slot.value):
                came = "a tensor" if isinstance(leaf, torch.Tensor) else repr(leaf)
                _refuse(name, f"{slot.value!r}, which was fixed when the program was compiled", came)
        symbols: Symbols = {}
        for rule in self.size_rules:
            found = leaves[rule.leaf] if rule.dim is None else leaves[rule.leaf].shape[rule.dim]
            if rule.size != found and not self._fits(rule, found, symbols):
                shape = "" if rule.dim is None else f", with shape {list(leaves[rule.leaf].shape)}"
                value = formulas.evaluate(rule.size, symbols) if rule.is_computed else ""
                _refuse(rule.place, f"{value}{rule.expected}", f"{found}{shape}{rule.declared}")
        self.check_conditions(symbols)
        return symbols

    def check_conditions(self, symbols: Symbols) -> None:
        for condition in self.conditions:
            if not formulas.evaluate(condition, symbols):
                used = ", ".join(
                    f"{self.spelt(name)} = {symbols[name]} ({self.source_of(name)})"
                    for name in sorted(formulas.names_in(condition))
                )
                before, after = self.refusal(condition)
                raise ArgumentError(f"{before}{used}{after}")

    def refusal(self, condition: str) -> tuple[str, str]:
        """What the error says before and after the sizes that fail a condition."""
        reason = f". {self.reasons[condition]}" if condition in self.reasons else ""
        return f"the model was captured for sizes with {self.spelt(condition)}, but got ", reason

    def _place(self, number: int, dim: int | None) -> str:
        return self.names[number] if dim is None else f"size {dim} of {self.names[number]}"

    def source_of(self, symbol: str) -> str:
        """The size that a symbol is learnt from."""
        return self._sources[symbol]

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        places = ((self._place(number, dim), size) for number, dim, size in reversed(self.sizes))
        return {name: place for place, size in places for name in formulas.names_in(size)}

    @functools.cached_property
    def size_rules(self) -> list[SizeRule]:
        rules, known = [], set[str]()
        for number, dim, size in self.sizes:
            names, learns = formulas.names_in(size), None
            if isinstance(size, int):
                expected = f"{size} (dynamic_shapes lets a size vary)"
            elif unknown := names - known:
                (learns,) = unknown
                expected = str(self.dimensions[learns])
                if size != learns:
                    expected = f"{self.spelt(size)} for some {self.spelt(learns)} that is {expected}"
            else:
                expected = f", to go with {' and '.join(map(self.source_of, sorted(names)))}"
            known |= names
            declared = "" if names.isdisjoint(self.dim_names) else f"; it was declared as {self.spelt(size)}"
            rules.append(SizeRule(number, dim, size, learns, self._place(number, dim), expected, declared))
        return rules

    def _fits(self, rule: SizeRule, found: int, symbols: Symbols) -> bool:
        """Also learns the rule's symbol, in which its size is linear."""
        if (name := rule.learns) is None:
            return symbols.get(rule.size) == found or bool(formulas.evaluate(rule.size, symbols) == found)  # type: ignore[arg-type]
        if rule.size == name:
            symbols[name] = found
        else:
            start, second = (formulas.evaluate(rule.size, symbols | {name: value}) for value in (0, 1))
            symbols[name] = (found - start) // (second - start)
            if formulas.evaluate(rule.size, symbols) != found:
                return False
        return symbols[name] in self.dimensions[name]
