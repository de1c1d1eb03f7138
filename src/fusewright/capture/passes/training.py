"""Rewrites training graphs into ops that PyTorch's min-cut partitioner knows to be cheap, and so may recompute.

Of cross entropy it then saves the logits and two numbers a row, and the log-probabilities are never written out.
"""

import functools
from typing import Any

import torch

from fusewright.lowering.table import aten, math_type
from fusewright.support import torch_private

_MEAN = 1


def _when_training(decomposition: Any, x: torch.Tensor, *args: Any) -> Any:
    is_plain = x.layout == torch.strided and x.dim() > 0 and not any(isinstance(n, int) and n == 0 for n in x.shape)
    return decomposition(x, *args) if torch.is_grad_enabled() and is_plain else NotImplemented


def _floats_of_one_dtype(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether all are floats of one dtype. A rewrite would promote a mixture that eager refuses."""
    return x.is_floating_point() and all(each is None or each.dtype == x.dtype for each in others)


def _if_floats(decomposition: Any, x: torch.Tensor, *args: Any) -> Any:
    return decomposition(x, *args) if x.is_floating_point() else NotImplemented


def _if_labels_fit(decomposition: Any, scores: torch.Tensor, target: torch.Tensor, weight: Any, *args: Any) -> Any:
    """Rewrites a loss if its labels fit the scores. PyTorch's rewrite would take labels for only some pixels."""
    if target.dtype not in (torch.int64, torch.uint8) or not _floats_of_one_dtype(scores, weight):
        return NotImplemented
    fits = scores.dim() < 2 or target.shape == (scores.shape[0], *scores.shape[2:])
    return decomposition(scores, target, weight, *args) if fits else NotImplemented


def _nll_loss_backward(
    grad: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """The gradient of `nll_loss`, which compares each class with the label, and so fuses with that of the softmax."""
    class_dim = min(scores.dim() - 1, 1)
    wide = math_type(scores.dtype)
    counts = target.long() != ignored
    labels = torch.where(counts, target, 0)
    slope = -grad.to(wide) / total_weight if reduction == _MEAN else -grad.to(wide)
    slope = torch.where(counts, slope if weight is None else slope * weight.take(labels.long()), 0).to(scores.dtype)
    shape = [*scores.shape[:class_dim], 1, *scores.shape[class_dim + 1 :]]
    # Narrow indices keep the vectors full.
    narrow = (
        torch.int32 if isinstance(scores.shape[class_dim], int) and scores.shape[class_dim] < 2**31 else torch.int64
    )
    classes = torch.arange(scores.shape[class_dim], dtype=narrow, device=scores.device)
    chosen = classes.view(-1, *[1] * (len(shape) - class_dim - 1)) == labels.to(narrow).reshape(shape)
    return torch.where(chosen, slope.reshape(shape), 0).contiguous()


def _layer_norm(x: torch.Tensor, shape: Any, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float) -> Any:
    """A layer norm whose weight and bias are applied by separate ops.

    Backward saves the input and its moments anyway, and can then recompute the result instead of saving it too.
    """
    if weight is None or x.dtype not in (torch.float32, torch.float64) or not _floats_of_one_dtype(x, weight, bias):
        return NotImplemented
    _, mean, inverse_deviation = aten.native_layer_norm.default(x, shape, None, None, eps)
    scaled = (x - mean) * inverse_deviation * weight
    return (scaled if bias is None else scaled + bias).contiguous(), mean, inverse_deviation


def _transpose(x: torch.Tensor, first: int, second: int) -> Any:
    dims = list(range(x.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


def training_decompositions() -> dict[Any, Any]:
    losses = torch_private.get_decompositions([aten.nll_loss_forward.default, aten.nll_loss2d_forward.default])
    log_softmax = torch_private.get_decompositions([aten._log_softmax.default])
    forward = {
        **{op: functools.partial(_if_floats, each) for op, each in log_softmax.items()},
        **{op: functools.partial(_if_labels_fit, each) for op, each in losses.items()},
        aten.native_layer_norm.default: _layer_norm,
        aten.transpose.int: _transpose,
    }
    return {
        **{op: functools.partial(_when_training, each) for op, each in forward.items()},
        aten.detach.default: aten.alias.default,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
    }
