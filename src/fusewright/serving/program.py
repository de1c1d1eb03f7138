"""The public face of the static runtime."""

import contextlib
import inspect
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusewright.capture.export.capture import capture
from fusewright.capture.export.retrace import retrace
from fusewright.capture.export.within_limits import contained
from fusewright.planning import compilation_of
from fusewright.program.archive.container import Reader
from fusewright.program.archive.stored_tensors import as_integers
from fusewright.program.model import Model
from fusewright.program.weights import Weights, laid_out
from fusewright.report.collect import report_on
from fusewright.report.profile import Profile, profile_of
from fusewright.report.report import Report
from fusewright.runtime.threads import fork_safe
from fusewright.runtime.tuning import Schedules
from fusewright.serving import files as archive
from fusewright.serving import fill
from fusewright.serving.calibration import checked_calibration
from fusewright.serving.entry import Entry
from fusewright.serving.instance import Instance, Lock, plain_inference, tracing
from fusewright.serving.library import build_library
from fusewright.serving.quantised import quantised
from fusewright.serving.state_dict import IncompatibleKeys, with_state_dict
from fusewright.serving.versions import build
from fusewright.support.collector import collecting_rarely
from fusewright.support.errors import OptionError
from fusewright.support.options import Quantize, check_quantize
from fusewright.targets import AnyTarget, find_target

FilePath = str | os.PathLike[str]


class _ModelSignature:
    """`__signature__` of a Program. The class has none, so that `inspect.signature(Program)` is its constructor's."""

    def __get__(self, program: "Program | None", _: object = None) -> inspect.Signature:
        if program is None:
            raise AttributeError("__signature__")
        return program._instance.model.signature.as_python()


