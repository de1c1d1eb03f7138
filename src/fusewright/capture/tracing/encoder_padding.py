"""Gives the padded positions of `nn.TransformerEncoder` the values that they have in eager.

In inference, if all padding is on the right, eager drops it by way of a nested tensor, and puts zeros in its place
ahead of the last norm. When it is traced it computes those positions instead, as it does in training. Export runs the
model's Python, so there the encoder's `forward` is replaced. Dynamo has traced it already, so its graph is edited.
"""

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fusewright.support import torch_frames, torch_private

_ONLY_PADDING_IS_MASKED = 1  # a `mask_type` of the fused layer
_FORWARD = inspect.unwrap(nn.TransformerEncoder.forward)
_STOCK_CODE = _FORWARD.__code__
_stock_forward = types.FunctionType(_STOCK_CODE, _FORWARD.__globals__, closure=_FORWARD.__closure__)


def _may_nest(module: object) -> bool:
    return (
        isinstance(module, nn.TransformerEncoder)
        and bool(getattr(module, "use_nested_tensor", False))
        and not module.layers[0].training
        and torch.backends.mha.get_fastpath_enabled()
    )


def _without_padding(x: Tensor, padding: Tensor) -> Tensor:
    """`x` with zeros in the padded positions if each row is padded on the right, and otherwise `x` as it is."""
    is_kept = padding.logical_not()
    is_in_prefix = torch.arange(is_kept.shape[1], device=x.device) < is_kept.sum(1, keepdim=True)
    is_dropped = (is_kept == is_in_prefix).all() & ~is_kept
    return torch.where(is_dropped.unsqueeze(-1), 0, x)


@contextlib.contextmanager
def encoders_as_eager() -> Iterator[None]:
    """Has encoders run `forward_as_eager`.

    It replaces the code of `forward` and not the function, which the model may already hold as a bound method.
    """
    code = _FORWARD.__code__
    _FORWARD.__code__ = _redirection.__code__.replace(co_freevars=code.co_freevars)
    try:
        yield
    finally:
        _FORWARD.__code__ = code


def _redirection(self: Any, src: Any, mask: Any, src_key_padding_mask: Any, is_causal: Any) -> Any:
    # This code runs with the globals of PyTorch's module.
    from fusewright.capture.tracing.encoder_padding import forward_as_eager

    return forward_as_eager(self, src, mask, src_key_padding_mask, is_causal)


def forward_as_eager(
    self: Any, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool | None
) -> Any:
    """`TransformerEncoder.forward`, with zeros in the padded positions wherever eager would have dropped them."""
    is_plain = src.dim() == 3 and not src.is_nested and not torch.is_autocast_enabled()
    if padding is None or mask is not None or not is_plain or torch.is_grad_enabled() or not _may_nest(self):
        return _stock_forward(self, src, mask, padding, is_causal)
    if padding.dtype != torch.bool and not padding.is_floating_point():
        raise AssertionError("only bool and floating types of src_key_padding_mask are supported")
    # The fused layers take any number but 0 for padding.
    padding = padding != 0
    if not self.mask_check:  # a row then ends at its first padded position
        padding = padding.cumsum(1) > 0
    # Eager never reads what it drops, which may be NaN.
    x = _without_padding(src, padding)
    for layer in self.layers:
        x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    x = _without_padding(x, padding)
    return x if self.norm is None else self.norm(x)


class _LayerCall(NamedTuple):
    """The attention of a layer, in Dynamo's graph, that masks padding and nothing else.

    If `is_by_encoder` is False, the program may have called the layer itself, and then eager drops nothing.
    """

    node: fx.Node
    layer: nn.Module
    encoder: Any
    is_by_encoder: bool


def _padded_layer_calls(module: fx.GraphModule) -> Iterator[_LayerCall]:
    if _STOCK_CODE not in torch_frames.traced_code():
        return
    # The graph names only the encoder's class, and whether it nests is up to the instance.
    encoders = filter(_may_nest, torch_frames.objects_being_traced())
    owners = {id(layer): (layer, encoder) for encoder in encoders for layer in encoder.layers}
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in filter(_masks_only_padding, graph.nodes):
            callers = torch_frames.calling_modules(node)
            for layer, encoder in (owners[each] for each in callers if each in owners):
                is_stock = type(encoder).forward is nn.TransformerEncoder.forward
                yield _LayerCall(node, layer, encoder, is_by_encoder=is_stock and id(encoder) in callers)


def _masks_only_padding(node: fx.Node) -> bool:
    if node.target is torch_private.fused_encoder_layer:
        return bool(node.args[-1] == _ONLY_PADDING_IS_MASKED)
    if node.target is not nn.functional.multi_head_attention_forward:
        return False
    result = node.meta["example_value"][0]
    is_padded = node.kwargs.get("key_padding_mask") is not None and node.kwargs.get("attn_mask") is None
    return is_padded and result.dim() == 3 and not result.requires_grad and not torch.is_autocast_enabled()


def first_unclear_layer(module: fx.GraphModule) -> fx.Node | None:
    """A call of a layer for which Dynamo's graph does not show what eager does with the padding."""
    calls = list(_padded_layer_calls(module))
    starts = sum(each.layer is each.encoder.layers[0] for each in calls)
    # A subclass, or a direct call of `forward`, leaves no mark on the nodes, so the calls are counted.
    are_all_by_encoders = starts == torch_frames.traced_code().count(_STOCK_CODE)
    for call in calls:
        is_fused = call.node.target is torch_private.fused_encoder_layer
        is_shared = sum(each is call.layer for each in call.encoder.layers) > 1
        if not is_fused or is_shared or not (call.is_by_encoder or are_all_by_encoders):
            return call.node
    return None


def zero_padded_positions(module: fx.GraphModule) -> None:
    """Edits a graph of Dynamo's to zero the padding before an encoder's first layer and after its last.

    One with an unclear layer is left alone, since it must not run anyway.
    """
    if first_unclear_layer(module) is not None:
        return
    for node, layer, encoder, _ in list(_padded_layer_calls(module)):
        graph = node.graph
        x = node.args[0]
        padding = node.args[-2]
        if layer is encoder.layers[0]:
            with graph.inserting_before(node):
                node.update_arg(0, _call_without_padding(x, padding, like=node))
        if layer is encoder.layers[-1]:
            with graph.inserting_after(node):
                result = _call_without_padding(node, padding, like=node)
            node.replace_all_uses_with(result, delete_user_cb=functools.partial(operator.is_not, result))
        assert graph.owning_module is not None
        graph.owning_module.recompile()


def _call_without_padding(x: Any, padding: Any, *, like: fx.Node) -> fx.Node:
    call = like.graph.call_function(_without_padding, (x, padding))
    call.meta.update(like.meta)
    return call
