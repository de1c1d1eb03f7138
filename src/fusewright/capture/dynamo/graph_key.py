"""Describes all that the code for a graph of Dynamo's depends on, as the key of its entry in the disk cache.

A graph has no key unless everything in it is known to be covered: a custom op, for one, may change unseen.
"""

import operator
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.dynamo.patches import Undescribed, describe_functions
from fusewright.capture.dynamo.weights import is_weight
from fusewright.capture.tracing import encoder_padding
from fusewright.capture.tracing.overrides import find_overrides
from fusewright.support import torch_frames, torch_private
from fusewright.support.version import compiler_version

_LITERALS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WITH_SUBGRAPHS = frozenset(
    {"cond", "while_loop", "scan", "map_impl", "flex_attention", "autograd_function_apply", "tag_activation_checkpoint"}
)
_PURE_MODULES = ("builtins", "_operator", "math", "torch")


def graph_key(module: fx.GraphModule, inputs: Sequence[Any], settings: object) -> bytes | None:
    """The key of a graph in the disk cache, or None if it cannot have one.

    `settings` are the backend's, and must have a `repr` that says it all.
    """
    if torch_frames.has_tracing_hooks() or find_overrides().affect_tracing or [*module.parameters(), *module.buffers()]:
        return None
    storages: dict[object, int] = {}
    functions: list[Any] = []
    try:
        placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        graph = _graph(module, functions)
        parts = [graph, describe_functions(functions), [_input(node, each, storages) for node, each in placeholders]]
    except Undescribed:
        return None
    versions = compiler_version(), sys.version, torch.__version__, torch.version.git_version
    return repr(
        ["graph", versions, settings, torch_frames.tracing_settings(), torch_frames.facts_on_sizes(), parts]
    ).encode()


def _graph(module: fx.GraphModule, functions: list[Any]) -> list[object]:
    """Describes each node of a graph, and adds the Python functions that it calls to `functions`."""
    if any(callable(each) for each in module.meta.values()):  # such as a checkpoint's policy
        raise Undescribed
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def value(each: Any) -> object:
        if isinstance(each, fx.Node):
            return ("node", numbers[each])
        if isinstance(each, dict):
            return ("dict", [value([*item]) for item in each.items()])
        if isinstance(each, list | tuple | slice):
            return (
                type(each).__name__,
                [*map(value, (each.start, each.stop, each.step) if isinstance(each, slice) else each)],
            )
        if type(each) not in _LITERALS:
            raise Undescribed
        return each

    def called(function: Any) -> str:
        if getattr(function, "__module__", None) == encoder_padding.__name__:  # the compiler's version covers it
            return str(function.__name__)
        if isinstance(function, types.FunctionType):
            functions.append(function)
        return _function(function)

    def target(node: fx.Node) -> object:
        if node.op == "call_function":
            return called(node.target)
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(module)
            if isinstance(held, fx.GraphModule):
                return _graph(held, functions)
        if node.op == "call_method":
            receiver = getattr(node.args[0], "meta", {}).get("example_value")
            if not isinstance(receiver, (torch.Tensor, *_SYMBOLIC)):
                raise Undescribed
            owner = torch.Tensor if isinstance(receiver, torch.Tensor) else type(receiver)
            return called(getattr(owner, str(node.target), None)), node.target
        if node.op not in ("placeholder", "output"):
            raise Undescribed
        return None

    # Errors name the user's line, so that is part of the code.
    return [
        (node.op, target(node), value([node.args, node.kwargs, node.meta.get("custom")]), node.meta.get("stack_trace"))
        for node in module.graph.nodes
    ]


def _function(function: Any) -> str:
    """The name of a function whose behaviour the key covers. Raises `Undescribed` for any other."""
    if isinstance(function, torch_private.HigherOrderOperator):
        is_known = function.name() in _WITH_SUBGRAPHS
    elif isinstance(function, torch_private.OpOverload | torch_private.OpOverloadPacket):
        is_known = str(function).startswith(("aten.", "prims."))
    else:
        owner = getattr(function, "__objclass__", None)
        home = getattr(function, "__module__", None) or getattr(owner, "__module__", "")
        code = getattr(function, "__code__", None)
        is_builtin = isinstance(
            function, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType | type
        )
        is_torchs = (
            code is not None and code.co_filename.startswith(torch.__path__[0] + os.sep) and _is_named_so(function)
        )
        if (
            home.partition(".")[0] in _PURE_MODULES
            and not home.startswith(torch_private.STATEFUL_MODULES)
            and (is_builtin or is_torchs)
        ):
            return f"{home}.{function.__name__} {function.__qualname__}"
        raise Undescribed
    if not is_known:
        raise Undescribed
    return str(function)


def _is_named_so(function: Any) -> bool:
    """Whether PyTorch keeps this very function under its name.

    A function that is made inside another is told apart from its siblings only by the name that it is kept under.
    """
    homes = sys.modules.get(function.__module__), torch.Tensor, torch.nn.functional
    return any(getattr(home, function.__name__, None) is function for home in homes)


def _input(node: fx.Node, given: Any, storages: dict[object, int]) -> object:
    fake: Any = node.meta.get("example_value")
    if isinstance(fake, _SYMBOLIC):
        return type(fake).__name__, str(fake)
    is_plain = torch_private.is_plain(given) and isinstance(fake, torch_private.FakeTensor)
    if not is_plain or not given.is_cpu or (storage := torch_private.storage_of(given)) is None:
        raise Undescribed
    layout = (
        fake.dtype,
        str((fake.shape, fake.stride(), fake.storage_offset())),
        storages.setdefault(storage, len(storages)),
    )
    kind = (
        type(given).__name__,
        is_weight(node, given),
        torch_private.is_view(given),
        str(torch_private.dispatch_keys(given)),
    )
    return layout, kind, given.requires_grad, given.is_leaf
