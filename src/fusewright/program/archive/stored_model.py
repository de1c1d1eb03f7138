"""The members of an archive that hold its model: `graph.json`, the shards of weights, and its files."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import torch

from fusewright.program.archive import graph_json, migrations, model_files, stored_tensors, untrusted
from fusewright.program.archive.consistency import expect
from fusewright.program.archive.container import GRAPH, Reader, Writer, json_bytes, parse_json, refusing
from fusewright.program.archive.weight_facts import read_weight_facts
from fusewright.program.model import Case, Model
from fusewright.program.signature import Signature, TensorSlot
from fusewright.program.weights import Weights, laid_out, room_for_codes
from fusewright.runtime.threads import fork_safe
from fusewright.support.errors import ArchiveError

# Weights pass through memory a shard at a time.
_SHARD_BYTES = 4 << 20


def write_model(writer: Writer, model: Model, check: Callable[[Model], None] | None) -> None:
    """Adds a model's members. With `check`, it first reads the model back, and hands that to the check."""
    with refusing():
        text = json_bytes(graph_json.write_model(model))
        data = parse_json(text)
        if check is not None:
            graph_json.read_weight_slots(data)
            signature = graph_json.read_signature(data, may_import=False)
            check(Model(signature, model.weights, _read_cases(text, data, signature, is_trusted=True)))
    writer.add(GRAPH, text)
    model_files.write_files(writer, model.files)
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
    files = model_files.read_files(reader)
    text = reader.read(GRAPH)
    with reader.decoding(GRAPH):
        data = migrations.upgraded(parse_json(text), reader.manifest["version"])
        signature = graph_json.read_signature(data, may_import=is_trusted)
        cases = _read_cases(text, data, signature, is_trusted=is_trusted)
        if not is_trusted:
            untrusted.check_signature(signature)
        slots = graph_json.read_weight_slots(data)
        facts = read_weight_facts(data["weight_facts"])
        rounded = graph_json.read_rounded(data)
        specialised = graph_json.read_specialised(data, signature)
        precision = graph_json.read_precision(data)
    for device in {slot.device for slot in slots.values() if slot.device.type == "cuda"}:
        if (device.index or 0) >= torch.cuda.device_count():
            raise ArchiveError(f"{reader.label} has weights on {device}, and this process has no such GPU")
    with reader.decoding("its weights"), torch.inference_mode(False):
        weights = Weights(slots, _read_weights(reader, shards, slots), facts)
        if not is_trusted:
            with fork_safe():
                untrusted.check_codes(weights)
    return Model(signature, weights, cases, rounded, specialised, is_trusted, files, precision)


def _read_cases(text: bytes, data: graph_json.Json, signature: Signature, *, is_trusted: bool) -> list[Case]:
    """Each keeps only the text, which takes far less memory than what is parsed from it."""
    return [
        Case(
            functools.partial(_read_graph, text, at, is_trusted=is_trusted), graph_json.read_conditions(each, signature)
        )
        for at, each in enumerate(graph_json.graphs_in(data))
    ]


def _read_graph(text: bytes, case: int, *, is_trusted: bool) -> torch.fx.GraphModule:
    data = parse_json(text)
    module = graph_json.read_graph(data["further_graphs"][case - 1] if case else data["graph"])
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
    keys = _keys(weights.slots)
    shard = dict[str, torch.Tensor]()
    nbytes = 0
    for name, slot in sorted(weights.slots.items(), key=lambda item: -math.prod(item[1].shape)):
        in_order = weights[name].permute(tuple(slot.order))
        shard[keys[name]] = stored_tensors.storable(in_order)
        nbytes = nbytes + in_order.nbytes
        if nbytes >= _SHARD_BYTES:
            yield shard
            shard = {}
            nbytes = 0
    if shard:
        yield shard


def _copied(tensor: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """Copies by NumPy, since PyTorch's threads would then spin on the cores that read the next shards."""
    stored_tensors.as_integers(into).numpy()[...] = stored_tensors.as_integers(tensor).numpy()
    return into


def _read_weights(reader: Reader, shards: list[str], slots: Mapping[str, TensorSlot]) -> dict[str, torch.Tensor]:
    tensors = {}
    names = {key: name for name, key in _keys(slots).items()}
    # The slots may claim any size, but the codes are no larger than the members that hold them.
    claimed = sum(slot.nbytes for slot in slots.values())
    room = room_for_codes(slots) if claimed <= reader.unpacked_bytes else {}
    for in_shard in map(stored_tensors.from_bytes, reader.read_each(shards)):
        for key, stored in in_shard.items():
            name = names[key]
            slot = slots[name]
            tensor = stored_tensors.restored(stored, slot.dtype)
            tensor = tensor.permute(tuple(map(slot.order.index, range(len(slot.order)))))
            if (tensor.dtype, list(tensor.shape)) != (slot.dtype, list(slot.sizes)):
                raise ValueError(f"{name} is {tensor.dtype}{list(tensor.shape)}, not {slot}")
            tensors[name] = _copied(tensor, room[name]) if name in room else laid_out(tensor, slot)
    if missing := slots.keys() - tensors.keys():
        raise ValueError(f"{', '.join(sorted(missing))} missing")
    return tensors
