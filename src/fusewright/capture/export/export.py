"""Runs `torch.export` on a module or function."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from fusewright.capture.export.failures import quietly, without_printed_graph
from fusewright.capture.export.observed.state import Change, PythonState, SavedTensors, preserved
from fusewright.capture.export.observed.watcher import Emptiness, Watcher
from fusewright.capture.export.observed.zeros import Question, noting_questions
from fusewright.capture.export.squeezes import Assumption
from fusewright.capture.passes.quantised_elsewhere import as_plain_aten
from fusewright.capture.passes.unfold import writes_through_unfold
from fusewright.capture.passes.unfused import refuse_streams
from fusewright.capture.tracing.corrections import tracing_as_eager
from fusewright.capture.tracing.nms import nms_for_any_count
from fusewright.gpu.device import streams
from fusewright.program.layouts import LayoutRead
from fusewright.program.trees import Tree, tree_of
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

ROOT = "model"
_PLAIN = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str, type(None))

Call = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Request:
    """One trace of a model. `autocast` has the dtype for each kind of device that is in such a region.

    Unless it `is_exact`, PyTorch assumes that no dynamic size is 0 or 1, and leaves no guard where that mattered.
    With `nest`, the example is flat, and that makes the model's arguments of it. `rearrange` then changes those.
    `hidden` is as for `PythonState`.
    """

    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dynamic_shapes: Any
    autocast: Mapping[str, torch.dtype] = field(default_factory=dict)
    is_exact: bool = True
    nest: Callable[[Sequence[Any]], Call] | None = None
    rearrange: Callable[[Call], Call] | None = None
    hidden: Collection[str] = ()
    watcher: Callable[..., Watcher] = Watcher

    @property
    def module(self) -> torch.nn.Module | None:
        """The model, or the one that it is a method of."""
        owner = getattr(self.model, "__self__", self.model)
        return owner if isinstance(owner, torch.nn.Module) else None


@dataclass
class Findings:
    """What a trace showed of the model besides its graph. The fields that `Watcher` also has are its own."""

    results: Tree = field(default_factory=Tree)
    lost: list[str] = field(default_factory=list)  # what the model changed in a way that the graph does not
    set_up: list[Change] = field(default_factory=list)  # those of such changes that have not been undone
    suppressed_guards: list[Any] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    layout_reads: list[LayoutRead] = field(default_factory=list)  # by the position of the leaf in the call
    ranks: list[object] = field(default_factory=list)
    contiguity_questions: list[int] = field(default_factory=list)
    squeezes_data: bool = False
    answers: list[Emptiness] = field(default_factory=list)
    guards: list[Any] = field(default_factory=list)
    drew_random_numbers: bool = False


@dataclass(frozen=True, eq=False)
class Trace:
    """The program's results are flat."""

    request: Request
    program: torch.export.ExportedProgram
    findings: Findings


class _Flattened(torch.nn.Module):
    """Returns the leaves of a model's result, so that any dataclass will do, and notes how they nest."""

    def __init__(self, request: Request, findings: Findings, saved: SavedTensors) -> None:
        super().__init__()
        # A bound method's module must be a child, for its parameters to be known by name.
        self.add_module(ROOT, request.module)

        def forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            return _run(request, (args, kwargs), findings, saved)

        if request.nest is None:
            forward.__signature__ = signature_of(request.model)  # type: ignore[attr-defined]
        self.forward = forward


