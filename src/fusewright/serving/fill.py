"""Runs a call into tensors that the caller owns."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.capture.passes.overlap import mutation_overlaps
from fusewright.ir.algebra.index import evaluate, symbols
from fusewright.ir.buffer import Opaque, Strided
from fusewright.program.signature import check_tensor
from fusewright.program.trees import Tree
from fusewright.runtime.tensors import dimension_of, has_strides, read_dimension
from fusewright.serving.executable import Executable
from fusewright.serving.instance import Instance, plain_inference
from fusewright.support.errors import ArgumentError


def run_into(instance: Instance, outputs: Any, leaves: Sequence[Any]) -> None:
    executable, arguments = instance.prepare(leaves)
    targets, names = _flat_targets(instance.model.signature.results, outputs, executable.results)
    fitting = _check(executable, arguments, targets, names)
    tensors = [each for each in targets if isinstance(each, torch.Tensor)]
    for first, second in _shared_pairs(targets):
        raise ArgumentError(f"{names[first]} and {names[second]} must not share memory")
    # Kernels may read an argument after they have begun to write a result.
    aliases = mutation_overlaps([*tensors, *leaves], range(len(tensors)))
    given = tuple(each if at in fitting and not aliases else None for at, each in enumerate(targets))
    results = instance.run(leaves, executable, arguments, given)
    with plain_inference():
        copies = [
            (name, target, result.clone() if aliases else result)
            for name, target, result, direct in zip(names, targets, results, given, strict=True)
            if isinstance(result, torch.Tensor) and (direct is None or direct.data_ptr() != result.data_ptr())
        ]
    for name, target, result in copies:
        _check_target(name, target, result.dtype, result.shape, result.device)
    with plain_inference():
        for _, target, result in copies:
            target.copy_(result)
    torch.autograd.graph.increment_version(tensors)


def _flat_targets(tree: Tree, outputs: Any, results: Sequence[object]) -> tuple[list[Any], list[str]]:
    """The tensor for each result, and its name. `outputs` nests as the results do, or is a flat sequence."""
    places = [at for at, each in enumerate(results) if isinstance(each, Strided | Opaque)]
    flat = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    targets: list[Any] = []
    names = list(tree.paths("outputs"))
    if isinstance(flat, list | tuple) and all(isinstance(each, torch.Tensor) for each in flat):
        if len(flat) == len(places):
            by_place = dict(zip(places, flat, strict=True))
            return [by_place.get(at) for at in range(len(results))], names
        if len(flat) != len(results):
            raise ArgumentError(f"outputs must hold {len(places)} tensors, one for each result, but got {len(flat)}")
    tree.flatten(outputs, "outputs", targets)
    return [each if at in places else None for at, each in enumerate(targets)], names


def _check(executable: Executable, arguments: Sequence[Any], targets: Sequence[Any], names: Sequence[str]) -> set[int]:
    """Checks what is known before the call, and finds the targets that kernels can write straight into."""
    host = executable.plan.host
    fitting = set()
    known = {}
    for binding in host.bindings:
        source = arguments[executable.arguments.index(binding.value)]
        known[binding.symbol] = source if isinstance(source, int) else read_dimension(source, dimension_of(binding))
    for at, (name, target, result) in enumerate(zip(names, targets, executable.results, strict=True)):
        if isinstance(result, Strided):
            sizes = [evaluate(size, known) if symbols(size) <= known.keys() else None for size in result.sizes]
            _check_target(name, target, result.dtype, sizes, result.buffer.device)
            if at in executable.filled and None not in sizes and not target.is_neg():
                if has_strides(target, tuple(evaluate(stride, known) for stride in result.strides)):
                    fitting.add(at)
    return fitting


def _check_target(
    name: str, target: Any, dtype: torch.dtype, sizes: Sequence[int | None], device: torch.device
) -> None:
    check_tensor(name, target, dtype, len(sizes), device)
    if any(size not in (None, found) for size, found in zip(sizes, target.shape, strict=True)):
        shape = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ArgumentError(f"{name} must have shape [{shape}], but got {list(target.shape)}")
    if target.numel() and any(
        size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)
    ):
        raise ArgumentError(f"{name} must have memory for each element, but got an expanded tensor")
    if target.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{name} must not require gradients, since writing into it records none")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError(f"{name} is an inference tensor, which can be written only in inference mode")


def _shared_pairs(targets: Sequence[Any]) -> list[tuple[int, int]]:
    """Tensors with gaps, such as columns of one matrix, may interleave, so those count only if they start together."""
    if not mutation_overlaps(targets, range(len(targets))):
        return []
    tensors = [(at, each) for at, each in enumerate(targets) if isinstance(each, torch.Tensor) and each.numel()]
    return [
        (first, second)
        for first, one in tensors
        for second, other in tensors
        if first < second and mutation_overlaps([one, other], [0])
        if one.data_ptr() == other.data_ptr() or (one.is_contiguous() and other.is_contiguous())
    ]
