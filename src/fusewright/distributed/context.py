"""`context_parallel`: redirects a model's own calls of attention. Dynamo traces this."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusewright.distributed import local_attention, recompute
from fusewright.distributed.attention import attend
from fusewright.distributed.groups import EXCHANGES, LAYOUTS, ShardingError, check_choice, process_group
from fusewright.support import torch_private

_HigherOrderOperator = torch_private.HigherOrderOperator
_OpOverload = torch_private.OpOverload
_allowing_side_effects = torch_private.allowing_side_effects
_aten_attention = torch.ops.aten.scaled_dot_product_attention
_flex_attention = torch.ops.higher_order.flex_attention
_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_MULTI_HEAD_DEFAULTS = {
    name: parameter.default for name, parameter in inspect.signature(F.multi_head_attention_forward).parameters.items()
}
_MULTI_HEAD_NAMES = tuple(_MULTI_HEAD_DEFAULTS)


class context_parallel(TorchFunctionMode):
    """Within it, `scaled_dot_product_attention` takes this rank's shards and attends over the whole sequence.

    `exchange` is "ring", or "all_gather", which takes fewer steps but holds all keys and values while it runs.
    """

    def __init__(self, group: Any = None, *, layout: str = "head_tail", exchange: str = "ring") -> None:
        super().__init__()
        check_choice("layout", layout, LAYOUTS)
        check_choice("exchange", exchange, EXCHANGES)
        group = process_group(group)
        # Plain values, which Dynamo guards by equality. A new context in every step then recompiles nothing.
        self._group = group.group_name
        self._ranks = dist.get_world_size(group)
        self._layout = layout
        self._exchange = exchange
        self._fast_paths: list[bool] = []

    def __enter__(self) -> "context_parallel":
        # In a trace, torch.nn does not notice the mode, and would take a fused op that hides its attention.
        self._fast_paths.append(torch_private.swap_attention_fast_path(False))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        torch_private.swap_attention_fast_path(self._fast_paths.pop())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention or func is _aten_attention or func is _aten_attention.default:
            return self._attention(*args, **(kwargs or {}))
        # PyTorch runs this with the mode switched off, so its own call of attention would go unseen.
        if func is F.multi_head_attention_forward:
            return self._multi_head(*args, **(kwargs or {}))
        if func is _flex_attention:
            raise ShardingError("context_parallel cannot shard flex_attention: use scaled_dot_product_attention")
        if not torch.compiler.is_compiling():
            is_watched = func not in _BACKWARD_PASSES and not isinstance(func, _HigherOrderOperator)
            if is_watched:
                return local_attention.watched(func, *args, **(kwargs or {}))
        elif isinstance(func, _HigherOrderOperator):
            args = [self._within(x) if callable(x) and not isinstance(x, _OpOverload) else x for x in args]
        elif func is Tensor.unflatten:
            # Called as a plain function, Dynamo would step into its source, which it cannot trace.
            return args[0].unflatten(*args[1:], **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _within(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the body of a higher-order op so that it runs in this context.

        The mode is off while it handles a checkpoint or a branch, so their bodies must switch it on again.
        """

        def with_mode(*args: Any, **kwargs: Any) -> Any:
            _allowing_side_effects(TorchFunctionMode.__enter__, self)
            try:
                return body(*args, **kwargs)
            finally:
                _allowing_side_effects(TorchFunctionMode.__exit__, self, None, None, None)

        return with_mode

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if attn_mask is not None:
            raise ShardingError(
                "context_parallel cannot honour attn_mask, which says nothing of other ranks' keys: "
                "pass no mask, with is_causal=True for causal attention"
            )
        if dropout_p != 0:
            raise ShardingError("context_parallel cannot honour dropout in attention: set dropout_p to 0")
        if not enable_gqa and key.dim() > 2 and query.dim() > 2 and key.size(-3) not in (1, query.size(-3)):
            raise ShardingError("query and key differ in their numbers of heads, which needs enable_gqa=True")
        if not torch.compiler.is_compiling():
            recompute.check_visible_to_autograd()
        return attend(query, key, value, self._group, self._ranks, is_causal, scale, self._layout, self._exchange)

    def _multi_head(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        """`multi_head_attention_forward`, with its attention over the whole sequence."""
        given = {**_MULTI_HEAD_DEFAULTS, **dict(zip(_MULTI_HEAD_NAMES, args, strict=False)), **kwargs}
        extras = [given[name] for name in ("bias_k", "bias_v", "static_k", "static_v", "key_padding_mask")]
        if given["need_weights"] or given["add_zero_attn"] or any(each is not None for each in extras):
            raise ShardingError(
                "context_parallel needs MultiheadAttention to be called with need_weights=False, "
                "and cannot honour key_padding_mask, add_bias_kv or add_zero_attn"
            )
        inputs = [given["query"], given["key"], given["value"]]
        bias = given["in_proj_bias"]
        separate = [given["q_proj_weight"], given["k_proj_weight"], given["v_proj_weight"]]
        weights = separate if given["use_separate_proj_weight"] else given["in_proj_weight"].chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        query, key, value = (
            F.linear(inputs[at], weights[at], biases[at]).unflatten(-1, (given["num_heads"], -1)).movedim(0, -2)
            for at in range(3)
        )
        # As in PyTorch, is_causal vouches for the mask, which is then not read.
        mask = None if given["is_causal"] else given["attn_mask"]
        result = self._attention(
            query, key, value, mask, given["dropout_p"] if given["training"] else 0.0, given["is_causal"]
        )
        return F.linear(result.movedim(-2, 0).flatten(-2), given["out_proj_weight"], given["out_proj_bias"]), None


recompute.carry_into_checkpoints(context_parallel)
local_attention.watch_scripts_and_traces(context_parallel)
# After a graph break, Dynamo would make a graph of each op's call of it, and the watcher would see no chain of them.
torch_private.skip_code(context_parallel.__torch_function__.__code__)
