"""Answers calls whose arguments have names from Programs, one for each kind of call."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim

from fusewright.capture.export.export import in_autocast, own_copies, present_autocast
from fusewright.capture.export.failures import REFUSES_SIZES, first_line_of
from fusewright.hub import sizes
from fusewright.hub.in_place.replacement import Arguments, CompiledMethod, NotCompiledError
from fusewright.hub.in_place.results import Builder, builder_of, leaves_of
from fusewright.hub.in_place.snapshot import Snapshot
from fusewright.serving.program import Program, compile_with
from fusewright.support import torch_private
from fusewright.support.errors import ArgumentError, CaptureError
from fusewright.support.precision import Precision

# Runs a model on arguments. Equal functions share code.
Function = Callable[[Any, Arguments], Any]
Tensors = dict[str, Tensor]
Shapes = dict[str, Any]

_FIXED = (type(None), bool, int, float, str)
_MOST_ROWS_OF_EXAMPLE = 8
# Tracing takes a size of 1 to be fixed, also in a slice that leaves one out.
_LEAST_DYNAMIC_SIZE = 3


class Kind(NamedTuple):
    """All that a Program fixes of a call, apart from sizes."""

    function: Function
    tensors: tuple[tuple[str, torch.dtype, torch.device, int], ...]
    fixed: tuple[tuple[str, type, Any], ...]
    autocast: tuple[tuple[str, torch.dtype], ...]
    settings: Hashable

    def call(self, model: nn.Module, tensors: Tensors) -> Any:
        fixed = {name: value for name, _, value in self.fixed}
        return self.function(model, {name: tensors[name] for name, *_ in self.tensors} | fixed)


@dataclass(frozen=True)
class Compiled:
    """A Program, with each size that it fixes, by the name of the tensor and the dimension."""

    program: Program
    build: Builder
    fixed_sizes: Mapping[tuple[str, int], int]

    def has_sizes_of(self, tensors: Tensors) -> bool:
        return all(tensors[name].size(at) == size for (name, at), size in self.fixed_sizes.items())


class _Flat(nn.Module):
    """What is traced: a function of a model, from tensors to leaves."""

    def __init__(self, model: nn.Module, kind: Kind, count: int) -> None:
        super().__init__()
        self.model = model
        self.kind = kind
        self.count = count

    def forward(self, inputs: Tensors) -> list[Any]:
        leaves = leaves_of(self.kind.call(self.model, inputs))
        if len(leaves) != self.count:
            raise CaptureError("it returns other results when it is traced")
        return leaves


class ProgramMethod(CompiledMethod[Compiled]):
    """A method that is one pass through a model."""

    # The kind of a made-up call, until a real one has come.
    _guessed: Kind | None = None

    def run(self, function: Function, arguments: Arguments, latest: Snapshot | None = None) -> Any:
        """What `function(model, arguments)` gives. `latest` is as for `catch_up`."""
        kind, tensors = _split(function, arguments)
        if torch.is_grad_enabled():
            if self.snapshot().needs_gradients() or any(each.requires_grad for each in tensors.values()):
                raise NotCompiledError("gradients are being recorded; use torch.no_grad()")
        if torch_private.is_in_transform() or torch_private.is_in_dual_level():
            raise NotCompiledError("it is called in a transform of torch.func")
        self.catch_up(latest)
        guessed, self._guessed = self._guessed, None
        if guessed not in (None, kind):
            self.code.pop(guessed, None)  # with its copy of the weights
        compiled = self.code.get(kind)
        if compiled is None or not compiled.has_sizes_of(tensors):
            compiled = self._compile(kind, tensors, is_guess=False)
        try:
            leaves = compiled.program(tensors)
        except ArgumentError as error:
            raise NotCompiledError(f"it was not compiled for these sizes: {error}") from error
        except (RuntimeError, IndexError) as error:  # eager will most likely raise its own
            raise NotCompiledError(f"the compiled code failed: {first_line_of(error)}") from error
        return compiled.build(iter(leaves))

    def guess(self, function: Function, arguments: Arguments, *, is_real: bool) -> None:
        """Compiles for a made-up call, unless the model refuses it. One that `is_real` is sure to be typical."""
        kind, tensors = _split(function, arguments)
        self._guessed = None if is_real else kind
        try:
            self._compile(kind, tensors, is_guess=not is_real)
        except NotCompiledError as error:
            if not isinstance(error, _RefusedError):
                self.report(str(error))

    def _compile(self, kind: Kind, tensors: Tensors, *, is_guess: bool) -> Compiled:
        make = functools.partial(self._make, kind, tensors, is_guess)
        return self.compile(kind, make, lambda compiled: compiled.has_sizes_of(tensors))

    def _make(self, kind: Kind, tensors: Tensors, is_guess: bool, twin: nn.Module) -> Compiled:
        with in_autocast(dict(kind.autocast)):
            try:
                result = kind.call(twin, own_copies(((), tensors))[1])
            except CaptureError:
                raise
            except Exception as error:
                raise _RefusedError(f"compiling it failed: {first_line_of(error)}") from error
            flat = _Flat(twin, kind, len(leaves_of(result)))
            example, shapes, fixed_sizes = _example(twin, tensors, self.code.get(kind))
            program = self._program(flat, example, shapes, is_guess)
        return Compiled(program, builder_of(result), fixed_sizes)

    def _program(self, flat: _Flat, example: Tensors, shapes: Shapes, is_guess: bool) -> Program:
        """For all sizes in the `shapes`, or else for those that tracing finds, as BART's from three tokens up."""

        def compile_for(dims: Shapes) -> Program:
            return compile_with(flat, (example,), {}, (dims,), None, self.quantize, has_real_example=not is_guess)

        try:
            return compile_for(shapes)
        except CaptureError as error:
            if REFUSES_SIZES not in str(error).lower():
                raise
        return compile_for({name: _with_open_ranges(dims) for name, dims in shapes.items()})

    def _load_weights(self, code: Compiled) -> None:
        code.program.load_state_dict(self.model.state_dict(prefix="model."))