class Program:
    """A compiled model, for inference. `fusewright.compile` and `fusewright.load` make one.

    Call it as the model was called. Any number of threads may do so at once; calls that change its buffers take turns.
    """

    # A slot rather than a method, so that a call can go straight into native code.
    __slots__ = ("__call__", "__weakref__", "_entry", "_instance", "_loading", "_report")
    __call__: Callable[..., Any]
    __signature__ = _ModelSignature()

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._entry = Entry(instance)
        self.__call__ = self._entry.function
        self._loading = Lock()
        self._report: Report | None = None

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, *, calibration: Iterable[Any] | None = None
    ) -> IncompatibleKeys:
        """Replaces the weights with a snapshot of those in a model's state dict, with no tracing and no compiling.

        Each call sees the old weights or the new ones, never some of each, and an error changes nothing. Clones keep
        the weights that they have. `strict` and the result are as for a module, and `calibration` as for `compile`.
        """
        calls = checked_calibration(calibration)
        with self._loading.held, torch.inference_mode(False), plain_inference(), collecting_rarely():
            old = self._instance
            new = with_state_dict(old.model, state_dict, calls, strict=strict)
            executables = old.executables.with_model(new.model)
            state = {name: new.model.weights[name] for name in old.state if name in new.given}
            instance = Instance(executables, old.threads, state, previous=old)
            self._entry.switch_to(instance)
            self._instance = instance
        return new.keys

    def run_into(self, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Writes the results into `outputs` and returns that. It nests as the results do, or is a flat sequence."""
        instance = self._instance
        fill.run_into(instance, outputs, instance.model.signature.flatten(args, kwargs))
        return outputs

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each host instruction over several calls, which change neither the arguments nor the buffers."""
        instance = self._instance
        executable, arguments = instance.prepare(instance.model.signature.flatten(args, kwargs))

        def run(watcher: Any) -> None:
            with instance.exclusive():
                state = {name: each.clone() for name, each in instance.state.items()}
            own = [each.clone() if at in executable.mutated_arguments else each for at, each in enumerate(arguments)]
            executable.interpret(own, state, instance.threads, watcher)

        with plain_inference():
            return profile_of(executable.plan.host, run)

    def clone(self) -> "Program":
        """Shares this one's weights and code. Its mutable buffers start as they were compiled, or last loaded."""
        instance = self._instance
        return Program(Instance(instance.executables, instance.threads, None))

    @property
    def report(self) -> Report:
        """Kernels, fallbacks, weights, memory. A program keeps no source, so the first use runs the compiler again."""
        executables = self._instance.executables
        model = executables.model
        if self._report is None:
            with tracing.held:
                traced = retrace(model, model.signature.examples)
                state = executables.first.plan.mutated
                schedules = Schedules(executables.winners)
                self._report = report_on([compilation_of(model, traced, state, executables.target, schedules)])
        if self._report.weights != list(model.rounded):
            self._report = replace(self._report, weights=list(model.rounded))
        gaps = executables.gap.fallbacks
        return replace(self._report, fallbacks=[*self._report.fallbacks, *gaps]) if gaps else self._report

    def save(self, path: FilePath) -> None:
        """Writes an archive, which replaces `path` only once it is whole. Buffers are stored as `clone` has them."""
        archive.save(path, self._instance.executables, self._instance.threads)

    def build(self, out: FilePath, target: str | None = None, name: str = "model") -> None:
        """Writes a library that runs without PyTorch into the folder `out`, with its header, weights and examples.

        `target` is a system such as "linux-aarch64", by default this one. `name` starts the name of each file and of
        each C function. Buffers are stored as `clone` has them.
        """
        build_library(self._instance, out, target, name)

    def __reduce__(self) -> tuple[Any, ...]:
        instance = self._instance
        file = io.BytesIO()
        archive.write(file, instance.executables, instance.threads, seals=False)
        with instance.exclusive():
            state = {name: laid_out(each, instance.model.weights.slots[name]) for name, each in instance.state.items()}
        # PyTorch pickles tensors of the newer dtypes, but cannot read them back.
        return _unpickled, (file.getvalue(), {name: as_integers(each) for name, each in state.items()})

    def __repr__(self) -> str:
        signature = self._instance.model.signature
        leaves = (f"{name}: {slot}" for name, slot in zip(signature.names, signature.slots, strict=True))
        return f"<fusewright.Program({', '.join(leaves)})>"


def instance_of(program: Program) -> Instance:
    return program._instance


def _unpickled(content: bytes, state: Mapping[str, torch.Tensor]) -> Program:
    executables, threads = archive.load_pickled(content, find_target())
    state = {name: each.view(executables.model.weights.slots[name].dtype) for name, each in state.items()}
    return Program(Instance(executables, threads, state))


def check_threads(threads: object) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise OptionError(f"threads must be a positive integer or None, not {threads!r}")


def compile(
    model: Callable[..., Any] | torch.export.ExportedProgram | Program,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    *,
    quantize: Quantize = None,
    calibration: Iterable[Any] | None = None,
    tune: bool = False,
) -> Program:
    """Compiles a module, a function, an ExportedProgram or a Program, with a snapshot of its weights.

    `args` and `kwargs` are an example call, which the last two do not need. `dynamic_shapes` is as for
    `torch.export.export`. A call uses at most `threads` of PyTorch's threads. With `tune`, each matmul and
    convolution gets the fastest of several schedules, as timed on this machine at the example's sizes.

    `quantize` trades accuracy for speed and size: it is "int8", "int4" or "bfloat16", or a function from a weight's
    name to one of these or None. `calibration` is never required. It is some typical calls, each a tuple or a dict of
    arguments, by which the weights are rounded more closely.
    """
    check_threads(threads)
    check_quantize(quantize)
    if calibration is not None and quantize is None:
        raise OptionError("calibration serves only quantize, which is not given")
    calls = checked_calibration(calibration)
    if not isinstance(tune, bool):
        raise OptionError(f"tune takes True or False, not {tune!r}")
    args = (args,) if isinstance(args, torch.Tensor) else () if args is None else args
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of example arguments, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of example arguments, not {type(kwargs).__name__}")
    if isinstance(model, Program):
        return _compile_again(model._instance, args, kwargs or {}, dynamic_shapes, threads, quantize, calls, tune=tune)
    return compile_with(model, args, kwargs or {}, dynamic_shapes, threads, quantize, calls, tune=tune)


def compile_with(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    threads: int | None,
    quantize: Quantize,
    calls: Iterator[Any] | None = None,
    *,
    tune: bool = False,
    adjust: Callable[[Model], Model] = lambda captured: captured,
    has_real_example: bool = True,
) -> Program:
    """Compiles with options that have been checked. Rounded layers are judged on an example only if it is real."""
    target = find_target()
    # An ExportedProgram holds an example of its own.
    held = model.example_inputs if isinstance(model, torch.export.ExportedProgram) else None
    examples = [(args, kwargs), *([held] if held else [])] if has_real_example else []
    with tracing.held, fork_safe(), collecting_rarely():
        captured = adjust(capture(model, args, kwargs, dynamic_shapes))
        schedules = Schedules(tunes=tune, most_threads=threads)
        return _program_of(captured, target, schedules, threads, quantize, calls, examples)


def _compile_again(
    source: Instance,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    threads: int | None,
    quantize: Quantize,
    calls: Iterator[Any] | None,
    *,
    tune: bool,
    rewrite: archive.Rewrite = lambda same: same,
) -> Program:
    """Compiles a Program. It keeps its sizes, and its threads and tuned schedules unless they are asked for."""
    if dynamic_shapes is not None:
        raise OptionError("a Program already has its dynamic shapes; to change them, compile the model")
    model = source.model
    examples = [(args, kwargs)] if args or kwargs else []
    for example in examples:
        model.signature.check(model.signature.flatten(*example))
    weights = Weights(model.weights.slots, {}, model.weights.facts, model.weights.lent())
    threads = threads or source.threads
    schedules = Schedules(tunes=True, most_threads=threads) if tune else Schedules(source.executables.winners)
    with tracing.held, fork_safe(), collecting_rarely(), contextlib.nullcontext() if model.is_trusted else contained():
        model = rewrite(replace(model, weights=weights))
        return _program_of(model, find_target(), schedules, threads, quantize, calls, examples)


def rewritten(program: Program, rewrite: archive.Rewrite) -> Program:
    """Compiles what `rewrite` makes of a program's model."""
    return _compile_again(program._instance, (), {}, None, None, None, None, tune=False, rewrite=rewrite)


def _program_of(
    model: Model,
    target: AnyTarget,
    schedules: Schedules,
    threads: int | None,
    quantize: Quantize,
    calls: Iterator[Any] | None,
    examples: Sequence[Any],
) -> Program:
    traced = None
    if quantize is not None:
        with torch.inference_mode(False), plain_inference():
            model, traced = quantised(model, quantize, calls, target, examples)
    return Program(Instance(build(model, target, schedules, traced), threads, None))


def load(path: FilePath, recompile: bool = False, *, threads: int | None = None, trust: bool = False) -> Program:
    """Loads what `Program.save` wrote.

    Stored machine code is run only if this user saved the archive, and it suits this CPU and version. Any other archive
    is data: its graph is checked and compiled. `trust` treats it as the user's own, and so lets it run any code.

    With `recompile`, stored code is ignored. `threads` replaces the limit that the program was compiled with.
    """
    with archive.opened(path) as reader:
        return program_in(reader, recompile, threads, trust)


def program_in(
    reader: Reader, recompile: bool, threads: int | None, trust: bool, rewrite: archive.Rewrite | None = None
) -> Program:
    """Loads the program in an archive that is open."""
    check_threads(threads)
    # A string from a configuration file, such as "false", must not count as consent.
    if not isinstance(trust, bool):
        raise OptionError(f"trust takes True or False, not {trust!r}")
    executables, saved_threads = archive.load(reader, find_target(), recompile=recompile, trust=trust, rewrite=rewrite)
    return Program(Instance(executables, threads or saved_threads, None))
