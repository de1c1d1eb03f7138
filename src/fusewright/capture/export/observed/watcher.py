"""Sees each call that a model makes of PyTorch while it is traced, and notes what its graph will not show."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx
from torch.fx import traceback as fx_traceback

from fusewright.capture.export.failures import LIBRARY_FILES
from fusewright.capture.export.observed.reach import not_following
from fusewright.capture.export.observed.state import tensors_in
from fusewright.capture.export.squeezes import SQUEEZES, Assumption, is_from_data, squeezed_dims
from fusewright.lowering.preconditions import RANK_FROM_DATA
from fusewright.program.aliasing import aten
from fusewright.program.layouts import QUERIES, LayoutRead, strides_come_from
from fusewright.support import torch_private

_SHOW_RANK = ("dim", "ndimension", "ndim", "shape", "size", "__len__", "stride", "dim_order")
_CLAMPING = ("__getitem__", "slice", "diff", "split", "chunk", "tensor_split")


@dataclass(frozen=True)
class _Query:
    node: fx.Node | None
    name: str
    place: str


@dataclass(frozen=True)
class Emptiness:
    """The answer that a model was given to whether some sizes from data are all 0. They are sympy symbols."""

    sizes: frozenset[Any]
    is_empty: bool
    place: str


class Watcher(torch.overrides.TorchFunctionMode):
    """Notes what the model asks, and each op's line. Export by itself notes only frames called `forward`.

    Tracing has `squeeze` keep every dynamic size. With `follows_example` it drops one that is 1 in the example.
    `root` is the code that calls the model.
    """

    def __init__(self, root: CodeType, *, follows_example: bool) -> None:
        from fusewright.capture.export.guards import call_for_export  # which imports sympy

        super().__init__()
        self._call = call_for_export
        self._root = root
        self._follows_example = follows_example
        self._queries: list[_Query] = []
        self.read: set[int] = set()  # the ids of the tensors that were operands
        self.assumptions: list[Assumption] = []
        self.ranks: list[object] = []  # each answer that showed the rank of a tensor
        self.squeezes_data = False
        self.answers: list[Emptiness] = []
        self._clamped: list[Assumption] = []

    def answering(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the model's call. By default no question about a size from data has an answer."""
        return contextlib.nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or func in (torch.sym_max, torch.sym_min):
            return func(*args, **(kwargs or {}))
        with not_following():
            return self._watch(func, args, kwargs or {})

    def _watch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = *args, *kwargs.values()
        self.read.update(map(id, tensors_in(operands)))
        line = self._users_line()
        fx_traceback.set_stack_trace([f'File "{line[0]}", line {line[1]}'] if line else [])
        place = _place_of(line)
        name = name_of(function)
        if name in SQUEEZES:
            return self._squeeze(function, args, kwargs, place)
        if function is torch.Tensor.contiguous and isinstance(args[0], torch_private.FakeTensor):
            # Export leaves out a call that does nothing to the example, but another call may have other strides.
            # The view keeps the operand apart from the result, which there would be a copy.
            return self.call(aten.contiguous.default, (aten.alias.default(args[0]), *args[1:]), kwargs)
        result = self.call(function, args, kwargs)
        if args and isinstance(tensor := args[0], torch.Tensor):
            if name in _SHOW_RANK:
                self.ranks.append(tensor.dim() if len(operands) == 1 else str(result))
            if name in (*_SHOW_RANK, "numel"):
                self.assumptions += self._clamped
                self._clamped.clear()
            if name in _CLAMPING:
                self._note_clamped(tensor, operands[1:], result, f"{name.strip('_')}{place}")
            if name in QUERIES:
                self._note_query(tensor, name, place)
        return result

    def users_place(self) -> str:
        return _place_of(self._users_line())

    def _users_line(self) -> tuple[str, int] | None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not self._root:
            if not frame.f_code.co_filename.startswith((*LIBRARY_FILES, "<frozen ")):
                return frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return None

    def _squeeze(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], place: str) -> Any:
        operands = *args, *kwargs.values()
        shape = next(tensors_in(operands)).shape
        dims = squeezed_dims(operands)
        for dim in dims:
            if self._follows_example and torch_private.example_of(shape[dim]) == 1:
                torch_private.check(shape[dim] == 1)
        result = function(*args, **kwargs)
        is_one = [dim for dim in dims if torch_private.statically_known_true(shape[dim] == 1)]
        open_dims = [dim for dim in dims if isinstance(shape[dim], torch.SymInt)]
        if result.dim() == len(shape) - len(is_one):
            open_dims = [dim for dim in open_dims if dim not in is_one]
        self.assumptions += [Assumption(shape[dim] != 1, shape[dim], f"squeeze{place}") for dim in open_dims]
        from_data = [dim for dim in open_dims if is_from_data(shape[dim])]
        for dim in from_data:
            self.squeezes_data = True
            message = (
                f"squeeze{place} {RANK_FROM_DATA}, and the model relies on the rank that was traced. "
                "Name only dimensions that are always 1, as in nonzero().squeeze(1)"
            )
            # An assertion on the size itself would become a fact of the trace, which no later step could take back.
            aten._assert_async.msg(
                aten.scalar_tensor.default(shape[dim], dtype=torch.int64, device="cpu") != 1, message
            )
        if from_data:
            return self.squeezed(result, [size for dim, size in enumerate(shape) if dim not in (*from_data, *is_one)])
        return result

    def squeezed(self, result: torch.Tensor, dropped_shape: Sequence[Any]) -> torch.Tensor:
        """What the model is given by a `squeeze` of sizes from data. If they were 1, it would have that shape."""
        return result

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._call(function, args, kwargs)

    def _note_clamped(self, tensor: torch.Tensor, others: Sequence[Any], result: object, call: str) -> None:
        """The shape of a part is traced as if the whole had an element. That matters once Python reads a shape."""
        indices = [each for each in _flat(others) if isinstance(each, slice)]
        if call.startswith("getitem") and all(each.start is None and each.stop is None for each in indices):
            return
        kept = {str(size) for each in tensors_in(result) for size in each.shape}
        cut = (size for size in tensor.shape if isinstance(size, torch.SymInt) and str(size) not in kept)
        self._clamped += [Assumption(None, size, call) for size in cut]

    def _note_query(self, tensor: torch.Tensor, name: str, place: str) -> None:
        """The answer is traced as if each dynamic size were above 1, and for the strides of the example."""
        dynamic = (size for size in tensor.shape if isinstance(size, torch.SymInt))
        self.assumptions += [Assumption(size > 1, size, f"{name}{place}") for size in dynamic]
        self._queries.append(_Query(torch_private.traced_node(tensor), name, place))

    def contiguity_questions(self, inputs: Sequence[fx.Node | None]) -> list[int]:
        """Which calls of `is_contiguous`, by number, have an answer that may follow from these inputs' strides."""
        asked = [each.node for each in self._queries if each.name == "is_contiguous"]
        return [
            at for at, node in enumerate(asked) if node and not strides_come_from(node.graph, [node]).isdisjoint(inputs)
        ]

    def layout_reads(self, inputs: Sequence[fx.Node | None]) -> list[LayoutRead]:
        """The first question of each kind whose answer may follow from the strides of each of these inputs."""
        reads: dict[tuple[int, str], LayoutRead] = {}
        for query in self._queries:
            sources = strides_come_from(query.node.graph, [query.node]) if query.node else ()
            for leaf in (leaf for leaf, node in enumerate(inputs) if node in sources):
                reads.setdefault((leaf, query.name), LayoutRead(leaf, query.name, query.place))
        return list(reads.values())


def _place_of(line: tuple[str, int] | None) -> str:
    return f" at {line[0]}:{line[1]}" if line else ""


def _flat(operands: Sequence[Any]) -> list[Any]:
    return [part for each in operands for part in (each if isinstance(each, tuple) else [each])]


def name_of(function: Any) -> str:
    """The name of a function, method, property or ATen op."""
    if getattr(function, "namespace", "aten") != "aten":
        return ""
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", "") if name == "__get__" else name.partition(".")[0])
