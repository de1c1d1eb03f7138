"""Which sizes of a transformers model's inputs vary from call to call, and how far.

    inputs = tokenizer(["two texts", "of which one is longer"], padding=True, return_tensors="pt")
    program = fusewright.compile(model, (), inputs, dynamic_shapes(model, inputs))

transformers gives an input the same name in every model, so the name says what its dimensions are.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

BATCH = "batch"
LENGTH = "length"
DECODER_LENGTH = "decoder_length"
SAMPLES = "samples"

_TOKENS = ("input_ids", "inputs_embeds")
_OF_EACH_TOKEN = (
    *_TOKENS,
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "global_attention_mask",
    "special_tokens_mask",
    "bbox",
)
_DECODER = "decoder_"
# A config whose `n_positions` is a limit also gives it under the first of these. In T5's, it is one that nothing reads.
_NAMES_OF_POSITIONS = ("max_position_embeddings", "max_seq_len")


def most_tokens(model: torch.nn.Module) -> int | None:
    """The length that a model has positions for, or None if its config states none, as T5's does.

    `model` is one of transformers, or any module that holds one.
    """
    configs: Iterator[Any] = (getattr(each, "config", None) for each in model.modules())
    config = next((each.get_text_config() for each in configs if hasattr(each, "get_text_config")), None)
    stated = (getattr(config, name, None) for name in _NAMES_OF_POSITIONS)
    positions = next((each for each in stated if isinstance(each, int) and each > 0), None)
    if positions is None:
        return None
    # RoBERTa and its kin count positions from after the index of padding.
    tables = (each for name, each in model.named_modules() if name.endswith("position_embeddings"))
    padding = next((each.padding_idx for each in tables if isinstance(each, torch.nn.Embedding)), None)
    return positions if padding is None else positions - padding - 1


def named_axes(inputs: Mapping[str, Any]) -> dict[str, dict[int, str]]:
    """For each tensor among a model's inputs, the names of its dimensions that vary. Those of one name are equal.

    The first input that has a dimension gives its size. One that differs from that, as a broadcast one does, is fixed.
    """
    tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
    sizes: dict[str, int] = {}
    axes = {}
    for name in sorted(tensors, key=lambda each: each.removeprefix(_DECODER) not in _TOKENS):
        pairs = zip(_usual_axes(name, tensors), tensors[name].shape, strict=False)
        axes[name] = {at: axis for at, (axis, size) in enumerate(pairs) if sizes.setdefault(axis, size) == size}
    return {name: axes[name] for name in tensors}


def _usual_axes(name: str, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    if name == "input_values" or (name == "attention_mask" and "input_values" in tensors):
        return (BATCH, SAMPLES) if tensors["input_values"].dim() == 2 else (BATCH,)
    if name.startswith(_DECODER) and name.removeprefix(_DECODER) in _OF_EACH_TOKEN:
        return BATCH, DECODER_LENGTH
    if name in _OF_EACH_TOKEN and any(each in tensors for each in _TOKENS):
        return BATCH, LENGTH
    return (BATCH,)


def dynamic_shapes(
    model: torch.nn.Module, inputs: Mapping[str, Any], max_length: int | None = None
) -> dict[str, dict[int, Any] | None]:
    """`dynamic_shapes` for `fusewright.compile`, by the names of the inputs. Each varying size must be 2 or more there.

    Any batch is allowed, and any length up to `max_length`, which is by default the model's own limit.
    """
    longest = max_length or most_tokens(model)
    dims = {
        BATCH: Dim(BATCH, min=1),
        LENGTH: Dim(LENGTH, min=1, max=longest),
        DECODER_LENGTH: Dim(DECODER_LENGTH, min=1, max=longest),
        # The least that a stack of convolutions takes shows only in tracing it.
        SAMPLES: Dim.AUTO,
    }
    axes = named_axes(inputs)
    return {name: {at: dims[axis] for at, axis in axes[name].items()} if name in axes else None for name in inputs}
