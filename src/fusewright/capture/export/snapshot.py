"""Takes the weights of a model from its ExportedProgram."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fusewright.capture.export.export import ROOT
from fusewright.capture.passes.overlap import mutation_overlaps
from fusewright.program.signature import TensorSlot, slot_for
from fusewright.program.weights import Weights, laid_out
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError


def snapshot(
    program: ExportedProgram, kinds: Mapping[fx.Node, Any], borrows: bool
) -> tuple[Weights, dict[fx.Node, str]]:
    """Copies of the tensors that the graph uses, with tied ones once, and which one each input is."""
    held: dict[Any, Any] = program.state_dict | program.constants
    names, weight_of = dict[object, str](), {}
    slots: dict[str, TensorSlot] = {}
    tensors: dict[str, torch.Tensor] = {}
    identities: dict[str, object] = {}
    borrowed: set[str] = set()
    written = {spec.target for spec in program.graph_signature.output_specs}
    for node, spec in kinds.items():
        tensor, name = held.get(spec.target), str(spec.target).removeprefix(f"{ROOT}.")
        # An ExportedProgram may hold both `model.weight` and `weight`.
        name = str(spec.target) if name in held else name
        if spec.kind is InputKind.USER_INPUT or not (node.users or spec.target in written):
            if isinstance(tensor, torch.Tensor) and _obstacle(tensor) is None:
                identities[name] = _identity(tensor)
            continue
        if (obstacle := _obstacle(tensor)) is not None:
            raise CaptureError(f"cannot capture the model: {obstacle.format(name or node.name)}")
        assert isinstance(tensor, torch.Tensor)
        identities[name] = _identity(tensor)
        weight_of[node] = names.setdefault(identities[name], name)
        if weight_of[node] == name:
            slots[name] = slot = slot_for(tensor, tensor.shape)
            if borrows and spec.kind is InputKind.PARAMETER and tensor.stride() == slot.strides(tensor.shape):
                borrowed.add(name)
            tensors[name] = tensor.detach() if name in borrowed else _copy(tensor, slot, name)
    overlapping = _sharing_memory({name: held[kinds[node].target] for node, name in weight_of.items()})
    tied: dict[str, list[str]] = {}
    for name, identity in identities.items():
        if identity in names:
            tied.setdefault(names[identity], []).append(name)
    # Export gives this name to whatever a function closes over, be it a table or a parameter.
    learnt = {
        name
        for node, name in weight_of.items()
        if kinds[node].kind is InputKind.PARAMETER or "lifted_tensor_" in kinds[node].target
    }
    return Weights(slots, tensors, overlapping, tied, borrowed, slots.keys() - learnt), weight_of


def _obstacle(tensor: object) -> str | None:
    """With a gap for its name."""
    if not isinstance(tensor, torch.Tensor):
        return "it holds {}, which is not a tensor"
    if tensor.layout != torch.strided or tensor.is_meta or not torch_private.has_own_memory(tensor):
        return "{} is not a strided tensor with data of its own"
    return None


def _identity(tensor: torch.Tensor) -> object:
    layout = tensor.dtype, tensor.shape, tensor.stride()
    return tensor.device, tensor.data_ptr(), *layout, tensor.is_neg(), tensor.is_conj()


def _copy(tensor: torch.Tensor, slot: TensorSlot, name: str) -> torch.Tensor:
    try:
        return laid_out(tensor, slot)
    except NotImplementedError as error:
        raise CaptureError(
            f"cannot capture the model: PyTorch cannot copy {name}, which is {tensor.dtype}; hold it as uint8"
        ) from error


def _sharing_memory(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    by_storage: dict[int, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        by_storage.setdefault(torch_private.storage_id(tensor.untyped_storage()), {})[name] = tensor
    groups = [group for group in by_storage.values() if len(group) > 1]
    return [name for group in groups for at, name in enumerate(group) if mutation_overlaps([*group.values()], [at])]
