"""The `torch.compile` backend: Dynamo's graph goes through AOTAutograd, and its ATen graphs through the pipeline."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright import loader, pipeline
from fusewright.capture.dynamo.batched import admitting_batched_gradients
from fusewright.capture.dynamo.buckets import compile_piece
from fusewright.capture.dynamo.quantised import quantised
from fusewright.capture.dynamo.warm import Entry, WarmStart
from fusewright.capture.dynamo.weights import Weight, has_live_parameters, seeing_updates_of_subclasses, weights_of
from fusewright.capture.functional import trace_functional
from fusewright.capture.passes.caches import tie_equal_sizes
from fusewright.capture.passes.overlap import mutation_overlaps, traced_apart, written_inputs
from fusewright.capture.passes.unfold import writes_through_unfold
from fusewright.capture.passes.unfused import Reporter, first_jagged, keeping_tangents, log_unfused, unfused
from fusewright.capture.tracing.encoder_padding import zero_padded_positions
from fusewright.capture.tracing.overrides import OverriddenOperator
from fusewright.host.ir import returns_only_fresh_static_tensors
from fusewright.ir.origin import Origin
from fusewright.llvm.target import Target, host_target
from fusewright.lowering.nodes import origin_of
from fusewright.runtime.frozen import Runner
from fusewright.runtime.tuning import Schedules
from fusewright.support import autograd_wrappers, torch_frames, torch_private
from fusewright.support.collector import collecting_rarely
from fusewright.support.errors import CompileError
from fusewright.support.options import parse_options
from fusewright.support.precision import HIGHEST, Precision
from fusewright.targets import find_target


class Compiled(NamedTuple):
    """An ATen graph, ready to run. `fresh_results` counts its results if all are new tensors of fixed sizes."""

    run: Runner
    fresh_results: int | None = None
    stored: loader.StoredCode | None = None


# Takes an ATen graph, whether it runs forward, and for an inference graph its weights by position.
GraphCompiler = Callable[[fx.GraphModule, bool, Mapping[int, Weight] | None], Compiled]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """Compiles one graph of Dynamo's. `torch.compile(backend="fusewright")` calls this."""
    chosen = parse_options(mode, options)
    target = find_target()
    if chosen.quantize is not None and has_live_parameters(module, example_inputs):
        warnings.warn(
            "quantize leaves parameters as they are if their updates cannot be seen: those that were made under "
            "torch.inference_mode(), lie in shared memory or are gathered by FSDP",
            stacklevel=1,
        )
    # Backward is compiled later, and keeps the precision that its forward had.
    precision = Precision.in_force()
    if precision != HIGHEST and torch_private.TracingContext.try_get() is not None:
        # Dynamo itself guards only the setting for CUDA, which is enough to notice a change from the default.
        torch_frames.guard_precision(precision)
    autotunes = (mode or "").startswith("max-autotune")

    def compile_aten(graph: fx.GraphModule, is_forward: bool, weights: Mapping[int, Weight] | None) -> Compiled:
        if chosen.quantize is None or not is_forward:
            return compile_graph(graph, is_forward, weights if chosen.freeze else None)
        if weights is None:
            warnings.warn("quantize leaves a graph that records gradients as it is; use torch.no_grad()", stacklevel=1)
            return compile_graph(graph, is_forward, None)
        return Compiled(
            quantised(
                graph, weights, chosen.quantize, target, lambda each, frozen: compile_graph(each, True, frozen).run
            )
        )

    def compile_graph(graph: fx.GraphModule, is_forward: bool, frozen: Collection[int] | None) -> Compiled:
        compilation = pipeline.compile_graph(
            graph,
            target,
            frozen,
            narrow_weights=chosen.narrow_weights,
            owns_inputs=not is_forward,
            schedules=Schedules(tunes=autotunes),
            precision=precision,
        )
        host = compilation.host
        # Dynamo guards the layout of a forward graph's inputs. Nothing guards those of a backward graph.
        run, stored = loader.load_and_keep(compilation, trusts_layouts=is_forward, autotunes=autotunes)
        return Compiled(run, len(host.outputs) if returns_only_fresh_static_tensors(host) else None, stored)

    # Rounding the weights takes the traced graph, and far longer than compiling it.
    settings = (
        (chosen, autotunes, target.identity, host_target().identity)
        if isinstance(target, Target) and chosen.quantize is None
        else None
    )
    return capture(module, example_inputs, compile_aten, is_frozen=chosen.freeze, settings=settings)


