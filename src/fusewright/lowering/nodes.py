"""Reading and adding the nodes of an ATen graph."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusewright.ir.origin import Origin
from fusewright.ir.program import leaves
from fusewright.lowering.seeds import replayed_op
from fusewright.support import torch_private

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = torch.__path__[0]
# Decompositions and `explain` put frames of their own in a stack trace.
_OWN_FOLDERS = tuple(str(Path(__file__).parents[1] / name) for name in ("capture", "program", "report"))


def origin_of(node: fx.Node) -> Origin:
    """The op of a node, and the user's line that it came from."""
    target = replayed_op(node) or node.target
    name = str(target) if torch_private.schema(target) else getattr(target, "__name__", node.name)
    return _origin_at(name, node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)  # each layer of a model asks about the same lines
def _origin_at(name: str, stack_trace: str) -> Origin:
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_OWN_FOLDERS)]
    users = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return Origin(name, users[-1][0], int(users[-1][1])) if users else Origin(name)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def in_schema_order(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """An op's arguments with defaults filled in, and only keyword-only ones by name."""
    positional = list(args)
    named = dict(kwargs)
    for argument in torch_private.schema(op).arguments[len(args) :]:
        given = named.pop(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = given
        else:
            positional.append(given)
    return positional, named


def add_call(
    op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, before: fx.Node, meta: Mapping[str, Any]
) -> fx.Node:
    """A new node with this metadata and an example value of its own. Its first argument is a node."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, dict(kwargs))
    examples, named = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    source: Any = next(each for each in leaves(args[0].meta["val"]) if each is not None)
    with source.fake_mode:
        node.meta = {**meta, "val": op(*examples, **named)}
    return node
