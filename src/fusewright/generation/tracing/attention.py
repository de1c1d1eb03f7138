"""Takes over a model's attention and masks, through transformers' interfaces for them, so that texts can share a step.

The model sees `[rows, heads, count, length]` scores, in which key `j` of a token is the j-th of that token's own text.
Keys are cached as attention gets them. So layers that share their keys share a pool, and latent ones are held expanded.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import masking_utils, modeling_utils

from fusewright.generation.contract import BLOCK, LEAST_SIZE
from fusewright.generation.tracing.arguments import Side, Tokens
from fusewright.generation.tracing.pools import Pool, PoolFormat, Visible
from fusewright.support.errors import CaptureError

IMPLEMENTATIONS = ("sdpa", "eager")
_PROBED_KEYS = 4
# Scores near 0 show a sink, and those near 40 a cap.
_PROBED_SCORES = (0, 40)

_replacements = contextvars.ContextVar[dict[str, Callable[..., Any]]]("replacements")


def by_token(heads_first: Tensor) -> Tensor:
    """`[rows, heads, count, width]` as `[token, heads, width]`."""
    return heads_first.transpose(1, 2).flatten(0, 1)


def format_of(keys: Any, values: Any) -> PoolFormat:
    if keys.shape[1] != values.shape[1] or keys.dtype != values.dtype:
        raise CaptureError("its keys and values differ in their heads or their dtype")
    return PoolFormat(int(keys.shape[1]), int(keys.shape[3]), int(values.shape[3]), keys.dtype)


def check_new_keys(tokens: Tokens, *keys_and_values: Tensor) -> None:
    if any((each.shape[0], each.shape[2]) != tuple(tokens.ids.shape) for each in keys_and_values):
        raise CaptureError("a Generator caches one key for each token, but the model makes another number of them")


class Cached:
    """Stands for all the keys or values of a layer. A model may ask their shape, and pass them to attention.

    They are the `new` ones and those before them, or else a source's, which are in a `pool` already.
    """

    def __init__(self, shape: tuple[Any, ...], dtype: torch.dtype, new: Tensor | None = None, pool: Any = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = torch.device("cpu")
        self.new = new
        self.pool = pool

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, where: object) -> "Cached":
        if where not in (self.device, self.dtype):
            raise CaptureError("it converts its cached keys")
        return self


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Lets `replacing` work. It surrounds tracing, since a trace that changed transformers' tables would be refused."""
    attentions = modeling_utils.ALL_ATTENTION_FUNCTIONS
    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS

    def intercepted(kind: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            replacements = _replacements.get(None)
            return own(*args, **kwargs) if replacements is None else replacements[kind](own, *args, **kwargs)

        return function

    find = attentions.get_interface
    with contextlib.ExitStack() as undo:
        undo.enter_context(
            mock.patch.object(attentions, "get_interface", lambda *args: intercepted("attention", find(*args)))
        )
        for name in IMPLEMENTATIONS:
            undo.callback(masks.__setitem__, name, masks[name])
            masks[name] = intercepted("mask", masks[name])
        yield


@contextlib.contextmanager
def replacing(attend: Callable[..., Any], make_mask: Callable[..., Any]) -> Iterator[None]:
    """Replaces transformers' attention and masks, for this thread alone. Each is first given what it replaces."""
    token = _replacements.set({"attention": attend, "mask": make_mask})
    try:
        yield
    finally:
        _replacements.reset(token)


def is_sdpa(function: Callable[..., Any]) -> bool:
    return function is modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]


def dense_attention(
    own: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Any:
    """Gives the answers of the model's own function, but asks nothing about sizes, since each would be a guard."""
    mask = args[0] if args else options.get("attention_mask")
    is_plain = all(options.get(name) is None for name in ("position_bias", "softcap", "s_aux"))
    if mask is None or not is_sdpa(own) or not is_plain:
        return own(module, query, key, value, *args, **options)
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=options.get("scaling"), enable_gqa=True
    )
    return result.transpose(1, 2).contiguous(), None


