"""Turns a module, a function or an ExportedProgram into a Model."""

import inspect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fusewright.capture.export.bare_graph import bare_graph, inside_autocast
from fusewright.capture.export.cases import trace_cases
from fusewright.capture.export.export import Request, Trace, export, plain_program, present_autocast, signature_of
from fusewright.capture.export.failures import ASKS_ABOUT_DATA, capture_error
from fusewright.capture.export.observed.contiguity import binding_layout_reads
from fusewright.capture.export.observed.early_exits import check_early_exits
from fusewright.capture.export.observed.emptiness import AnsweringWatcher
from fusewright.capture.export.observed.later_calls import check_later_calls, check_random_draws, check_set_up
from fusewright.capture.export.observed.orders import KEYWORDS, Path, ordered_mappings
from fusewright.capture.export.observed.ranks import settle_ranks_from_data
from fusewright.capture.export.snapshot import snapshot, through_hooks
from fusewright.capture.export.symbols import arguments_of, exported_conditions, read_slots
from fusewright.program.model import Case, Model
from fusewright.program.signature import Signature
from fusewright.program.sizes import Condition
from fusewright.program.trees import Tree, tree_of_spec
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError
from fusewright.support.precision import Precision

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def capture(source: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> Model:
    """Traces a model. The result borrows the source's parameters, until a program is bound to it."""
    if isinstance(source, ExportedProgram):
        if dynamic_shapes is not None:
            raise CaptureError("an ExportedProgram already has its dynamic shapes; give them to torch.export.export")
        return _from_exported(source)
    if not callable(source):
        raise TypeError(f"compile takes a module, a function or an ExportedProgram, not {type(source).__name__}")
    if isinstance(source, torch.jit.ScriptModule):
        raise CaptureError("cannot capture a TorchScript module; pass the nn.Module that it was made from")
    request = Request(torch_private.without_compile(source), args, kwargs, dynamic_shapes, present_autocast())
    return _from_python(request)


def _from_exported(source: ExportedProgram) -> Model:
    """A model with no Python to ask, which does what its own `module()` does."""
    program = plain_program(source)
    if program.graph_signature.input_tokens:  # decomposing threads these through the ops that have effects
        program = torch_private.remove_effect_tokens(program)
    names = source.module_call_graph[0].signature.forward_arg_names or ()
    signature, order = _signature(program, tree_of_spec(source.call_spec.out_spec), names, is_exact=False)
    conditions = exported_conditions(program, signature.parameters, signature.slots, signature.dimensions)
    model = _model(replace(signature, conditions=conditions), order, {program: []}, is_wrapped=False)
    if autocast := present_autocast():
        model = replace(model, cases=[Case.of(inside_autocast(model.cases[0].graph, autocast))])
    return model


def _from_python(request: Request) -> Model:
    declared = signature_of(request.model)
    try:
        declared.bind(*request.args, **request.kwargs)
    except TypeError as error:
        raise TypeError(f"the example arguments do not fit the model: {error}") from None
    names = [name for name, each in declared.parameters.items() if each.kind in _POSITIONAL]
    rest = next((name for name, each in declared.parameters.items() if each.kind is each.VAR_POSITIONAL), "args")
    names += [f"{rest}[{number}]" for number in range(len(request.args) - len(names))]

    first = _first_trace(request)
    if first.findings.set_up:
        check_set_up(first)
    signature, order = _signature(first.program, first.findings.results, names, is_exact=first.request.is_exact)
    signature, cases = trace_cases(first, signature, order)

    traces = [trace for case in cases for trace in case.traces]
    ordered: dict[Path, list[Any]] = {}
    checked: set[str] = set()
    for trace in traces:
        check_early_exits(trace)
        if trace.findings.drew_random_numbers:
            check_random_draws(trace)
        if not checked.issuperset(trace.findings.lost):
            check_later_calls(trace)
            checked.update(trace.findings.lost)
        ordered |= ordered_mappings(trace)
    for case in cases:
        settle_ranks_from_data(case.traces)
    reads = (replace(read, leaf=order.index(read.leaf)) for trace in traces for read in binding_layout_reads(trace))
    signature = replace(
        signature,
        parameters=_parameters(first.program, names, ordered)[0],
        declared=declared,
        layout_reads=list(dict.fromkeys(reads)),
        ordered_keywords=ordered.get(KEYWORDS, []),
    )
    model = _model(signature, order, {case.traces[0].program: case.conditions for case in cases}, is_wrapped=True)
    if request.module is not None:
        model.weights.facts = through_hooks(model.weights.facts, request.module)
    return model


def _first_trace(request: Request) -> Trace:
    """Some models can be exported only in PyTorch's usual way, which overlooks branches on whether a size is 1.

    Only one that asks about a size from data is given answers, since listening for that slows tracing.
    """
    try:
        return export(request)
    except CaptureError:
        raise
    except Exception as error:
        if ASKS_ABOUT_DATA in str(error) and request.watcher is not AnsweringWatcher:
            request = replace(request, watcher=AnsweringWatcher)
        elif request.dynamic_shapes is not None and request.is_exact:
            request = replace(request, is_exact=False)
        else:
            raise capture_error(error) from error
    return _first_trace(request)


def _marked(tree: Tree, ordered: Collection[Path], path: Path = ()) -> Tree:
    children = [_marked(child, ordered, (*path, at)) for at, child in enumerate(tree.children)]
    return replace(tree, children=children, is_ordered=path in ordered)


def _parameters(
    program: ExportedProgram, names: Sequence[str], ordered: Collection[Path]
) -> tuple[dict[str, Tree], int, list[int]]:
    """Each parameter's tree, how many may come by position, and for each leaf its position in the example call.

    `names` are those of the model's positional parameters.
    """
    positional, named = _marked(tree_of_spec(program.call_spec.in_spec), ordered).children
    parameters = {
        names[number] if number < len(names) else f"args[{number}]": tree
        for number, tree in enumerate(positional.children)
    }
    by_name = dict(zip(named.keys, named.children, strict=True))
    positions = itertools.count()
    leaves = {name: [next(positions) for _ in tree.paths("")] for name, tree in (parameters | by_name).items()}
    # A keyword argument may also come by position, where the function itself allows that.
    for name in names[len(parameters) :]:
        if name not in by_name:
            break
        parameters[name] = by_name.pop(name)
    order = [position for name in parameters | by_name for position in leaves[name]]
    return parameters | by_name, len(parameters), order


def _signature(
    program: ExportedProgram, results: Tree, names: Sequence[str], *, is_exact: bool
) -> tuple[Signature, list[int]]:
    """One with no conditions, and for each of its leaves the position in the example call."""
    parameters, positional, order = _parameters(program, names, ())
    arguments = arguments_of(program)
    slots, dimensions, dim_names = read_slots(program, [arguments[at] for at in order], is_exact=is_exact)
    return Signature(parameters, positional, slots, dimensions, [], results).with_dim_names(dim_names), order


def _model(
    signature: Signature,
    order: Sequence[int],
    programs: Mapping[ExportedProgram, Sequence[Condition]],
    *,
    is_wrapped: bool,
) -> Model:
    """Joins the cases' `programs`, each given with its conditions. `is_wrapped` is as for `snapshot`."""
    first = next(iter(programs))
    weights, weight_of = snapshot(first, _inputs_of_all(list(programs)), is_wrapped)
    cases = []
    for program, conditions in programs.items():
        arguments = arguments_of(program)
        graph = bare_graph(program, [arguments[at] for at in order], list(weights.slots), weight_of)
        cases.append(Case.of(graph, conditions))
    return Model(signature, weights, cases, precision=Precision.in_force()).with_layouts_read_by_ops()


def _inputs_of_all(programs: Sequence[ExportedProgram]) -> dict[fx.Node, Any]:
    """What each input of each program is. The first is given the constants of the others."""
    constants = programs[0].constants
    kinds = {}
    for number, program in enumerate(programs):
        for node, spec in zip(
            program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
        ):
            kinds[node] = spec
            if spec.target in program.constants:
                constant = program.constants[spec.target]
                # Each trace numbers the tensors that have no name by itself.
                if constants.setdefault(spec.target, constant) is not constant and "lifted_tensor_" in spec.target:
                    kinds[node] = replace(spec, target=f"{spec.target}_{number}")
                    constants[kinds[node].target] = constant
    return kinds
