"""The `torch.compile` backend: Dynamo's graph goes through AOTAutograd, and its ATen graphs through the pipeline."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright import pipeline, torch_private
from fusewright.frontend.aliases import view_inputs_directly
from fusewright.frontend.caches import tie_equal_sizes
from fusewright.frontend.decompositions import decompositions
from fusewright.frontend.overlap import mutation_overlaps, traced_apart
from fusewright.frontend.saving import partition
from fusewright.frontend.unfold import writes_through_unfold
from fusewright.host.ir import returns_only_fresh_static_tensors
from fusewright.options import parse_options
from fusewright.runtime.frozen import Runner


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


def capture(module: fx.GraphModule, example_inputs: Sequence[Any], compile_aten: GraphCompiler) -> Callable[..., Any]:
    """A callable for a Dynamo graph, whose forward and backward ATen graphs `compile_aten` compiles."""
    if any(isinstance(each, list | tuple | dict) for each in example_inputs):
        flattened: Callable[..., Any] = torch_private.flatten_graph_inputs(
            module, example_inputs, lambda flat, inputs: capture(flat, inputs, compile_aten)
        )
        return flattened
    if writes_through_unfold(module):
        warnings.warn(
            "a graph that writes through Tensor.unfold runs unfused, because tracing gets it wrong", stacklevel=1
        )
        return module.forward
    tie_equal_sizes(module, example_inputs)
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
        made = compile_aten(graph, True, weights if is_inference and same_inputs else None)
        if same_inputs and _needs_no_wrapper(made, facts, example_inputs):
            standalone.append(made.run)
        return _boxed(made.run)

    def backward(graph: fx.GraphModule, _: Sequence[Any]) -> Runner:
        run = torch.compiler.disable(compile_aten)(graph, False, None).run
        return _boxed(torch.compiler.disable(lambda inputs: run(inputs)))

    compiled: Callable[..., Any] = torch_private.aot_module_simplified(
        module,
        traced_apart(module, example_inputs),
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=functools.partial(forward, is_inference=True),
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    if standalone:
        return _for_the_minifier(_unboxed(standalone[0]), module)
    return _for_the_minifier(_guarded(compiled, module, mutated) if mutated else compiled, module)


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


def _guarded(compiled: Callable[..., Any], unfused: fx.GraphModule, mutated: set[int]) -> Callable[..., Any]:
    return lambda *inputs: (unfused if mutation_overlaps(inputs, mutated) else compiled)(*inputs)


def _needs_no_wrapper(made: Compiled, facts: Any, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's run-time wrapper, which costs as much as a small kernel, has nothing to do."""
    return (
        made.fresh_results == len(facts.output_info)
        and all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in inputs)
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type.name == "non_alias" and not each.requires_grad for each in facts.output_info)
        and facts.grad_enabled_mutation is None
    )
