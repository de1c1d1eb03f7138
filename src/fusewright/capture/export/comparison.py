"""Runs a model beside its captured graph, where tracing alone cannot tell whether the graph is right."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright.capture.export.attributes import Attributes
from fusewright.capture.export.export import as_inference
from fusewright.program.interpreter import GraphInterpreter
from fusewright.program.model import Model
from fusewright.program.signature import TensorSlot
from fusewright.program.trees import tree_of
from fusewright.support.errors import CaptureError


def _copies(values: Sequence[Any]) -> list[Any]:
    return [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in values]


def _same_random_numbers() -> contextlib.AbstractContextManager[None]:
    """Puts the generators back afterwards. To read those of CUDA would start it, so only if it has started."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return torch.random.fork_rng(devices, device_type="cuda")


def agreement(model: Model, source: Callable[..., Any], calls: Sequence[Sequence[Any]], by_position: int) -> list[bool]:
    """Whether results and updated arguments agree, in each of a series of calls until the source refuses one."""
    expected: list[list[Any]] = []
    written = _written_arguments(model)
    with as_inference(), Attributes(source).preserved(), _same_random_numbers(), contextlib.suppress(Exception):
        for leaves in map(_copies, calls):
            remaining, results = iter(leaves), list[Any]()
            named = [(name, tree.unflatten(remaining)) for name, tree in model.signature.parameters.items()]
            tree_of(source(*(value for _, value in named[:by_position]), **dict(named[by_position:])), results)
            expected.append(_copies([*results, *(leaves[at] for at in written)]))
    with as_inference(), _same_random_numbers():
        weights = _own_weights(model)
        return [
            _gives(model, [*_copies(each), *weights], results) for each, results in zip(calls, expected, strict=False)
        ]


def graph_accepts(model: Model, leaves: Sequence[Any]) -> bool:
    with as_inference(), _same_random_numbers(), contextlib.suppress(Exception):
        GraphInterpreter().run(model.cases[0].graph, *_copies(leaves), *_own_weights(model))
        return True
    return False


def _written_arguments(model: Model) -> list[int]:
    nodes = zip(model.signature.slots, model.cases[0].graph.graph.find_nodes(op="placeholder"), strict=False)
    return [
        at
        for at, (slot, node) in enumerate(nodes)
        if isinstance(slot, TensorSlot) and model.cases[0].aliases.may_be_written(node)
    ]


def _own_weights(model: Model) -> list[torch.Tensor]:
    nodes = model.cases[0].graph.graph.find_nodes(op="placeholder")[len(model.signature.slots) :]
    # Batch norm writes its buffers without saying so, so only a borrowed parameter is spared its copy.
    spared = model.weights.borrowed - {
        name for name, node in zip(model.inputs, nodes, strict=True) if model.cases[0].aliases.may_be_written(node)
    }
    return [model.weights[name] if name in spared else model.weights[name].clone() for name in model.inputs]


def _gives(model: Model, inputs: Sequence[Any], expected: Sequence[Any]) -> bool:
    try:
        results = [
            *GraphInterpreter().run(model.cases[0].graph, *inputs),
            *(inputs[at] for at in _written_arguments(model)),
        ]
        for found, wanted in zip(results, expected, strict=True):
            if not isinstance(wanted, str) or found != wanted:
                torch.testing.assert_close(found, wanted, equal_nan=True)
    except Exception:
        return False
    return True


def _varied(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor) or leaf.dtype == torch.bool:
        return leaf
    if leaf.is_floating_point() or leaf.is_complex():
        return 1 - leaf.detach()
    # Only on the CPU can a process go on after an index that is out of range.
    return (leaf - 1).abs() if leaf.is_cpu else leaf // 2


def check_later_calls(
    model: Model, source: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], lost: Sequence[str]
) -> None:
    """Most changes to attributes are harmless, such as a table made at the first call. Others are state."""
    example = model.signature.flatten(args, kwargs)
    calls = [example, example, list(map(_varied, example)), example]
    wrong = [
        leaves for leaves, agrees in zip(calls, agreement(model, source, calls, len(args)), strict=False) if not agrees
    ]
    # If they differ in a first call too, the model takes another path when traced, which says nothing of its state.
    if wrong and agreement(model, source, wrong[:1], len(args)) == [True]:
        raise CaptureError(
            f"cannot capture the model: it changes {', '.join(lost[:4])}, and later calls depend on that. Keep state "
            "in tensors of a fixed shape and dtype that exist before compile (register_buffer), or pass it in and "
            "return it"
        )
