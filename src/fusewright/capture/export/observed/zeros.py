"""Finds the questions about sizes that a trace answered as if no size were 0, or inside a branch, 1.

PyTorch declares each size positive to sympy, so `n > 0` and `max(n, 1)` are decided at once and leave no guard.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch

from fusewright.capture.export.observed.watcher import Watcher
from fusewright.capture.export.squeezes import SQUEEZES, squeezed_dims
from fusewright.program.layouts import QUERIES
from fusewright.support import torch_private

# For each method of SymInt, the sympy function that it stands for.
_METHODS = {
    **{"__eq__": "Eq", "__ne__": "Ne", "__lt__": "Lt", "__le__": "Le", "__gt__": "Gt", "__ge__": "Ge"},
    **{"__sym_max__": "Max", "__sym_min__": "Min"},
}


class Question(NamedTuple):
    shape_env: Any
    function: str
    left: Any
    right: Any
    answer: Any

    @property
    def rests_on_positive_sizes(self) -> bool:
        import sympy

        def may_be_zero(expression: Any) -> Any:
            symbols = (each for each in expression.free_symbols if each.is_positive)
            return expression.xreplace(
                {each: sympy.Symbol(each.name, integer=True, nonnegative=True) for each in symbols}
            )

        return self.guard(may_be_zero) is not sympy.true

    def guard(self, translate: Callable[[Any], Any]) -> Any:
        """What makes the answer right. `translate` gives an expression over symbols that may be 0."""
        import sympy

        left, right = (translate(each) for each in (self.left, self.right))
        if self.function in ("Max", "Min"):
            return sympy.Eq(getattr(torch_private, f"Sym{self.function}")(left, right), translate(self.answer))
        relation = getattr(sympy, self.function)(left, right)
        return relation if self.answer else sympy.Not(relation)


def is_the_models() -> bool:
    """Whether the model asked. What an op asks is asked again when a version is traced for empty tensors."""
    if sys.gettrace() is None:  # PyTorch is working on an op
        return False
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in (*torch_private.SIZE_RELAYS, Watcher.__module__, __name__):
        frame = frame.f_back
    module = str(frame and frame.f_globals.get("__name__"))
    return not module.startswith(("torch.", "fusewright.")) or module.startswith(torch_private.MODEL_MODULES)


@contextlib.contextmanager
def noting_questions(questions: list[Question], layout_queries: dict[str, None]) -> Iterator[None]:
    """Notes those of the model's own Python, and which questions about strides the bodies of its branches ask."""

    def noting(name: str) -> Callable[[Any, Any], Any]:
        original = getattr(torch.SymInt, name)

        def method(left: Any, right: Any) -> Any:
            answer = original(left, right)
            if answer is not NotImplemented and isinstance(right, int | torch.SymInt) and is_the_models():
                expressions = map(torch_private.expression_of, (left, right, answer))
                question = Question(torch_private.symbolic_parts(left)[1], _METHODS[name], *expressions)
                is_open = question.answer.is_Relational or type(question.answer).__name__ == question.function
                if not is_open and question.rests_on_positive_sizes:
                    questions.append(question)
            return answer

        return method

    methods: dict[str, Any] = {name: noting(name) for name in _METHODS}

    def run_in_body(tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        """Dynamo drops a body's `squeeze` if only its shape is used, so the graph will not show that assumption."""
        if str(getattr(node.target, "__name__", node.target)).partition(".")[0] in SQUEEZES:
            operands = *args, *kwargs.values()
            for size in (operands[0].shape[dim] for dim in squeezed_dims(operands)):
                if isinstance(size, torch.SymInt):
                    expression, shape_env, _ = torch_private.symbolic_parts(size)
                    questions.append(Question(shape_env, "Ne", expression, torch_private.expression_of(1), True))
        return torch_private.run_dynamo_node(tracer, node, args, kwargs, module)

    def call_in_body(tensor: Any, translator: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in QUERIES:
            layout_queries[name] = None
            questions.append(Question(None, "Ne", None, 1, True))
        return torch_private.call_dynamo_method(tensor, translator, name, *args, **kwargs)

    with (
        mock.patch.multiple(torch.SymInt, **methods, __abs__=lambda size: torch.sym_max(size, -size)),
        torch_private.replacing("run_dynamo_node", run_in_body),
        torch_private.replacing("call_dynamo_method", call_in_body),
    ):
        yield