def capture(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: GraphCompiler,
    report: Reporter = log_unfused,
    *,
    is_frozen: bool = False,
    settings: object = None,
) -> Callable[..., Any]:
    """A callable for a Dynamo graph, whose forward and backward ATen graphs `compile_aten` compiles.

    With `settings`, which say all that decides how it does so, the result is kept for later processes.
    """
    if torch_private.TracingContext.try_get() is not None:
        # Dynamo does not look for tangents. None exists outside a dual level, and its guard on that costs least.
        torch_frames.guard_dual_level()
    compile_graph = functools.partial(_compiled, module, example_inputs, compile_aten, report, is_frozen, settings)
    if torch_frames.is_cut_for_ddp():
        return compile_piece(module, example_inputs, compile_graph, report)
    return compile_graph()


@collecting_rarely()
def _compiled(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: GraphCompiler,
    report: Reporter,
    is_frozen: bool,
    settings: object,
) -> Callable[..., Any]:
    zero_padded_positions(module)
    if (run := unfused(module, report)) is not None:
        return run
    if writes_through_unfold(module):
        report(Origin("unfold"), "tracing gets a write through it wrong, so its whole graph runs unfused")
        warnings.warn(
            "a graph that writes through Tensor.unfold runs unfused, because tracing gets it wrong", stacklevel=1
        )
        return module.forward
    if any(isinstance(each, list | tuple | dict) for each in example_inputs):
        # Compiled autograd passes its tensors in a list. The flattened graph is called with one list too.
        flattened: Callable[..., Any] = torch_private.flatten_graph_inputs(
            module, example_inputs, lambda flat, inputs: _through_autograd(module, flat, inputs, compile_aten, report)
        )
        return flattened
    tie_equal_sizes(module, example_inputs)
    compile_whole = functools.partial(
        _through_autograd, module, module, example_inputs, report=report, is_frozen=is_frozen
    )
    if (jagged := first_jagged(module)) is None:
        warm = None if settings is None else WarmStart.of(module, example_inputs, settings)
        return _for_the_minifier(compile_whole(compile_aten, warm=warm), module)
    traced: list[bool] = []

    def compile_traced(graph: fx.GraphModule, is_forward: bool, weights: Mapping[int, Weight] | None) -> Compiled:
        traced.append(True)
        return compile_aten(graph, is_forward, weights)

    try:
        return _for_the_minifier(compile_whole(compile_traced), module)
    except Exception as error:
        # Many ops on jagged tensors lack a derivative that can be traced. Eager minds only if backward runs.
        if traced or isinstance(error, CompileError | torch_private.TorchDynamoException):
            raise
        report(origin_of(jagged), f"PyTorch cannot trace its jagged tensors ({error}), so its whole graph runs unfused")
        return module.forward


def _through_autograd(
    module: fx.GraphModule,
    flat: Any,
    example_inputs: Sequence[Any],
    compile_aten: GraphCompiler,
    report: Reporter,
    *,
    is_frozen: bool = False,
    warm: WarmStart | None = None,
) -> Callable[..., Any]:
    """Compiles a graph through AOTAutograd, or loads it from the disk cache.

    `flat` is the module itself, or a wrapper that takes the items of its lists.
    """
    is_boxed = isinstance(flat, torch_private.GmWrapper)
    try:
        with admitting_batched_gradients(report):
            if warm is not None and (entry := warm.find()) is not None:
                compiled = _unboxed(_from_entry(entry, report))
                mutated = entry.mutated
            else:
                compiled, mutated = _traced(module, flat, example_inputs, compile_aten, report, is_frozen, warm)
    except OverriddenOperator as error:
        report(Origin(error.name), f"{error.cause}, so its whole graph runs unfused")
        return (lambda inputs: flat(*inputs)) if is_boxed else module.forward
    if is_frozen and not is_boxed:
        compiled = seeing_updates_of_subclasses(compiled, module, example_inputs)
    if not mutated:
        return compiled
    if is_boxed:
        return lambda inputs: flat(*inputs) if mutation_overlaps(inputs, mutated) else compiled(inputs)
    return lambda *inputs: flat(*inputs) if mutation_overlaps(inputs, mutated) else compiled(*inputs)


