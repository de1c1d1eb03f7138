"""Finds calls of `nn.TransformerEncoder` whose padded positions differ from eager's.

In inference, eager drops the padded positions by way of a nested tensor, and fills them with zeros afterwards. When it
is traced it computes them, as it does in training.
"""

import sys
import warnings
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from fusewright.support import torch_private

_ONLY_PADDING_IS_MASKED = 1  # a `mask_type` of the fused layer


def warn_of_padding(*, stacklevel: int) -> None:
    warnings.warn(
        "nn.TransformerEncoder is compiled without its nested tensors, so positions that src_key_padding_mask hides "
        "hold computed values, where eager's fast path for inference has zeros. The other positions agree. Ignore or "
        "mask the padded ones, or pass enable_nested_tensor=False, which makes eager compute them too",
        stacklevel=stacklevel + 1,
    )


def _may_nest(module: object) -> bool:
    return (
        isinstance(module, nn.TransformerEncoder)
        and bool(getattr(module, "use_nested_tensor", False))
        and not module.layers[0].training
        and torch.backends.mha.get_fastpath_enabled()
    )


def is_padded_attention(function: object, kwargs: Mapping[str, Any]) -> bool:
    """For a TorchFunctionMode: whether the call that it sees is made by such an encoder."""
    if function is not nn.functional.multi_head_attention_forward:
        return False
    padding = kwargs.get("key_padding_mask")
    if padding is None or padding.dim() != 2 or kwargs.get("attn_mask") is not None:
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    return frame is not None and _may_nest(frame.f_locals["self"])


def has_padded_encoder(module: fx.GraphModule) -> bool:
    """For a backend: whether the graph that Dynamo is handing over runs such an encoder."""

    def is_padded_layer(layer: fx.Node) -> bool:
        callers = (cls for _, cls in layer.meta.get("nn_module_stack", {}).values())
        is_in_encoder = any(isinstance(cls, type) and issubclass(cls, nn.TransformerEncoder) for cls in callers)
        return is_in_encoder and bool(layer.args[-1] == _ONLY_PADDING_IS_MASKED)

    layers = module.graph.find_nodes(op="call_function", target=torch_private.fused_encoder_layer)
    # The graph names only the encoder's class, and whether it nests is up to the instance.
    return any(map(is_padded_layer, layers)) and any(map(_may_nest, torch_private.objects_being_traced()))
