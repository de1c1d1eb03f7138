"""Finds whether the answers of `is_contiguous` matter to a model, as they do not in `x if ... else x.contiguous()`."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.capture.export.equivalence import same_graph
from fusewright.capture.export.export import Trace, export
from fusewright.capture.export.observed.watcher import Watcher, name_of
from fusewright.capture.export.symbols import arguments_of
from fusewright.program.aliasing import Aliases, aten
from fusewright.program.layouts import LayoutRead, with_strides_read

# Each way to answer so many questions is traced.
_MOST_QUESTIONS = 2


class _Contrary(Watcher):
    """Gives the other answer to the questions with these numbers."""

    def __init__(self, reversed_answers: Collection[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reversed_answers = reversed_answers
        self._numbers = itertools.count()

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super().call(function, args, kwargs)
        is_reversed = name_of(function) == "is_contiguous" and next(self._numbers) in self._reversed_answers
        return not result if is_reversed else result


def binding_layout_reads(trace: Trace) -> list[LayoutRead]:
    """The model's questions about its arguments' strides, without those that any answer gives the same graph for."""
    reads = trace.findings.layout_reads
    questions = trace.findings.contiguity_questions
    if not 0 < len(questions) <= _MOST_QUESTIONS or any(each.query != "is_contiguous" for each in reads):
        return reads
    choices = (each for count in range(len(questions)) for each in itertools.combinations(questions, count + 1))
    return [] if all(_is_same_with(trace, each) for each in choices) else reads


def _is_same_with(trace: Trace, reversed_answers: Collection[int]) -> bool:
    with contextlib.suppress(Exception):
        other = export(replace(trace.request, watcher=functools.partial(_Contrary, reversed_answers)))
        asks_the_same = other.findings.contiguity_questions == trace.findings.contiguity_questions
        is_same = asks_the_same and same_graph(trace, other, also_ignored={aten.contiguous})
        return is_same and not any(map(_tells_copies_apart, (trace, other)))
    return False


def _tells_copies_apart(trace: Trace) -> bool:
    module = trace.program.graph_module
    return bool(with_strides_read(module)) or any(map(Aliases(module).may_be_written, arguments_of(trace.program)))
