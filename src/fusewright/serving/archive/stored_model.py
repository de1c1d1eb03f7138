"""The members of an archive that hold its model: `graph.json` and the shards of weights."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Mapping

import torch

from fusewright.capture.export.model import Model
from fusewright.capture.export.signature import TensorSlot
from fusewright.capture.export.weights import Weights, laid_out, room_for_codes
from fusewright.runtime.threads import fork_safe
from fusewright.serving.archive import graph_json, stored_tensors, untrusted
from fusewright.serving.archive.consistency import expect
from fusewright.serving.archive.container import GRAPH, Reader, Writer, first_line, json_bytes, parse_json, refusing
from fusewright.serving.archive.trial_run import contained, try_graph
from fusewright.support.errors import ArchiveError, CaptureError, FusewrightError

# Weights pass through memory a shard at a time.
_SHARD_BYTES = 4 << 20
# Those that were loaded or saved before. Checking a graph imports much of PyTorch, which a server may never need.
_known_to_load: weakref.WeakSet[Model] = weakref.WeakSet()


def write_model(writer: Writer, model: Model) -> None:
    """Refuses a model that `read_model` or `compiling` would, by putting it through their checks."""
    with refusing():
        text = json_bytes(graph_json.write_model(model))
        data = parse_json(text)
        if model not in _known_to_load:
            graph_json.read_weight_slots(data)
            signature = graph_json.read_signature(data, may_import=False)
            try_graph(Model(signature, model.weights, lambda: graph_json.read_graph(data["graph"])))
            _known_to_load.add(model)
    writer.add(GRAPH, text)
    shards = list[str]()
    for shard in _shards(model.weights):
        shards.append(f"weights/{len(shards):04}.safetensors")
        writer.add(shards[-1], stored_tensors.to_bytes(shard))
    writer.facts["weights"] = shards


def read_model(reader: Reader, *, is_trusted: bool) -> Model:
    """The graph itself is read on first use, since stored code needs none."""
    with reader.decoding("its manifest"):
        shards = expect(reader.manifest["weights"], list, "weights")
        if len(set(shards)) != len(shards):
            raise ValueError("a shard is listed twice")
    text = reader.read(GRAPH)
    with reader.decoding(GRAPH):
        data = parse_json(text)
        signature = graph_json.read_signature(data, may_import=is_trusted)
        if not is_trusted:
            untrusted.check_signature(signature)
        slots = graph_json.read_weight_slots(data)
        rounded, specialised = graph_json.read_rounded(data), graph_json.read_specialised(data, signature)
    for device in {slot.device for slot in slots.values() if slot.device.type == "cuda"}:
        if (device.index or 0) >= torch.cuda.device_count():
            raise ArchiveError(f"{reader.label} has weights on {device}, and this process has no such GPU")
    with reader.decoding("its weights"), torch.inference_mode(False):
        weights = Weights(slots, _read_weights(reader, shards, slots))
        if not is_trusted:
            with fork_safe():
                untrusted.check_codes(weights)
    make_graph = functools.partial(_read_graph, text, is_trusted=is_trusted)
    model = Model(signature, weights, make_graph, rounded, specialised, is_trusted)
    _known_to_load.add(model)
    return model


@contextlib.contextmanager
def compiling(reader: Reader, model: Model) -> Iterator[None]:
    """Surrounds the compiling of a model that `reader` gave, so that a fault in its graph is laid to the archive."""
    with reader.decoding(GRAPH):
        try_graph(model)
    try:
        with contained():
            yield
    except Exception as error:
        # The advice in a CaptureError is for someone who has the model's source.
        if isinstance(error, FusewrightError) and not isinstance(error, CaptureError):
            raise
        cause = error.__cause__ if isinstance(error, CaptureError) and error.__cause__ else error
        raise ArchiveError(f"{reader.label} holds a graph that cannot be compiled ({first_line(cause)})") from error


def _read_graph(text: bytes, *, is_trusted: bool) -> torch.fx.GraphModule:
    module = graph_json.read_graph(parse_json(text)["graph"])
    if not is_trusted:
        untrusted.make_safe(module)
    return module


def _keys(slots: Mapping[str, TensorSlot]) -> dict[str, str]:
    """What a shard calls each weight: its name, unless safetensors reserves that or cannot encode it."""
    keys = {}
    for number, name in enumerate(slots):
        keys[name] = name
        if name == "__metadata__" or name.encode(errors="replace").decode() != name:
            keys[name] = f"#{number}"
            while keys[name] in slots:
                keys[name] += "#"
    return keys


def _shards(weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    """The largest come first, so that the copy that reading one makes is gone before the rest arrive."""
    keys, shard, nbytes = _keys(weights.slots), dict[str, torch.Tensor](), 0
    for name, slot in sorted(weights.slots.items(), key=lambda item: -math.prod(map(int, item[1].sizes))):
        in_order = weights[name].permute(tuple(slot.order))
        shard[keys[name]], nbytes = stored_tensors.storable(in_order), nbytes + in_order.nbytes
        if nbytes >= _SHARD_BYTES:
            yield shard
            shard, nbytes = {}, 0
    if shard:
        yield shard


def _copied(tensor: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """By NumPy, since PyTorch's threads would then spin on the cores that read the next shards."""
    stored_tensors.as_integers(into).numpy()[...] = stored_tensors.as_integers(tensor).numpy()
    return into


def _read_weights(reader: Reader, shards: list[str], slots: Mapping[str, TensorSlot]) -> dict[str, torch.Tensor]:
    tensors, names = {}, {key: name for name, key in _keys(slots).items()}
    # The slots may claim any size, but the codes are no larger than the members that hold them.
    claimed = sum(math.prod(map(int, slot.sizes)) * slot.dtype.itemsize for slot in slots.values())
    room = room_for_codes(slots) if claimed <= reader.unpacked_bytes else {}
    for in_shard in map(stored_tensors.from_bytes, reader.read_each(shards)):
        for key, stored in in_shard.items():
            slot = slots[name := names[key]]
            tensor = stored_tensors.restored(stored, slot.dtype)
            tensor = tensor.permute(tuple(map(slot.order.index, range(len(slot.order)))))
            if (tensor.dtype, list(tensor.shape)) != (slot.dtype, list(slot.sizes)):
                raise ValueError(f"{name} is {tensor.dtype}{list(tensor.shape)}, not {slot}")
            tensors[name] = _copied(tensor, room[name]) if name in room else laid_out(tensor, slot)
    if missing := slots.keys() - tensors.keys():
        raise ValueError(f"{', '.join(sorted(missing))} missing")
    return tensors
