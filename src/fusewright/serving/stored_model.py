"""The members of an archive that hold its model: `graph.json` and the shards of weights."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping

import safetensors.torch
import torch

from fusewright.serving import graph_json
from fusewright.serving.container import Reader, Writer
from fusewright.serving.model import Model
from fusewright.serving.signature import TensorSlot
from fusewright.serving.weights import Weights, laid_out

_GRAPH = "graph.json"
# Weights pass through memory a shard at a time.
_SHARD_BYTES = 4 << 20


def write_model(writer: Writer, model: Model) -> None:
    writer.add_json(_GRAPH, graph_json.write_model(model))
    shards = list[str]()
    for shard in _shards(model.weights):
        shards.append(f"weights/{len(shards):04}.safetensors")
        writer.add(shards[-1], safetensors.torch.save(shard))
    writer.facts["weights"] = shards


def read_model(reader: Reader) -> Model:
    with reader.decoding("its manifest"):
        shards = reader.manifest["weights"]
    text = reader.read(_GRAPH)
    with reader.decoding(_GRAPH):
        data = json.loads(text)
        signature, slots = graph_json.read_signature(data), graph_json.read_weight_slots(data)
    with reader.decoding("its weights"), torch.inference_mode(False):
        weights = Weights(slots, _read_weights(reader, shards, slots))
    return Model(signature, weights, functools.partial(_read_graph, text))


@contextlib.contextmanager
def compiling(reader: Reader, model: Model) -> Iterator[None]:
    """Surrounds the compiling of a model that `reader` gave, so that a fault in its graph is laid to the archive."""
    with reader.decoding(_GRAPH):
        _ = model.graph
    yield


def _stored_form(tensor: torch.Tensor, slot: TensorSlot) -> torch.Tensor:
    """Safetensors has no strides, nor every complex type."""
    in_order = tensor.permute(*slot.order) if slot.order else tensor
    return (torch.view_as_real(in_order) if tensor.is_complex() else in_order).contiguous().cpu()


def _shards(weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    """The largest come first, so that the copy that reading one makes is gone before the rest arrive."""
    shard: dict[str, torch.Tensor] = {}
    for name, slot in sorted(weights.slots.items(), key=lambda item: -torch.Size(map(int, item[1].sizes)).numel()):
        shard[name] = _stored_form(weights[name], slot)
        if sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _read_graph(text: bytes) -> torch.fx.GraphModule:
    return graph_json.read_graph(json.loads(text)["graph"])


def _read_weights(reader: Reader, shards: list[str], slots: Mapping[str, TensorSlot]) -> dict[str, torch.Tensor]:
    tensors = {}
    for shard in shards:
        for name, stored in safetensors.torch.load(reader.read(shard)).items():
            slot = slots[name]
            in_order = torch.view_as_complex(stored) if slot.dtype.is_complex else stored
            tensor = in_order.permute(*map(slot.order.index, range(len(slot.order)))) if slot.order else in_order
            if (tensor.dtype, list(tensor.shape)) != (slot.dtype, list(slot.sizes)):
                raise ValueError(f"{name} is {tensor.dtype}{list(tensor.shape)}, not {slot}")
            tensors[name] = laid_out(tensor, slot)
    if missing := slots.keys() - tensors.keys():
        raise ValueError(f"{', '.join(sorted(missing))} missing")
    return tensors