def _traced(
    module: fx.GraphModule,
    flat: Any,
    example_inputs: Sequence[Any],
    compile_aten: GraphCompiler,
    report: Reporter,
    is_frozen: bool,
    warm: WarmStart | None,
) -> tuple[Callable[..., Any], set[int]]:
    """Traces and compiles a graph. Gives the function that runs it, and the inputs that it may write."""
    is_boxed = isinstance(flat, torch_private.GmWrapper)
    entry = Entry()
    standalone = list[Runner]()
    is_whole = False

    def forward(graph: fx.GraphModule, facts: Any, is_inference: bool) -> Runner:
        nonlocal is_whole
        writes = [] if facts is None else torch_private.mutates_each_input(facts)
        lined_up = facts is not None and len(writes) == len(example_inputs)
        entry.mutated.update(written_inputs(graph, None if facts is None else writes, len(example_inputs)))
        # Tensor subclasses and effect tokens change the list of inputs.
        same_inputs = lined_up and len(graph.graph.find_nodes(op="placeholder")) == len(example_inputs)
        may_freeze = is_inference and not is_boxed and len(writes) == len(graph.graph.find_nodes(op="placeholder"))
        made = compile_aten(graph, True, weights_of(module, example_inputs, graph, writes) if may_freeze else None)
        if same_inputs and _needs_no_wrapper(made, facts, example_inputs):
            standalone.append(made.run)
        entry.forward = made.stored if warm else None
        is_whole = is_inference or bool(standalone)
        return made.run

    def backward(graph: fx.GraphModule) -> Runner:
        nonlocal is_whole
        stored_graph = warm and autograd_wrappers.stored_graph(graph)
        made = compile_aten(graph, False, None)
        entry.backward = made.stored if warm else None
        entry.backward_graph = stored_graph
        is_whole = made.stored is not None
        store_if_whole()
        return _as_backward(made.run, lambda: graph, report)

    def store_if_whole() -> None:
        if warm is not None and is_whole and entry.forward is not None and (standalone or entry.wrappers):
            warm.store(entry)
            entry.forward = None
            entry.backward = None
            entry.backward_graph = None

    with contextlib.ExitStack() as stack:
        wrappers = None
        if warm is not None:
            wrappers = stack.enter_context(autograd_wrappers.recording())
            stack.enter_context(warm.noting_restart())
        compiled = trace_functional(flat, traced_apart(module, example_inputs), forward, backward, is_frozen=is_frozen)
    entry.wrappers = None if standalone else wrappers
    entry.guards = warm.new_guards() if warm else ()
    store_if_whole()
    if standalone:
        return standalone[0] if is_boxed else _unboxed(standalone[0]), set()
    return compiled, entry.mutated


def _from_entry(entry: Entry, report: Reporter) -> Runner:
    assert entry.forward is not None
    forward = entry.forward.load()
    graph = entry.backward_graph
    if entry.wrappers is None:
        return forward
    backward = entry.backward and _as_backward(entry.backward.load(), graph.deserialize, report)
    wrapped = autograd_wrappers.wrapped(entry.wrappers, functools.partial(forward), backward, graph)
    return lambda inputs: wrapped(list(inputs))


def _as_backward(run: Runner, graph: Callable[[], fx.GraphModule], report: Reporter) -> Runner:
    untraced: Runner = torch.compiler.disable(keeping_tangents(graph, run, report))
    return untraced


def _for_the_minifier(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """Makes a compiled graph fit for Dynamo's minifier.

    To compare answers, that takes it for a module, and believes a mark that AOTAutograd leaves on it.
    """
    torch_private.unmark_boxed(compiled)
    vars(compiled).update(
        named_parameters=list(module.named_parameters()).copy, named_buffers=list(module.named_buffers()).copy
    )
    return compiled


def _unboxed(runner: Runner) -> Callable[..., Any]:
    return lambda *inputs: runner(inputs)


def _needs_no_wrapper(made: Compiled, facts: Any, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's run-time wrapper, which costs as much as a small kernel, has nothing to do."""
    are_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in inputs)
    return are_plain and made.fresh_results is not None and torch_private.wraps_nothing(facts, made.fresh_results)