class _RefusedError(NotCompiledError):
    """The model raised in eager. That is most likely the fault of this call's values, so the next one is tried anew."""


def _split(function: Function, arguments: Arguments) -> tuple[Kind, Tensors]:
    tensors = {}
    fixed = []
    for name, value in sorted(arguments.items()):
        if isinstance(value, _FIXED):
            fixed.append((name, type(value), value))
        elif torch_private.is_plain(value) and value.numel():
            tensors[name] = value
        else:
            what = "an empty tensor" if torch_private.is_plain(value) else f"a {type(value).__name__}"
            raise NotCompiledError(f"{name} is {what}")
    described = tuple((name, each.dtype, each.device, each.dim()) for name, each in tensors.items())
    settings = torch.get_default_dtype(), Precision.in_force()
    return Kind(function, described, tuple(fixed), tuple(present_autocast().items()), settings), tensors


def _with_open_ranges(dims: Mapping[int, Any]) -> dict[int, Any]:
    return {at: Dim.DYNAMIC if isinstance(each, Dim) else each for at, each in dims.items()}


def _example(
    model: nn.Module, tensors: Tensors, earlier: Compiled | None
) -> tuple[Tensors, Shapes, dict[tuple[str, int], int]]:
    """An example that is like this call, its dynamic shapes, and the sizes that those leave fixed.

    A size whose meaning is not known, such as an image's height, is fixed until a call has another.
    """
    axes = sizes.named_axes(tensors)
    shapes: Shapes = sizes.dynamic_shapes(model, tensors)
    example = {}
    fixed_sizes = {}
    for name, tensor in tensors.items():
        for at, size in enumerate(tensor.shape):
            if at not in axes[name] and (earlier is None or earlier.fixed_sizes.get((name, at)) == size):
                fixed_sizes[name, at] = size
                continue
            shapes[name].setdefault(at, Dim.AUTO)
            if size < _LEAST_DYNAMIC_SIZE:
                tensor = tensor.repeat_interleave(_LEAST_DYNAMIC_SIZE, at)
        rows = tensor[:_MOST_ROWS_OF_EXAMPLE] if axes[name].get(0) == sizes.BATCH else tensor
        example[name] = rows.detach().clone(memory_format=torch.contiguous_format)
    return example, shapes, fixed_sizes
