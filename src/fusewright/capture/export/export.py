"""Runs `torch.export` on a module or function."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from fusewright.capture.export.attributes import Attributes, tensors_in
from fusewright.capture.export.failures import LIBRARY_FILES, quietly, without_printed_graph
from fusewright.capture.export.symbols import Assumption, assumptions_of
from fusewright.capture.tracing.corrections import tracing_as_eager
from fusewright.gpu.device import streams
from fusewright.program.trees import Tree, tree_of
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

ROOT = "model"
_PLAIN = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str, type(None))


@dataclass
class Findings:
    """How the results nest, and the attributes that the model changed in a way that the graph does not."""

    results: Tree = field(default_factory=Tree)
    lost: list[str] = field(default_factory=list)
    # The graph does not show them all, since it lacks a `squeeze` of whose result only the shape is used.
    assumptions: list[Assumption] = field(default_factory=list)


class _UserLines(torch.overrides.TorchFunctionMode):
    """Export by itself notes only frames that are called `forward`. This also notes the tensors that are `read`."""

    def __init__(self) -> None:
        from fusewright.capture.export.guards import call_for_export

        super().__init__()
        self._call = call_for_export
        self.read: set[int] = set()
        self.assumptions: list[Assumption] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.read.update(map(id, tensors_in([args, *(kwargs or {}).values()])))
            frame: FrameType | None = sys._getframe()
            while frame and frame.f_code.co_filename.startswith(LIBRARY_FILES) and frame.f_code is not _FORWARD:
                frame = frame.f_back
            is_users = frame is not None and frame.f_code is not _FORWARD
            file, line = (frame.f_code.co_filename, frame.f_lineno) if frame and is_users else ("", 0)
            fx_traceback.set_stack_trace([f'File "{file}", line {line}'] if file else [])
            result = self._call(func, args, kwargs or {})
            self.assumptions += assumptions_of(func, (*args, *(kwargs or {}).values()), file, line)
            return result
        return func(*args, **(kwargs or {}))


class _Flattened(torch.nn.Module):
    """Returns the leaves of a model's result, so that any dataclass will do, and notes how they nest."""

    def __init__(self, model: Callable[..., Any], findings: Findings) -> None:
        super().__init__()
        # A bound method's module must be a child, for its parameters to be known by name.
        self.add_module(
            ROOT, owner if isinstance(owner := getattr(model, "__self__", model), torch.nn.Module) else None
        )

        def forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            return _run(model, args, kwargs, findings)

        forward.__signature__ = signature_of(model)  # type: ignore[attr-defined]
        self.forward = forward


def _run(model: Callable[..., Any], args: Any, kwargs: Any, findings: Findings) -> tuple[Any, ...]:
    attributes, watcher, leaves, arguments = Attributes(model), _UserLines(), list[Any](), list[Any]()
    tree_of((args, kwargs), arguments)
    try:
        with fx_traceback.preserve_node_meta(), watcher:
            findings.results = tree_of(model(*args, **kwargs), leaves)
        findings.assumptions = watcher.assumptions
        findings.lost = attributes.write_in_place(watcher.read, leaves, arguments)
    finally:
        attributes.restore()
    for path, leaf in zip(findings.results.paths("result"), leaves, strict=True):
        if not isinstance(leaf, _PLAIN):
            raise CaptureError(
                f"cannot capture the model: its {path} is a {type(leaf).__name__}. Return tensors in tuples, lists, "
                "dicts or dataclasses instead (for a Hugging Face cache, pass use_cache=False or return its tensors)"
            )
    return tuple(leaves)


_FORWARD = _run.__code__


def signature_of(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)


@contextlib.contextmanager
def as_inference(*, tests_size_one: bool = True) -> Iterator[None]:
    """PyTorch's default is to assume, without a guard, that no dynamic size is 0 or 1."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        streams.without_autocast(),
        torch_private.symbolic_config.patch(backed_size_oblivious=tests_size_one),
    ):
        yield


def export(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, tests_size_one: bool
) -> tuple[torch.export.ExportedProgram, Findings]:
    """The program's results are flat."""
    flattened = _Flattened(model, findings := Findings())
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows tensors by identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(flattened, args, kwargs)
    # Export would take a tensor that is passed twice for one input.
    args, kwargs = torch_private.tree_map_only(torch.Tensor, _own_copy, (tuple(args), dict(kwargs)))
    with (
        as_inference(tests_size_one=tests_size_one),
        Attributes(model).preserved(),
        tracing_as_eager(),
        quietly(),
        without_printed_graph(),
    ):
        program = torch.export.export(flattened, tuple(args), kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    return program, findings


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone()
