"""The layers of the cache that a model is handed in a step.

Each is a copy of the layer that the model makes for itself, so it is of the class that the model expects, with the
methods that hold or count keys replaced.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.generation.tracing.arguments import Side, Tokens
from fusewright.generation.tracing.attention import Cached, by_token, check_new_keys, format_of
from fusewright.generation.tracing.past import Past
from fusewright.generation.tracing.pools import Pool, PoolFormat
from fusewright.support.errors import CaptureError

# By name, since not every release of transformers has all of them.
KNOWN_CLASSES = frozenset(
    {
        *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
        *("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer"),
        *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    }
)
# The last two are of sparse attention: what its indexer keeps of each group of tokens, and the group that is not full.
_KINDS_OF_STATE = ("conv_states", "recurrent_states", "compressed_states", "compression_tails")
Update = Callable[[Tensor, Tensor], tuple[Any, Any]]


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def places_of_states(layers: Sequence[Any]) -> Iterator[tuple[str, dict[Any, Tensor], Any]]:
    """For each state: its kind, the dict that holds it, and its key there."""
    for layer in layers:
        for kind in _KINDS_OF_STATE:
            held = getattr(layer, kind, {})
            yield from ((kind, held, key) for key, each in held.items() if each is not None)


def copy_of(own: Any, update: Update, past: Any, mask_sizes: tuple[Any, Any]) -> Any:
    """A layer that stores keys by `update`, and has `past` tokens. Its states are yet to be filled in."""
    layer = copy.copy(own)
    for name, value in vars(own).items():
        if isinstance(value, dict):
            setattr(layer, name, dict(value))
        elif isinstance(value, Tensor):
            setattr(layer, name, None if value.dim() else torch.zeros((), dtype=value.dtype))

    def update_and_show(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        layer.keys, layer.values = update(keys, values)
        return layer.keys, layer.values

    def compress(states: Tensor, counts: Tensor, new: Any, group_size: int = 1, *args: Any, **options: Any) -> Tensor:
        """The state has room for the longest text, and the model is shown the part that is filled."""
        whole: Tensor = type(own).update_compressed_states(layer, states, counts, new, group_size, *args, **options)
        return whole[:, : (counts.shape[1] + group_size - 2) // group_size]

    if has_keys(own):
        layer.update = update_and_show
        layer.keys = layer.values = torch.empty(0)
    layer.is_initialized = has_keys(own)
    layer.update_compressed_states = compress
    layer.get_seq_length = lambda: past
    layer.get_mask_sizes = lambda _: mask_sizes
    return layer


def paged_layer(own: Any, tokens: Tokens, *, shows_length: bool) -> Any:
    """It leaves storing to attention. It shows stand-ins for all keys, or else the new keys, to be worked on."""
    length = tokens.own.length

    def update(*new: Tensor) -> Any:
        if not shows_length:
            return new
        return tuple(Cached((*each.shape[:2], length, each.shape[3]), each.dtype, new=each) for each in new)

    # Masks ignore this size. One beyond the new tokens spares transformers from asking whether it must pad up to it.
    return copy_of(own, update, Past(tokens.places), (length + tokens.ids.shape[1], 0))


def dense_layer(own: Any, tokens: Tokens, next_pool: Callable[[PoolFormat], Pool]) -> Any:
    """It shows a copy of the keys of the step's only text, and in a sliding layer only of its window."""
    length = tokens.own.length
    count = tokens.ids.shape[1]
    window = getattr(own, "sliding_window", None)
    first = 0 if window is None else torch.sym_max(length - count - window + 1, 0)

    def update(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        check_new_keys(tokens, keys, values)
        pool = next_pool(format_of(keys, values))
        pool.store(tokens.slots(), by_token(keys), by_token(values))
        slots = tokens.own.all_slots()
        # Counted from the end, the window can be proved to hold a key.
        return _gathered(pool, slots if window is None else slots[-(count + window - 1) :])

    return copy_of(own, update, length - count, (length - first, first))


def _gathered(pool: Pool, slots: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = pool.gather(slots)
    return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]


def source_layer(own: Any, side: Side, pool: Pool, *, is_paged: bool) -> Any:
    """It shows the keys of sources that have been stored."""

    def refuse(*_: Tensor) -> Any:
        raise CaptureError("it projects the encoder's results again for each token")

    layer = copy_of(own, refuse, side.length, (side.length, 0))
    form = pool.form
    if is_paged:
        shapes = ((side.owners.shape[0], form.heads, side.length, each) for each in (form.key_width, form.value_width))
        layer.keys, layer.values = (Cached(each, form.dtype, pool=pool) for each in shapes)
    else:
        layer.keys, layer.values = _gathered(pool, side.all_slots())
    return layer


def storing_layer(own: Any, pool: Pool, slots: Tensor) -> Any:
    """It is empty, and stores the keys that the model makes of an encoder's results."""

    def update(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        pool.store(slots, by_token(keys), by_token(values))
        return keys, values

    return copy_of(own, update, 0, (slots.shape[0], 0))


def load_states(layers: Sequence[Any], states: Sequence[Tensor], tokens: Tokens) -> None:
    """Gives each row its state. A text that has none starts from zeros, as if padding had come before it."""
    is_new = tokens.places[:, 0] == 0
    for (_, held, key), pool in zip(places_of_states(layers), states, strict=True):
        held[key] = pool[tokens.states[:, 0]].masked_fill(is_new.view(-1, *[1] * (pool.dim() - 1)), 0)


def store_states(layers: Sequence[Any], states: Sequence[Tensor], tokens: Tokens) -> None:
    for (_, held, key), pool in zip(places_of_states(layers), states, strict=True):
        pool.index_copy_(0, tokens.states[:, 0], held[key].to(pool.dtype))
