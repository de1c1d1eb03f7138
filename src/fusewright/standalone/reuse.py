"""Keeps all of a build but its weights in the disk cache, so that new weights need no tracing, compiling or linking."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusewright.capture.tracing.overrides import find_overrides
from fusewright.llvm.target import host_target
from fusewright.program.archive import graph_json, plan_json
from fusewright.program.model import Model
from fusewright.standalone.weights_file import Binder
from fusewright.support import disk_cache, torch_frames, torch_private, trace
from fusewright.support.errors import ArchiveError
from fusewright.support.version import compiler_version

_KNOWN_NAMESPACES = ("aten", "prims", "fusewright")


@dataclass(frozen=True)
class Built:
    """A library, and what writes weights for it. `gap` says why it refuses sizes that the Program accepts."""

    files: Mapping[str, bytes]
    identity: bytes
    binders: Sequence[Binder]
    gap: str | None


@functools.cache
def builder_version() -> str:
    """Identifies the compiler together with the C runtime and the templates."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("c/*.[ch]"), *here.glob("templates/*.jinja")])
    return f"{compiler_version()} {hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()}"


def built_once(model: Model, settings: object, build: Callable[[], Built]) -> Built:
    """What `build` gives, or gave for the same model with any weights. `settings` need a `repr` that says it all."""
    key = _key(model, settings)
    if key is None:
        return build()
    if (stored := disk_cache.find(key)) is not None:
        return _with_plans(pickle.loads(stored), plan_json.read_plan)
    built = build()
    with contextlib.suppress(ArchiveError):  # a plan holds something that has no form in JSON
        disk_cache.store(key, pickle.dumps(_with_plans(built, plan_json.write_plan)))
    return built


def _with_plans(built: Built, convert: Callable[[Any], Any]) -> Built:
    return replace(built, binders=[each._replace(plan=convert(each.plan)) for each in built.binders])


def _key(model: Model, settings: object) -> bytes | None:
    """All that a build depends on but the weights' values, or None if it must run whatever came before."""
    if trace.is_watched() or find_overrides().affect_tracing:
        return None
    if any(_calls_custom_op(case.graph) for case in model.cases):
        return None
    try:
        description = graph_json.write_model(replace(model, rounded=()))
    except ArchiveError:
        return None
    tools = builder_version(), torch.__version__, torch.version.git_version, importlib.metadata.version("ziglang")
    process = host_target().identity, torch_frames.tracing_settings()
    return repr(["library", tools, process, settings, model.is_trusted, json.dumps(description)]).encode()


def _calls_custom_op(module: fx.GraphModule) -> bool:
    """Whether tracing may run Python of the user's, which can change while the graph stays the same."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    targets = (node.target for graph in graphs for node in graph.nodes)
    ops = (each for each in targets if isinstance(each, torch_private.OpOverload))
    return any(op.namespace not in _KNOWN_NAMESPACES for op in ops)