def dense_mask(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return own(*args, **options | {"allow_is_causal_skip": False})


class PagedAttention:
    """The attention of one step. `next_pool` gives the pool for each new pair of keys and values, in order."""

    def __init__(self, tokens: Tokens, next_pool: Callable[[PoolFormat], Pool], *, probes: bool) -> None:
        self._tokens = tokens
        self._next_pool = next_pool
        self._probes = probes
        self._slots = tokens.slots()
        self._stored: list[tuple[Any, Any, Pool]] = []
        self._masks: list[tuple[Tensor | None, Side, Visible]] = []

    @property
    def stores(self) -> int:
        return len(self._stored)

    def make_mask(self, own: Callable[..., Any], *, mask_function: Any, **options: Any) -> Tensor:
        tokens = self._tokens
        is_cross = mask_function is masking_utils.bidirectional_mask_function
        side = tokens.source if tokens.source is not None and is_cross else tokens.own
        seen = self._seen(side, mask_function)
        dtype = options["dtype"]
        # A model may add the mask to something, so it has the form that the model expects.
        is_additive = own is masking_utils.eager_mask
        mask = torch.where(seen, torch.zeros((), dtype=dtype), torch.finfo(dtype).min) if is_additive else seen
        self._masks.append((mask, side, Visible(seen.flatten(0, 2))))
        return mask

    def _seen(self, side: Side, mask_function: Callable[..., Tensor]) -> Tensor:
        """`[rows, 1, count, length]`."""
        places = self._tokens.places
        rows = torch.arange(places.shape[0]).view(-1, 1, 1, 1)
        head = torch.zeros(1, 1, 1, 1, dtype=torch.int64)
        allowed = mask_function(rows, head, places[:, None, :, None], torch.arange(side.length).view(1, 1, 1, -1))
        return side.mask[side.owners][:, None] & allowed

    def attend(
        self, own: Callable[..., Any], module: Any, query: Tensor, key: Any, value: Any, *args: Any, **options: Any
    ) -> Any:
        mask = args[0] if args else options.get("attention_mask")
        pool, side = self._pool_of(key, value)
        rows, _, count, width = query.shape
        scale = options.get("scaling")
        terms: dict[str, Any] = {"scale": width**-0.5 if scale is None else float(scale)}
        if not is_sdpa(own):
            terms |= {"softcap": options.get("softcap"), "sinks": options.get("s_aux")}
            if self._probes:
                _probe(functools.partial(own, module), query.shape[1], pool.form, terms, options)
        if (bias := options.get("position_bias")) is not None:
            terms["bias"] = bias.expand(rows, -1, count, side.length).transpose(0, 1).flatten(1, 2)
        visible = self._visible(mask, side)
        result = pool.attend(by_token(query), side.owners.flatten(), side.tables, visible, **terms)
        return result.unflatten(0, (rows, count)), None

    def _pool_of(self, key: Any, value: Any) -> tuple[Pool, Side]:
        tokens = self._tokens
        if isinstance(key, Cached) and key.pool is not None and tokens.source is not None:
            return key.pool, tokens.source
        for known_key, known_value, pool in self._stored:
            if known_key is key and known_value is value:
                return pool, tokens.own
        keys: Any = key.new if isinstance(key, Cached) else key
        values: Any = value.new if isinstance(value, Cached) else value
        check_new_keys(tokens, keys, values)
        pool = self._next_pool(format_of(keys, values))
        pool.store(self._slots, by_token(keys), by_token(values))
        self._stored.append((key, value, pool))
        return pool, tokens.own

    def _visible(self, mask: Tensor | None, side: Side) -> Visible:
        for known, known_side, visible in self._masks:
            if known is mask and known_side is side:
                return visible
        if mask is not None:
            raise CaptureError("it changes the masks that transformers makes")
        is_own = side is self._tokens.own
        function: Any = masking_utils.causal_mask_function if is_own else masking_utils.bidirectional_mask_function
        self._masks.append((None, side, Visible(self._seen(side, function).flatten(0, 2))))
        return self._masks[-1][2]


def _probe(own: Callable[..., Any], heads: int, form: PoolFormat, terms: dict[str, Any], options: Any) -> None:
    """Refuses a model's eager attention if it does more than its arguments say, as with a cap of its own."""
    random = torch.Generator().manual_seed(0)
    form = PoolFormat(form.heads, form.key_width, form.value_width, torch.float32)
    options = {name: each for name, each in options.items() if name != "attention_mask"}
    if options.get("position_bias") is not None:
        options["position_bias"] = torch.randn(1, heads, 1, _PROBED_KEYS, generator=random)
        terms = terms | {"bias": options["position_bias"][0]}
    for middle in _PROBED_SCORES:
        query = torch.ones(1, heads, 1, form.key_width) / (form.key_width * terms["scale"])
        key = torch.randn(1, form.heads, _PROBED_KEYS, 1, generator=random).expand(-1, -1, -1, form.key_width) + middle
        value = torch.randn(1, form.heads, _PROBED_KEYS, form.value_width, generator=random)
        wanted = own(query, key, value, attention_mask=torch.zeros(1, 1, 1, _PROBED_KEYS), **options)[0]
        pool = Pool(form, form.empty(LEAST_SIZE))
        pool.store(torch.arange(_PROBED_KEYS), by_token(key), by_token(value))
        tables = torch.zeros(LEAST_SIZE, BLOCK, dtype=torch.int64)
        visible = Visible(torch.ones(1, _PROBED_KEYS, dtype=torch.bool))
        got = pool.attend(by_token(query), tables[0, :1], tables, visible, **terms)
        if not torch.allclose(got, wanted[0].float(), atol=1e-3):
            raise CaptureError("its attention has a formula of its own")
