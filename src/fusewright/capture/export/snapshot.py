"""Takes the weights of a model from its ExportedProgram."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fusewright.capture.export.export import ROOT
from fusewright.capture.passes.overlap import mutation_overlaps
from fusewright.program.aliasing import Aliases
from fusewright.program.signature import TensorSlot, slot_for
from fusewright.program.weights import WeightFacts, Weights, laid_out
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError


def snapshot(
    program: ExportedProgram, kinds: Mapping[fx.Node, Any], is_wrapped: bool
) -> tuple[Weights, dict[fx.Node, str]]:
    """The tensors that the graph uses, with tied ones once, and which one each input is.

    Parameters that the model does not write are borrowed, and the rest are copied. A model that `is_wrapped` was
    exported as the child `ROOT` of another module, which is no part of its own names.
    """
    prefix = f"{ROOT}." if is_wrapped else ""
    held: dict[str, Any] = {
        target.removeprefix(prefix): tensor for target, tensor in (program.state_dict | program.constants).items()
    }
    name_of = {
        node: str(spec.target or node.name).removeprefix(prefix)
        for node, spec in kinds.items()
        if spec.kind is not InputKind.USER_INPUT
    }
    outputs = {spec.target for spec in program.graph_signature.output_specs}
    used = [node for node in name_of if node.users or kinds[node].target in outputs]
    for name in map(name_of.__getitem__, used):
        if (obstacle := _obstacle(held.get(name))) is not None:
            raise CaptureError(f"cannot capture the model: {obstacle.format(name)}")
    plain = {name: held[name] for name in (*name_of.values(), *held) if _obstacle(held.get(name)) is None}
    first_names: dict[object, str] = {}
    weight_of = {node: first_names.setdefault(_identity(plain[name_of[node]]), name_of[node]) for node in used}
    tensors = {name: plain[name] for name in weight_of.values()}
    slots = {name: slot_for(tensor, tensor.shape) for name, tensor in tensors.items()}

    aliases = Aliases(program.graph_module)
    parameters = {name for node, name in weight_of.items() if kinds[node].kind is InputKind.PARAMETER}
    # Export gives this name to whatever a function closes over, be it a table or a parameter.
    closed_over = {name for node, name in weight_of.items() if "lifted_tensor_" in name_of[node]}
    written = {
        name for node, name in weight_of.items() if kinds[node].target in outputs or aliases.may_be_written(node)
    }
    borrowed = {name: tensors[name].detach for name in parameters - written}
    copies = {name: _copy(tensor, slots[name], name) for name, tensor in tensors.items() if name not in borrowed}
    tied = _tied_names(plain, first_names)
    keys = [target.removeprefix(prefix) for target in program.state_dict]
    facts = WeightFacts(
        keys=[*keys, *_views_of_state(plain, keys, tensors, tied)],
        tied=tied,
        overlapping=_sharing_memory(tensors),
        tables=sorted(slots.keys() - parameters - closed_over),
    )
    return Weights(slots, copies, facts, borrowed), weight_of


def through_hooks(facts: WeightFacts, module: torch.nn.Module) -> WeightFacts:
    """The facts as they are once the module's hooks have had their say. Export reads its tensors without those."""
    hooks = torch_private.state_dict_hooks(module)
    if not hooks.on_saving and not hooks.after_loading:
        return facts
    held = {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
    stored: dict[object, list[str]] = {}
    for key, tensor in module.state_dict().items():
        if _obstacle(tensor) is None:
            stored.setdefault(_identity(tensor), []).append(key)
    own = {name: tensor for name, tensor in held.items() if name in (facts.keys or ()) and _obstacle(tensor) is None}
    keys_of = {name: stored.get(_identity(tensor), []) for name, tensor in own.items()}
    # A hook that runs after loading may clear or fill any tensor that the state dict does not have.
    changed = [name for name, keys in keys_of.items() if not keys]
    changed += [name for name in facts.tables if hooks.after_loading and name not in own]
    renamed = {name: keys for name, keys in keys_of.items() if keys and name not in keys}
    keys = [key for name in facts.keys or () for key in renamed.get(name, [name])]
    tied = {name: [*facts.all_names(name), *keys] for name, keys in renamed.items()}
    return replace(facts, keys=keys, tied={**facts.tied, **tied}, set_by_hooks=changed)


def _tied_names(tensors: Mapping[str, torch.Tensor], first_names: Mapping[object, str]) -> dict[str, list[str]]:
    """All the names of each weight that has several."""
    names: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if (first := first_names.get(_identity(tensor))) is not None:
            names.setdefault(first, []).append(name)
    return {first: own for first, own in names.items() if len(own) > 1}


def _views_of_state(
    tensors: Mapping[str, torch.Tensor], keys: Sequence[str], weights: Iterable[str], tied: Mapping[str, Sequence[str]]
) -> list[str]:
    """The weights that are in no state dict, but change when the model loads one. A program must be given them too."""
    in_state = set(keys)
    storages = {torch_private.storage_of(tensors[name]) for name in in_state & tensors.keys()}
    return [
        name
        for name in weights
        if in_state.isdisjoint(tied.get(name, [name])) and torch_private.storage_of(tensors[name]) in storages
    ]


def _obstacle(tensor: object) -> str | None:
    """Why a value cannot be a weight, with a gap for its name."""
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
