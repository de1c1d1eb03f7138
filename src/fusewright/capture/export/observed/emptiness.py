"""Answers a model that asks whether its data left a tensor empty, as in `if len(boxes) == 0: return nothing`.

Tracing is told nothing of the answer, so the graph that follows also has a meaning where the answer is wrong.
`early_exits.py` finds whether that is the model's meaning.
"""

import builtins
import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from fusewright.capture.export.observed.watcher import Emptiness, Watcher, name_of
from fusewright.capture.export.observed.zeros import is_the_models
from fusewright.capture.export.squeezes import sizes_from_data
from fusewright.ir.program import leaves
from fusewright.support import torch_private

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _truth_if_empty(condition: Any) -> bool | None:
    """The value of a condition where all its symbols are 0, if it has the other value wherever one is more."""
    import sympy

    symbols = condition.free_symbols
    if_empty = condition.xreplace(dict.fromkeys(symbols, sympy.S.Zero))
    if if_empty not in (sympy.true, sympy.false):
        return None
    any_size = {each: sympy.Dummy(integer=True, nonnegative=True) for each in symbols}
    if_filled = (condition.xreplace(any_size | {each: sympy.Dummy(integer=True, positive=True)}) for each in symbols)
    return bool(if_empty) if all(each is ~if_empty for each in if_filled) else None


class _Count:
    """A tensor of one element whose `truth` follows from how many elements of `mask` are set."""

    def __init__(
        self, mask: torch.Tensor, tensor: torch.Tensor, truth: Callable[[Any], Any] | None = None, is_sum: bool = False
    ) -> None:
        self.mask = mask
        self.truth = truth or (lambda count: count > 0)
        self.is_sum = is_sum
        self._versions = [(each, torch_private.version(each)) for each in (mask, tensor)]

    @property
    def is_unchanged(self) -> bool:
        return all(torch_private.version(each) == version for each, version in self._versions)


class AnsweringWatcher(Watcher):
    """Says of each new question that the sizes are not empty, unless its number is among `taken_as_empty`."""

    def __init__(self, *args: Any, taken_as_empty: frozenset[int] = frozenset(), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._taken_as_empty = taken_as_empty
        self._counts: dict[int, _Count] = {}  # by the id of the tensor

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        decide: Callable[[torch.SymBool], bool] = torch.SymBool.__bool__

        def truth(condition: torch.SymBool) -> bool:
            answer = self._answer(condition) if is_the_models() else None
            return decide(condition) if answer is None else answer

        with mock.patch.object(torch.SymBool, "__bool__", truth), mock.patch.object(builtins, "len", _length(len)):
            yield

    def _answer(self, condition: torch.SymBool | bool) -> bool | None:
        import sympy

        if isinstance(condition, bool):
            return condition
        question, shape_env, _ = torch_private.symbolic_parts(condition)
        sizes = sizes_from_data(condition)
        is_known = any(map(torch_private.statically_known_true, (condition, torch.sym_not(condition))))
        if is_known or sizes != question.free_symbols or any(shape_env.var_to_range[each].lower < 0 for each in sizes):
            return None
        zeros = {size: sympy.S.Zero for each in self.answers if each.is_empty for size in each.sizes}
        question = question.xreplace(zeros)
        if not (sizes := frozenset(question.free_symbols)):
            return bool(question)
        if (if_empty := _truth_if_empty(question)) is None:
            return None
        if self._were_said_filled(sizes):
            return not if_empty
        is_empty = len(self.answers) in self._taken_as_empty
        self.answers.append(Emptiness(sizes, is_empty, self.users_place()))
        return if_empty == is_empty

    def _were_said_filled(self, sizes: frozenset[Any]) -> bool:
        return any(not each.is_empty and each.sizes <= sizes for each in self.answers)

    def _was_said_filled(self, x: torch.Tensor) -> bool:
        """Whether eager comes here only with elements in `x`, though the graph may come without."""
        if not (sizes := sizes_from_data(x.numel())) or not self._were_said_filled(sizes):
            return False
        return _truth_if_empty(torch_private.expression_of(x.numel() > 0)) is False

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = name_of(function)
        count = self._counts.get(id(args[0])) if args else None
        if name == "__bool__" and count is not None and count.is_unchanged:
            # Tracing gives this the very size that it gives to whatever the mask selects.
            if (answer := self._answer(count.truth(count.mask.nonzero().shape[0]))) is not None:
                return answer
        result = super().call(function, self._taking_empty_tensors(name, args, kwargs), kwargs)
        if not kwargs and (found := _count_from(name, args, count, result)) is not None:
            self._counts[id(result)] = found
        return result

    def _taking_empty_tensors(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """Has the commonest ops that refuse an empty tensor take one, where only the graph would give them one."""
        if name in ("max", "min", "reshape", "view") and args and not kwargs and self._was_said_filled(args[0]):
            x, *others = args
            if name in ("reshape", "view"):
                return x, *_without_wildcard(x, others)
            if not others:
                return (_with_a_loser(x, is_lowest=name == "max"),)
        return args


def _count_from(name: str, args: Sequence[Any], operand: _Count | None, result: Any) -> _Count | None:
    """What a call's result says of a mask, if it is `mask.any()`, `mask.sum()` or a comparison of that sum."""
    if name in ("any", "sum") and len(args) == 1 and args[0].dtype == torch.bool and args[0].dim():
        return _Count(args[0], result, is_sum=name == "sum")
    comparison = name.strip("_") if name.startswith("__") else name
    if operand is not None and operand.is_sum and operand.is_unchanged and comparison in _COMPARISONS:
        if type(args[1]) is int:
            return _Count(operand.mask, result, truth=lambda count: getattr(operator, comparison)(count, args[1]))
    return None


def _length(original: Callable[[Any], int]) -> Callable[[Any], Any]:
    """A `len` that can give a size from data. Python's own must give an int."""

    def length(sized: Any, /) -> Any:
        is_traced = isinstance(sized, torch_private.FakeTensor) and sized.dim()
        return sized.shape[0] if is_traced and sizes_from_data(sized.shape[0]) else original(sized)

    return length


def _without_wildcard(x: torch.Tensor, arguments: list[Any]) -> list[Any]:
    """The arguments of a reshape, with the number that a -1 among them stands for if that is fixed."""
    shape: list[Any] = list(leaves(arguments))
    given = [size for size in shape if isinstance(size, torch.SymInt) or (isinstance(size, int) and size > 0)]
    if len(given) != len(shape) - 1 or not sizes_from_data(math.prod(given)):
        return arguments
    quotient = (torch_private.expression_of(x.numel()) / torch_private.expression_of(math.prod(given))).cancel()
    if not quotient.is_Integer:
        return arguments
    return [[int(quotient) if isinstance(size, int) and size == -1 else size for size in shape]]


def _with_a_loser(x: torch.Tensor, *, is_lowest: bool) -> torch.Tensor:
    """All the elements, and one more that is the lowest or the highest of its dtype."""
    if x.is_floating_point() or x.dtype == torch.bool:
        low, high = (-math.inf, math.inf) if x.is_floating_point() else (False, True)
    else:
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return torch.cat([x.flatten(), x.new_full((1,), low if is_lowest else high)])
