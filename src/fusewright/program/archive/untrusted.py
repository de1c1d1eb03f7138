"""What is demanded of a graph from someone else's archive before any of it is traced or run.

Generated code checks its own accesses, whatever the graph (`ir/safety/`). This sees to the rest: the operators that are
left to PyTorch, and the text that the graph carries.
"""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fusewright.ir.routines.integer import LARGEST_SHORT_SUM
from fusewright.ir.routines.quantised import INT8, LARGEST_NORM
from fusewright.lowering.nodes import origin_of
from fusewright.program.archive import allowed_ops, operand_checks
from fusewright.program.archive.stored_tensors import QUANTISED
from fusewright.program.model import note_line
from fusewright.program.signature import FixedSlot, Signature
from fusewright.program.trees import Tree
from fusewright.program.weights import Weights
from fusewright.quantisation.filters import short_sums
from fusewright.support import torch_private

# A library's messages mark the places of their numbers with one of these.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
# No such folder exists, so a report shows the line's place but never opens a file that the archive names.
_SOURCE_FOLDER = "<archive>"
_GROUPS_AT_ONCE = 256


class NeedsTrustError(ValueError):
    """Says what the graph does that only a trusted one may. Whoever knows the archive's name makes the message."""


def check_signature(signature: Signature) -> None:
    """Fixed arguments are values of the graph, and a tree's context is handed to its class."""
    _check_plain([slot.value for slot in signature.slots if isinstance(slot, FixedSlot)])
    for tree in (*signature.parameters.values(), signature.results):
        _check_tree(tree)


def _check_tree(tree: Tree) -> None:
    _check_plain([tree.keys, tree.context])
    for child in tree.children:
        _check_tree(child)


def check_codes(weights: Weights) -> None:
    """Raises ValueError for int8 codes that are too large for some CPUs' kernels, whose sums would saturate."""
    for name, slot in weights.slots.items():
        is_filters = slot.dtype == torch.int8 and f"{name}.scales" in weights.slots and len(slot.sizes) > 2
        if is_filters and (short_sums(weights[name].flatten(2).int()[None]) > LARGEST_SHORT_SUM).any():
            raise ValueError(f"some neighbouring codes of {name} add up to over {LARGEST_SHORT_SUM}")
        is_codes = slot.dtype == torch.uint8 and f"{name}.scales" in weights.slots
        if is_codes and tuple(slot.sizes[2:]) == INT8.code_sizes(0, 0)[2:]:
            for groups in weights[name].flatten(0, 1).split(_GROUPS_AT_ONCE):
                # A quarter is half of the steps by half of the bytes, as `ir/routines/quantised.py` draws it.
                squares = (groups.int() - INT8.zero_point).square().unflatten(3, (2, -1)).unflatten(1, (2, -1))
                if (squares.sum((2, 5)) > LARGEST_NORM**2).any():
                    raise ValueError(f"some codes of {name} have a norm above {LARGEST_NORM}")


def make_safe(module: fx.GraphModule) -> None:
    """Raises NeedsTrustError, or else adds to the graph the checks that its kernels lack."""
    for node in list(module.graph.nodes):
        if node.op == "call_function":
            _check_call(node)
            _hide_source(node)
            operand_checks.insert_before(node)
        elif node.op == "output":
            _check_plain(node.args)
        elif node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            if isinstance(held, fx.GraphModule):
                make_safe(held)
            else:
                _check_plain(held)
    module.recompile()


def _is_operator(value: object) -> bool:
    return isinstance(value, torch_private.OpOverload | torch_private.HigherOrderOperator)


def _check_call(node: fx.Node) -> None:
    """A callee that is no operator is one of the few functions that an archive can name."""
    callee: Any = node.target
    if _is_operator(callee) and not allowed_ops.is_allowed(callee):
        raise NeedsTrustError(f"calls {callee}")
    _check_named_types(callee, node)
    is_quantiser = _is_operator(callee) and allowed_ops.name_of(callee) in allowed_ops.QUANTISERS
    for value in _parts([node.args, node.kwargs]):
        if isinstance(callee, torch_private.HigherOrderOperator) and isinstance(value, torch_private.OpOverload):
            # It will be called where no check of its operands can go.
            if not allowed_ops.is_allowed(value) or operand_checks.has_check(value) or _type_parameters(value):
                raise NeedsTrustError(f"has {callee} call {value}")
        elif not (is_quantiser and isinstance(value, torch.dtype)):
            _check_plain(value)


def _type_parameters(op: object) -> dict[int, str]:
    """The position and name of each dtype or layout that one of PyTorch's own operators takes."""
    if not isinstance(op, torch_private.OpOverload) or op.namespace not in ("aten", "prims"):
        return {}
    parameters = enumerate(torch_private.schema(op).arguments)
    return {at: each.name for at, each in parameters if re.search("ScalarType|Layout", str(each.real_type))}


def _check_named_types(callee: object, node: fx.Node) -> None:
    """An operator also takes a dtype or a layout by its number, which `_check_plain` would not know for one."""
    for at, name in _type_parameters(callee).items():
        given = node.args[at] if at < len(node.args) else node.kwargs.get(name)
        if not isinstance(given, torch.dtype | torch.layout | None):
            raise NeedsTrustError(f"does not name the {name} that it gives {callee}")


def _check_plain(values: object) -> None:
    for value in _parts(values):
        if callable(value):
            raise NeedsTrustError(f"uses {value} as a value")
        is_sparse = isinstance(value, torch.layout) and value != torch.strided
        if is_sparse or (isinstance(value, torch.dtype) and value in QUANTISED):
            raise NeedsTrustError(f"makes a tensor of {value}")
        if isinstance(value, str) and _CONTROL_CHARACTER.search(value):
            raise NeedsTrustError("holds text with control characters")


def _parts(value: object) -> Iterator[object]:
    """All that lies in the containers that an archive can hold."""
    if isinstance(value, dict):
        yield from _parts(list(value.items()))
    elif isinstance(value, slice):
        yield from _parts([value.start, value.stop, value.step])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _parts(each)
    else:
        yield value


def _hide_source(node: fx.Node) -> None:
    origin = origin_of(node)
    node.meta.clear()
    if origin.file:
        name = re.sub(r"[^\w.-]", "_", re.split(r"[/\\]", origin.file)[-1])
        note_line(node, f"{_SOURCE_FOLDER}/{name}", origin.line)
