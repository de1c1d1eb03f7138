"""The `torch.compile` backend: Dynamo's graph goes through AOTAutograd, and its ATen graphs through the pipeline."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright import pipeline
from fusewright.capture.dynamo.batched import admitting_batched_gradients
from fusewright.capture.dynamo.saving import partition
from fusewright.capture.passes.aliases import view_inputs_directly
from fusewright.capture.passes.caches import tie_equal_sizes
from fusewright.capture.passes.decompositions import decompositions
from fusewright.capture.passes.encoder_padding import has_padded_encoder, warn_of_padding
from fusewright.capture.passes.opaque import hide_ragged_sizes
from fusewright.capture.passes.overlap import mutation_overlaps, traced_apart
from fusewright.capture.passes.tracing import tracing_as_eager
from fusewright.capture.passes.unfold import writes_through_unfold
from fusewright.capture.passes.unfused import Reporter, first_jagged, keeping_tangents, log_unfused, unfused
from fusewright.host.ir import returns_only_fresh_static_tensors
from fusewright.ir.origin import Origin
from fusewright.lowering.graph import origin_of
from fusewright.runtime.frozen import Runner
from fusewright.support import torch_private
from fusewright.support.options import parse_options


class Compiled(NamedTuple):
    """An ATen graph, ready to run. `fresh_results` counts its results if all are new tensors of fixed sizes."""

    run: Runner
    fresh_results: int | None = None


# Takes an ATen graph, whether it runs forward, and for an inference graph the positions of its weights.
GraphCompiler = Callable[[fx.GraphModule, bool, list[int] | None], Compiled]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    chosen, target = parse_options(mode, options), pipeline.find_target()
    if has_padded_encoder(module):
        warn_of_padding(stacklevel=1)
    autotunes = (mode or "").startswith("max-autotune")

    def compile_aten(graph: fx.GraphModule, is_forward: bool, weights: list[int] | None) -> Compiled:
        frozen = weights if chosen.freeze else None
        compilation = pipeline.compile_graph(
            graph, target, frozen, narrow_weights=chosen.narrow_weights, owns_inputs=not is_forward
        )
        host = compilation.host
        # Dynamo guards the layout of a forward graph's inputs. Nothing guards those of a backward graph.
        run = pipeline.load(compilation, trusts_layouts=is_forward, autotunes=autotunes)
        return Compiled(run, len(host.outputs) if returns_only_fresh_static_tensors(host) else None)

    return capture(module, example_inputs, compile_aten)


def capture(
    module: fx.GraphModule, example_inputs: Sequence[Any], compile_aten: GraphCompiler, report: Reporter = log_unfused
) -> Callable[..., Any]:
    """A callable for a Dynamo graph, whose forward and backward ATen graphs `compile_aten` compiles."""
    if torch_private.TracingContext.try_get() is not None:
        # Dynamo does not look for tangents. None exists outside a dual level, and its guard on that costs least.
        torch_private.guard_dual_level()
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
    compile_whole = functools.partial(_through_autograd, module, module, example_inputs, report=report)
    if (jagged := first_jagged(module)) is None:
        return _for_the_minifier(compile_whole(compile_aten), module)
    traced: list[bool] = []

    def compile_traced(graph: fx.GraphModule, is_forward: bool, weights: list[int] | None) -> Compiled:
        traced.append(True)
        return compile_aten(graph, is_forward, weights)

    try:
        return _for_the_minifier(compile_whole(compile_traced), module)
    except Exception as error:
        # Many ops on jagged tensors lack a derivative that can be traced. Eager minds only if backward runs.
        if traced or isinstance(error, torch_private.TorchDynamoException):
            raise
        report(origin_of(jagged), f"PyTorch cannot trace its jagged tensors ({error}), so its whole graph runs unfused")
        return module.forward


def _through_autograd(
    module: fx.GraphModule, flat: Any, example_inputs: Sequence[Any], compile_aten: GraphCompiler, report: Reporter
) -> Callable[..., Any]:
    """`flat` is the module itself, or a wrapper that takes the items of its lists."""
    is_boxed = isinstance(flat, torch_private.GmWrapper)
    mutated: set[int] = set()
    standalone: list[Runner] = []

    def forward(graph: fx.GraphModule, inputs: Sequence[Any], *, is_inference: bool = False) -> Runner:
        context = torch_private.TracingContext.try_get()
        facts = context and context.fw_metadata
        if facts is not None:
            view_inputs_directly(graph.graph, facts)
            # Backward overwrites no saved tensor. AOTAutograd refuses `retain_graph` while it thinks otherwise.
            (facts.bw_donated_idxs or []).clear()
        lined_up = facts is not None and len(facts.input_info) == len(example_inputs)
        mutated.update(at for at in range(len(example_inputs)) if not lined_up or facts.input_info[at].mutates_data)
        # Tensor subclasses and effect tokens change the list of inputs.
        same_inputs = lined_up and len(inputs) == len(example_inputs)
        weights = [at for at in _weights(module, example_inputs) if at not in mutated]
        hide_ragged_sizes(graph.graph)
        made = compile_aten(graph, True, weights if is_inference and same_inputs and not is_boxed else None)
        if same_inputs and _needs_no_wrapper(made, facts, example_inputs):
            standalone.append(made.run)
        return _boxed(made.run)

    def backward(graph: fx.GraphModule, _: Sequence[Any]) -> Runner:
        hide_ragged_sizes(graph.graph)
        run = compile_aten(graph, False, None).run
        return _boxed(torch.compiler.disable(keeping_tangents(graph, run, report)))

    with tracing_as_eager(), admitting_batched_gradients(report):
        compiled: Callable[..., Any] = torch_private.aot_module_simplified(
            flat,
            traced_apart(module, example_inputs),
            fw_compiler=forward,
            bw_compiler=torch.compiler.disable(backward),
            inference_compiler=functools.partial(forward, is_inference=True),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
    if standalone:
        return standalone[0] if is_boxed else _unboxed(standalone[0])
    if not mutated:
        return compiled
    if is_boxed:
        return lambda inputs: flat(*inputs) if mutation_overlaps(inputs, mutated) else compiled(inputs)
    return lambda *inputs: (flat if mutation_overlaps(inputs, mutated) else compiled)(*inputs)


def _for_the_minifier(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """To compare answers it takes a compiled graph for a module, and believes a mark that AOTAutograd leaves on it."""
    vars(compiled).pop("_boxed_call", None)
    vars(compiled).update(
        named_parameters=list(module.named_parameters()).copy, named_buffers=list(module.named_buffers()).copy
    )
    return compiled


def _weights(module: fx.GraphModule, inputs: Sequence[Any]) -> list[int]:
    """The positions of the inputs that are parameters or a module's buffers."""
    nodes = module.graph.find_nodes(op="placeholder")
    return [
        at
        for at, (node, each) in enumerate(zip(nodes, inputs, strict=False))
        if type(each) is torch.nn.Parameter or (type(each) is torch.Tensor and _is_module_buffer(node))
    ]


def _is_module_buffer(placeholder: fx.Node) -> bool:
    """Asks where Dynamo found it, since its name cannot tell `kv._buffers["a"]` from `kv_buffers["a"]`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return getattr(getattr(source, "base", None), "member", None) == "_buffers"


def _boxed(runner: Runner) -> Runner:
    marked = functools.partial(runner)  # a builtin takes no attributes
    torch_private.mark_boxed(marked)
    return marked


def _unboxed(runner: Runner) -> Callable[..., Any]:
    return lambda *inputs: runner(inputs)


def _needs_no_wrapper(made: Compiled, facts: Any, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's run-time wrapper, which costs as much as a small kernel, has nothing to do."""
    return (
        made.fresh_results == len(facts.output_info)
        and all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in inputs)
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type.name == "non_alias" and not each.requires_grad for each in facts.output_info)
        and facts.grad_enabled_mutation is None
    )
