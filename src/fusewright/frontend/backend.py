"""The `torch.compile` backend: Dynamo's graph goes through AOTAutograd, and its ATen graphs through the pipeline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright import pipeline, torch_private
from fusewright.cpu.target import find_target
from fusewright.errors import OptionError
from fusewright.frontend.decompositions import decompositions
from fusewright.frontend.overlap import mutation_overlaps, traced_apart
from fusewright.host.interpreter import Interpreter
from fusewright.host.ir import CallAten, View

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
OPTIONS = ("freeze",)

Runner = Callable[[list[Any]], Any]
GraphCompiler = Callable[[fx.GraphModule, bool], Runner]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}; the known ones are {', '.join(MODES)}")
    for name, value in (options or {}).items():
        if name not in OPTIONS:
            raise OptionError(f"unknown option {name!r}; the known ones are {', '.join(OPTIONS)}")
        if not isinstance(value, bool):
            raise OptionError(f"the option {name!r} takes True or False, not {value!r}")
    target = find_target()

    def compile_aten(graph: fx.GraphModule, is_forward: bool) -> Runner:
        # Dynamo guards the layout of a forward graph's inputs. Nothing guards those of a backward graph.
        return pipeline.load(pipeline.compile_graph(graph, target), trusts_layouts=is_forward)

    return capture(module, example_inputs, compile_aten)


def capture(module: fx.GraphModule, example_inputs: Sequence[Any], compile_aten: GraphCompiler) -> Callable[..., Any]:
    """A callable for a Dynamo graph, whose forward and backward ATen graphs `compile_aten` compiles."""
    if any(isinstance(each, list | tuple | dict) for each in example_inputs):
        flattened: Callable[..., Any] = torch_private.flatten_graph_inputs(
            module, example_inputs, lambda flat, inputs: capture(flat, inputs, compile_aten)
        )
        return flattened
    mutated: set[int] = set()
    standalone: list[Runner] = []

    def forward(graph: fx.GraphModule, inputs: Sequence[Any]) -> Runner:
        runner = compile_aten(graph, True)
        context = torch_private.TracingContext.try_get()
        facts = context and context.fw_metadata
        lined_up = facts is not None and len(facts.input_info) == len(example_inputs)
        if not lined_up:
            mutated.update(range(len(example_inputs)))
        else:
            mutated.update(number for number, each in enumerate(facts.input_info) if each.mutates_data)
            if len(inputs) == len(example_inputs) and _needs_no_wrapper(runner, facts, example_inputs):
                standalone.append(runner)
        torch_private.mark_boxed(runner)
        return runner

    def backward(graph: fx.GraphModule, _: Sequence[Any]) -> Runner:
        runner: Runner = torch.compiler.disable(torch.compiler.disable(compile_aten)(graph, False).__call__)
        torch_private.mark_boxed(runner)
        return runner

    compiled: Callable[..., Any] = torch_private.aot_module_simplified(
        module,
        traced_apart(module, example_inputs),
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=torch_private.min_cut_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    if standalone:
        return _unboxed(standalone[0])
    return _guarded(compiled, module, mutated) if mutated else compiled


def _unboxed(runner: Runner) -> Callable[..., Any]:
    return lambda *inputs: runner(inputs)  # type: ignore[arg-type]


def _guarded(compiled: Callable[..., Any], unfused: fx.GraphModule, mutated: set[int]) -> Callable[..., Any]:
    return lambda *inputs: (unfused if mutation_overlaps(inputs, mutated) else compiled)(*inputs)


def _needs_no_wrapper(runner: Runner, facts: Any, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's run-time wrapper, which costs as much as a small kernel, has nothing to do."""
    return (
        isinstance(runner, Interpreter)
        and not runner.program.bindings
        and not any(isinstance(each, CallAten | View) for each in runner.program.instructions)
        and len(runner.program.outputs) == len(facts.output_info)
        and all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in inputs)
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type.name == "non_alias" and not each.requires_grad for each in facts.output_info)
        and facts.grad_enabled_mutation is None
    )
