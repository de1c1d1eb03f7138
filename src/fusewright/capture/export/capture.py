"""Turns a module, a function or an ExportedProgram into a Model."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fusewright.capture.export.assumptions import warn_of_sizes_from_data, with_checked_assumptions
from fusewright.capture.export.bare_graph import copy_body, with_subgraphs
from fusewright.capture.export.comparison import check_later_calls
from fusewright.capture.export.export import export, signature_of
from fusewright.capture.export.failures import capture_error
from fusewright.capture.export.size_one import with_checked_corners
from fusewright.capture.export.snapshot import snapshot
from fusewright.capture.export.symbols import assumptions_in, read_slots
from fusewright.capture.passes.quantised_elsewhere import as_plain_aten
from fusewright.capture.passes.unfold import writes_through_unfold
from fusewright.capture.passes.unfused import refuse_streams
from fusewright.program.model import Case, Model
from fusewright.program.signature import Signature
from fusewright.program.trees import Tree, tree_of_spec
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def capture(source: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> Model:
    """Traces a model. The result borrows the source's parameters, until a program is bound to it."""
    if isinstance(source, ExportedProgram):
        if dynamic_shapes is not None:
            raise CaptureError("an ExportedProgram already has its dynamic shapes; give them to torch.export.export")
        warn_of_sizes_from_data(assumptions_in(source.graph_module), stacklevel=4)
        names = source.module_call_graph[0].signature.forward_arg_names
        return _model_of(source, tree_of_spec(source.call_spec.out_spec), names or (), is_exact=False, is_wrapped=False)
    if not callable(source):
        raise TypeError(f"compile takes a module, a function or an ExportedProgram, not {type(source).__name__}")
    if isinstance(source, torch.jit.ScriptModule):
        raise CaptureError("cannot capture a TorchScript module; pass the nn.Module that it was made from")
    source = torch_private.without_compile(source)
    signature = signature_of(source)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"the example arguments do not fit the model: {error}") from None
    names = [name for name, each in signature.parameters.items() if each.kind in _POSITIONAL]
    rest = next((name for name, each in signature.parameters.items() if each.kind is each.VAR_POSITIONAL), "args")
    names += [f"{rest}[{number}]" for number in range(len(args) - len(names))]
    # Some models can be exported only in PyTorch's usual way, which overlooks branches on whether a size is 1.
    for tests_size_one in (True, False):
        try:
            program, findings = export(source, args, kwargs, dynamic_shapes, tests_size_one)
        except CaptureError:
            raise
        except Exception as error:
            if dynamic_shapes is None or not tests_size_one:
                raise capture_error(error) from error
        else:
            break
    model = _model_of(program, findings.results, names, is_exact=tests_size_one, is_wrapped=True)
    if findings.lost:
        check_later_calls(model, source, args, kwargs, findings.lost)
    model = with_checked_corners(model, source, args, kwargs, is_exact=tests_size_one)
    # Only the graph shows what the bodies of loops and branches do.
    assumptions = findings.assumptions, list(assumptions_in(program.graph_module))
    warn_of_sizes_from_data(itertools.chain(*assumptions), stacklevel=4)
    return with_checked_assumptions(model, source, args, kwargs, assumptions)


def _model_of(
    program: ExportedProgram, results: Tree, names: Sequence[str], *, is_exact: bool, is_wrapped: bool
) -> Model:
    """`names` are those of the positional parameters."""
    refuse_streams(program.graph_module)
    if writes_through_unfold(program.graph_module):
        raise CaptureError("the model writes through Tensor.unfold, which tracing gets wrong; write through slices")
    program = as_plain_aten(program)
    positional, named = tree_of_spec(program.call_spec.in_spec).children
    parameters = {
        names[number] if number < len(names) else f"args[{number}]": tree
        for number, tree in enumerate(positional.children)
    }
    by_name = dict(zip(named.keys, named.children, strict=True))
    placeholders = program.graph.find_nodes(op="placeholder")
    kinds = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    remaining = iter(node for node, spec in kinds.items() if spec.kind is InputKind.USER_INPUT)
    leaves = {name: [next(remaining) for _ in tree.paths("")] for name, tree in (parameters | by_name).items()}
    # A keyword argument may also come by position, where the function itself allows that.
    for name in names[len(parameters) :]:
        if name not in by_name:
            break
        parameters[name] = by_name.pop(name)
    count, parameters = len(parameters), parameters | by_name
    arguments = [node for name in parameters for node in leaves[name]]
    slots, dimensions, conditions, dim_names = read_slots(program, arguments, parameters, is_exact=is_exact)
    weights, weight_of = snapshot(program, kinds, is_wrapped)
    graph = _bare_graph(program, arguments, weight_of)
    signature = Signature(parameters, count, slots, dimensions, conditions, results).with_dim_names(dim_names)
    return Model(signature, weights, [Case.of(graph)])


def _bare_graph(
    program: ExportedProgram, arguments: Sequence[fx.Node], weight_of: Mapping[fx.Node, str]
) -> fx.GraphModule:
    """The graph with its inputs in the order of a Model, and with its updates, if it returned them, made in place."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"argument{number}") for number, node in enumerate(arguments)}
    weights = {
        name: graph.placeholder(f"weight{number}") for number, name in enumerate(dict.fromkeys(weight_of.values()))
    }
    copies |= {node: weights[name] for node, name in weight_of.items()}
    returned = copy_body(program.graph, graph, copies)
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    by_target = {spec.target or node.name: copies.get(node) for node, spec in inputs}
    results = []
    for value, spec in zip(returned, program.graph_signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind.name.endswith("_MUTATION"):
            graph.call_function(torch.ops.aten.copy_.default, (by_target[spec.target], value))
        else:
            raise CaptureError(f"a program is for inference, but this one has a result of kind {spec.kind.name}")
    graph.output(results)
    return with_subgraphs(graph, program.graph_module)
