"""Refuses attention that `context_parallel` cannot redirect, and that would so attend to this rank's keys alone.

That is attention which is written out, or called where PyTorch shows no function mode the call: in TorchScript, a
custom operator or an `allow_in_graph` function. ATen's ops show both: a fused kernel by its name, and the rest as
this chain.

    product of two activations  ->  ...  ->  softmax or exp  ->  ...  ->  product with an activation
              SCORES                           PROBABILITIES                     refused

A router's or a loss's softmax follows a product with a weight, so it never starts one.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.distributed.groups import ShardingError
from fusewright.ir.program import leaves
from fusewright.lowering.table import aten
from fusewright.support import torch_dispatcher, torch_frames, torch_private

# Where the two factors lie among the arguments.
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, aten.addmm_: 1, aten.baddbmm_: 1}
_EXPONENTIALS = {aten._softmax, aten._safe_softmax, aten._masked_softmax, aten.exp, aten.exp_, aten.exp2, aten.exp2_}
_FUSED_NAMES = ("attention", "transformer_encoder_layer")
# No op of these hides a call of attention.
_OWN_NAMESPACES = ("aten", "prims", "fusewright", "c10d", "_c10d_functional")
_ADVICE = "so it would attend to this rank's shard alone: "


class _Role(enum.Enum):
    """What a tensor is known to be. Any other is an activation, which holds this rank's tokens."""

    WHOLE = enum.auto()  # made of weights and of what `unshard_sequence` gave, so it lacks no token
    SCORES = enum.auto()
    PROBABILITIES = enum.auto()


_roles = WeakIdKeyDictionary()


def _role(x: Tensor) -> _Role | None:
    role: _Role | None = _Role.WHOLE if isinstance(x, torch.nn.Parameter) else _roles.get(x)
    return role


def _pairs_tokens(lhs: Tensor, rhs: Tensor) -> bool:
    """Whether a product is shaped like queries times keys. This tells scores from a weight that is no `Parameter`."""
    rows, columns = map(torch_private.example_of, (lhs.size(-2), rhs.size(-1)))
    has_keys_for_each_head = rhs.dim() == 3 and torch_private.example_of(rhs.stride(0)) != 0
    return rows == columns or (has_keys_for_each_head and rows > 1)


def _role_of_product(lhs: Tensor, rhs: Tensor) -> _Role | None:
    roles = _role(lhs), _role(rhs)
    if _Role.WHOLE in roles:
        return _Role.WHOLE if roles[0] is roles[1] else None
    if _Role.PROBABILITIES in roles:
        raise ShardingError(
            f"context_parallel cannot shard attention that is written out as matmul and softmax, {_ADVICE}"
            'use scaled_dot_product_attention or ring_attention, or in transformers attn_implementation="sdpa"'
        )
    return _Role.SCORES if _pairs_tokens(lhs, rhs) else None


def _role_of_results(op: Any, args: Sequence[Any], tensors: Sequence[Tensor]) -> _Role | None:
    if (first := _PRODUCTS.get(op.overloadpacket)) is not None:
        return _role_of_product(args[first], args[first + 1])
    if op.namespace == "fusewright":
        return _Role.WHOLE if op is torch.ops.fusewright.agreed.default else None
    roles = {_role(each) for each in tensors if each.dim() > 0}
    if _Role.SCORES in roles and op.overloadpacket in _EXPONENTIALS:
        return _Role.PROBABILITIES
    if roles == {_Role.WHOLE}:
        return _Role.WHOLE
    return next((each for each in (_Role.PROBABILITIES, _Role.SCORES) if each in roles), None)


class _Watcher(torch_private.TorchDispatchMode):  # type: ignore[misc]
    """Runs each op as it is, and follows the roles of the tensors."""

    supports_higher_order_operators = True
    refusal: ShardingError | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._run(op, types, args, kwargs or {})
        except ShardingError as error:
            self.refusal = error
            raise

    def _run(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, torch_private.OpOverload):
            return op(*args, **kwargs)
        if op.namespace == "aten" and any(name in op.name() for name in _FUSED_NAMES):
            raise ShardingError(
                f"context_parallel cannot redirect {op.name()}, nor any attention inside TorchScript, a custom "
                f"operator or an allow_in_graph function, {_ADVICE}call ring_attention there, or move the call outside"
            )
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        if op.namespace == "aten" and torch_dispatcher.is_composite_everywhere(op):
            # Where autograd is off, as inside a custom operator, nothing has taken `matmul` or `softmax` apart yet.
            with self:
                return torch_dispatcher.call_composite(op, *args, **kwargs)
        if op.namespace not in _OWN_NAMESPACES and tensors and not types:
            with self:
                return torch_dispatcher.call_below_modes(op, tensors, args, kwargs)
        role = _role_of_results(op, args, tensors)
        results = op(*args, **kwargs)
        for result in leaves(results):
            if isinstance(result, Tensor) and not isinstance(result, torch.nn.Parameter):
                if role is not None or result in _roles:
                    _roles[result] = role
        return results


@torch.compiler.disable  # type: ignore[untyped-decorator]
def watched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the function, and raises if that completes an attention."""
    watcher = _Watcher()
    try:
        with watcher:
            return function(*args, **kwargs)
    except RuntimeError:
        if watcher.refusal is None:
            raise
    # TorchScript would drop the message, and Dynamo may answer its own error with a graph break that cuts the chain.
    raise watcher.refusal


def watch_scripts_and_traces(kind: Any) -> None:
    """Has TorchScript and Dynamo's tracing watched too, while a function mode of this kind is active.

    Neither has a hook for that, so their entries are wrapped. Outside such a mode they run as before.
    """

    def watching_script(call: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        @functools.wraps(call)
        def call_script(*args: Any, **kwargs: Any) -> Any:
            is_active = any(isinstance(mode, kind) for mode in torch_private.function_modes())
            return watched(call, *args, **kwargs) if is_active else call(*args, **kwargs)

        return call_script  # type: ignore[no-any-return]

    for script in (torch.ScriptFunction, torch.ScriptMethod):
        script.__call__ = watching_script(script.__call__)  # type: ignore[method-assign]

    # Dynamo runs each node that it adds to a graph on fake tensors.
    run_node = torch_private.dynamo_utils.run_node

    @functools.wraps(run_node)
    def run_watched_node(tracer: Any, node: Any, *args: Any) -> Any:
        if not torch_frames.is_traced_within(tracer, kind):
            return run_node(tracer, node, *args)
        # A trace does not look inside a custom operator, so a graph that calls one is watched as it runs.
        if _is_custom_operator(node.target):
            torch_frames.run_graph_through(tracer, watched)
        return watched(run_node, tracer, node, *args)

    torch_private.dynamo_utils.run_node = run_watched_node


def _is_custom_operator(target: object) -> bool:
    """Whether a node's target is a user's operator written in Python, or a packet with such an overload."""
    if not isinstance(target, torch_private.OpOverload | torch_private.OpOverloadPacket):
        return False
    namespace, name = str(target).split(".")[:2]
    return namespace not in _OWN_NAMESPACES and torch_dispatcher.has_python_kernel(namespace, name)