def _run(request: Request, call: Call, findings: Findings, saved: SavedTensors) -> tuple[Any, ...]:
    arguments: list[Any] = []
    tree_of(call, arguments)
    inputs = [torch_private.traced_node(each) if isinstance(each, torch.Tensor) else None for each in arguments]
    call = request.nest(call[0]) if request.nest else call
    args, kwargs = request.rearrange(call) if request.rearrange else call
    watcher = request.watcher(_run.__code__, follows_example=request.nest is not None)
    state = PythonState(request.model, saved, request.hidden)
    leaves: list[Any] = []
    in_bodies: dict[str, None] = {}
    try:
        with (
            # Export would have each size in the body of a loop or branch be dynamic, and so never 0 or 1.
            torch_private.dynamo_config.patch(assume_static_by_default=True),
            in_autocast(request.autocast),
            fx_traceback.preserve_node_meta(),
            noting_questions(findings.questions, in_bodies),
            watcher.answering(),
            watcher,
            state.running(),
        ):
            results = request.model(*args, **kwargs)
        findings.results = tree_of(results, leaves)
        if iterators := state.used_iterators:
            raise CaptureError(
                f"cannot capture the model: it uses the iterator {iterators[0]}, and a graph would keep what that gave "
                "once. Count in a tensor (register_buffer), or pass the values in"
            )
        if state.still_visible:
            raise CaptureError(f"{min(state.still_visible)} cannot be hidden from the model")
        findings.drew_random_numbers = state.drew_random_numbers
        findings.set_up = state.set_up()
        findings.lost = state.write_in_place(watcher.read, leaves, arguments)
    finally:
        state.restore()
    for path, leaf in zip(findings.results.paths("result"), leaves, strict=True):
        if not isinstance(leaf, _PLAIN):
            raise CaptureError(
                f"cannot capture the model: its {path} is a {type(leaf).__name__}. Return tensors in tuples, lists, "
                "dicts or dataclasses instead (for a Hugging Face cache, pass use_cache=False or return its tensors)"
            )
    findings.guards = [each.expr for each in _guards()]
    findings.suppressed_guards = _take_guards_against_one()
    findings.assumptions = watcher.assumptions
    findings.layout_reads = watcher.layout_reads(inputs)
    findings.contiguity_questions = [] if in_bodies else watcher.contiguity_questions(inputs)
    tensors = [leaf for leaf, node in enumerate(inputs) if node is not None]
    findings.layout_reads += [
        LayoutRead(leaf, query, " in a branch or loop") for query in in_bodies for leaf in tensors
    ]
    findings.answers = watcher.answers
    findings.ranks = watcher.ranks
    findings.squeezes_data = watcher.squeezes_data
    return tuple(leaves)


def _guards() -> Any:
    return torch_private.TracingContext.get().fake_mode.shape_env.guards


def _take_guards_against_one() -> list[Any]:
    """Export fails if a guard rules out a size of 0 or 1 that a `Dim` allows. Such sizes get a trace of their own."""
    guards = _guards()
    taken = [each for each in guards if type(each.expr).__name__ == "Unequality" and {0, 1} & {*each.expr.args}]
    guards[:] = [each for each in guards if each not in taken]
    return [each.expr for each in taken]


def signature_of(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)


def present_autocast() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


@contextlib.contextmanager
def in_autocast(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Regions of autocast without the cache, in which the user's own region would keep fake tensors."""
    with contextlib.ExitStack() as regions:
        for kind, dtype in dtypes.items():
            regions.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


@contextlib.contextmanager
def as_inference(*, tests_size_one: bool = True) -> Iterator[None]:
    """The settings under which graphs are traced. PyTorch's default is to assume that no dynamic size is 0 or 1."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        streams.without_autocast(),
        torch_private.symbolic_config.patch(backed_size_oblivious=tests_size_one),
    ):
        yield


def export(request: Request) -> Trace:
    """Traces the model, and leaves it as it was."""
    findings = Findings()
    with as_inference(tests_size_one=request.is_exact), preserved(request.model) as (_, saved):
        flattened = _Flattened(request, findings, saved)
        shapes = request.dynamic_shapes
        if isinstance(shapes, torch.export.ShapesCollection):  # it knows tensors by identity
            shapes = shapes.dynamic_shapes(flattened, request.args, request.kwargs)
        # Export would take a tensor that is passed twice for one input.
        args, kwargs = own_copies((request.args, request.kwargs))
        with tracing_as_eager(), nms_for_any_count(), quietly(), without_printed_graph():
            program = torch.export.export(flattened, args, kwargs, dynamic_shapes=shapes, strict=False)
    return Trace(request, plain_program(program), findings)


def plain_program(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Refuses what tracing gets wrong, and then replaces other libraries' quantised ops and tensors by ATen's."""
    refuse_streams(program.graph_module)
    if writes_through_unfold(program.graph_module):
        raise CaptureError("the model writes through Tensor.unfold, which tracing gets wrong; write through slices")
    return as_plain_aten(program)


def own_copies(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    with torch.inference_mode(False):
        plain = tuple(call[0]), dict(call[1])
        args, kwargs = torch_private.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), plain)
    return args, kwargs
