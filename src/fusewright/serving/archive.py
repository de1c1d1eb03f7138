"""Saves and loads programs. The graph and weights are the truth, and machine code only saves time."""

import contextlib
import functools
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from fusewright.cpu.target import Target
from fusewright.errors import ArchiveError
from fusewright.pipeline import AnyTarget
from fusewright.runtime.threads import fork_safe
from fusewright.serving import graph_json, plan_json
from fusewright.serving.container import Reader, Writer, replacing
from fusewright.serving.executable import Executable, build
from fusewright.serving.instance import Executables, tracing
from fusewright.serving.model import Model
from fusewright.serving.signature import TensorSlot
from fusewright.serving.weights import Weights, laid_out
from fusewright.version import compiler_version

_GRAPH, _PLAN, _KERNELS = "graph.json", "code/plan.json", "code/kernels.o"
# Weights pass through memory a shard at a time.
_SHARD_BYTES = 4 << 20


def _code_tag(target: AnyTarget) -> dict[str, Any]:
    """Stored code is used only where all of this is the same. None is stored for Triton, which has the disk cache."""
    if not isinstance(target, Target):
        return {"target": target.name}
    machine = {"triple": target.triple, "cpu": target.cpu, "features": sorted(target.features)}
    return {"compiler": compiler_version(), "torch": str(torch.__version__), **machine}


def save(path: Any, executables: Executables, threads: int | None) -> None:
    try:
        with replacing(Path(path)) as file:
            write(file, executables, threads)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


def write(file: IO[bytes], executables: Executables, threads: int | None, *, with_code: bool = True) -> None:
    model, first = executables.model, executables.first
    with zipfile.ZipFile(file, "w") as zipped, fork_safe():
        writer, shards, tag = Writer(zipped), list[str](), None
        writer.add_json(_GRAPH, graph_json.write_model(model))
        for shard in _shards(model.weights):
            shards.append(f"weights/{len(shards):04}.safetensors")
            writer.add(shards[-1], safetensors.torch.save(shard))
        # A plan that holds something with no form in JSON is made anew on loading.
        with contextlib.suppress(ArchiveError):
            if with_code and first.on_gpu is None:
                writer.add_json(_PLAN, plan_json.write_plan(first.plan))
                writer.add(_KERNELS, first.code)
                tag = _code_tag(first.target)
        writer.finish({"threads": threads, "weights": shards, "code": tag})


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


def load(path: Any, target: AnyTarget, *, recompile: bool) -> tuple[Executables, int | None]:
    with Path(path).open("rb") as file:
        return read(file, str(path), target, recompile=recompile)


def read(file: IO[bytes], label: str, target: AnyTarget, *, recompile: bool) -> tuple[Executables, int | None]:
    reader = Reader(file, label)
    with reader.decoding("its manifest"):
        threads, shards, tag = (reader.manifest[key] for key in ("threads", "weights", "code"))
        if threads is not None and (type(threads) is not int or threads < 1):
            raise ValueError(f"threads is {threads!r}")
    text = reader.read(_GRAPH)
    with reader.decoding(_GRAPH):
        data = json.loads(text)
        signature, slots = graph_json.read_signature(data), graph_json.read_weight_slots(data)
    stored = None if recompile or tag != _code_tag(target) else (reader.read_json(_PLAN), reader.read(_KERNELS))
    with reader.decoding("its weights"), torch.inference_mode(False):
        weights = Weights(slots, _read_weights(reader, shards, slots))
    model = Model(signature, weights, functools.partial(_read_graph, text))
    if stored is None:
        with reader.decoding(_GRAPH):
            graph = model.graph
        with tracing.held:
            first = build(model := replace(model, make_graph=lambda: graph), signature.examples, target)
    else:
        with reader.decoding(_PLAN):
            plan = plan_json.read_plan(stored[0])
        first = Executable(model, plan, stored[1], target)
    return Executables(model, first), threads


def describe(path: Path, target: Target) -> dict[str, str]:
    with path.open("rb") as file:
        manifest = Reader(file, str(path)).manifest
    code = "none, so loading compiles it"
    if isinstance(tag := manifest["code"], dict):
        differing = [key for key, value in _code_tag(target).items() if tag.get(key) != value]
        use = f"loading here compiles it anew (other {', '.join(differing)})" if differing else "it is used here"
        code = f"for {tag.get('cpu')}; {use}"
    return {"Format": f"version {manifest['version']}", "Machine code": code}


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
