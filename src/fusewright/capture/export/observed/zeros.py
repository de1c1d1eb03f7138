"""Finds the questions about sizes that a trace answered as if no size were 0.

PyTorch declares each size positive to sympy, so `n > 0` and `max(n, 1)` are decided at once and leave no guard.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from fusewright.support import torch_private

# For each method of SymInt, the sympy function that it stands for.
_METHODS = {
    **{"__eq__": "Eq", "__ne__": "Ne", "__lt__": "Lt", "__le__": "Le", "__gt__": "Gt", "__ge__": "Ge"},
    **{"__sym_max__": "Max", "__sym_min__": "Min"},
}


class Question(NamedTuple):
    function: str
    left: Any
    right: Any
    answer: Any

    def guard(self, translate: Callable[[Any], Any]) -> Any:
        """What makes the answer right. `translate` gives an expression over symbols that may be 0."""
        import sympy

        left, right = (translate(each) for each in (self.left, self.right))
        if self.function in ("Max", "Min"):
            return sympy.Eq(getattr(torch_private, f"Sym{self.function}")(left, right), translate(self.answer))
        relation = getattr(sympy, self.function)(left, right)
        return relation if self.answer else sympy.Not(relation)


@contextlib.contextmanager
def noting_questions(questions: list[Question]) -> Iterator[None]:
    """Notes those of the model's own Python. Where PyTorch works on an op, no call is followed."""

    def noting(name: str) -> Callable[[Any, Any], Any]:
        original = getattr(torch.SymInt, name)

        def method(left: Any, right: Any) -> Any:
            answer = original(left, right)
            if sys.gettrace() and answer is not NotImplemented and isinstance(right, int | torch.SymInt):
                question = Question(_METHODS[name], *map(torch_private.expression_of, (left, right, answer)))
                if not question.answer.is_Relational and type(question.answer).__name__ != question.function:
                    questions.append(question)
            return answer

        return method

    methods: dict[str, Any] = {name: noting(name) for name in _METHODS}
    with mock.patch.multiple(torch.SymInt, **methods):
        yield
