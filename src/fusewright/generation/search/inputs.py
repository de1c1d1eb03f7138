"""Checks the tensors of a call, and makes of them the prompts that transformers would start from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.reads import Prompt, Source
from fusewright.generation.search.settings import Settings
from fusewright.support.errors import ArgumentError

Tokens = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Prompts:
    """The start of each row of a call. For an encoder-decoder, `tokens` are the decoder's."""

    tokens: Tokens  # [rows, length]
    mask: Mask  # False for padding
    sources: Sequence[Source | None]

    def reads(self) -> list[Prompt]:
        rows = zip(self.tokens.tolist(), self.mask.tolist(), self.sources, strict=True)
        return [Prompt(tokens, None if all(mask) else mask, source) for tokens, mask, source in rows]


def main_input(facts: Mapping[str, Any], inputs: Tensor | None, arguments: dict[str, Any]) -> Any:
    """The first argument of `generate`, or the keyword that stands for it, which is taken out of `arguments`."""
    name = "input_features" if _takes_features(facts) else "input_ids"
    given = [each for each in (inputs, arguments.pop("inputs", None), arguments.pop(name, None)) if each is not None]
    if len(given) > 1:
        raise ArgumentError(f"generate got both inputs and {name}; pass only one")
    return given[0] if given else None


def decoder_prompts(facts: Mapping[str, Any], settings: Settings, input_ids: Any, attention_mask: Any) -> Prompts:
    """The prompts of a model that has no encoder."""
    tokens = _input_tokens(facts, settings, input_ids, facts["vocabulary"])
    mask = checked_mask("attention_mask", attention_mask, tokens.shape)
    if attention_mask is None and settings.pad_token_id not in (None, *settings.eos_token_id):
        mask = tokens != settings.pad_token_id
    return Prompts(tokens, mask, [None] * len(tokens))


def sources_of(facts: Mapping[str, Any], settings: Settings, inputs: Any, attention_mask: Any) -> list[Source]:
    """The encoder's input for each row. As in transformers, only a mask makes any of it padding."""
    source = facts["source"]
    if _takes_features(facts):
        features = checked_features(facts, inputs)
        if list(features.shape[1:]) != list(source["shape"]):
            raise ArgumentError(
                f"each row of input_features must have shape {source['shape']}, but got {_kind(inputs)}"
            )
        if attention_mask is not None and not (isinstance(attention_mask, Tensor) and attention_mask.all()):
            raise ArgumentError("generate does not support an attention_mask that hides some of input_features")
        return [Source(row) for row in features]
    tokens = _input_tokens(facts, settings, inputs, source["vocabulary"])
    mask = checked_mask("attention_mask", attention_mask, tokens.shape)
    return [_source(row, seen, source["max_length"]) for row, seen in zip(tokens, mask, strict=True)]


def started_prompts(
    facts: Mapping[str, Any], settings: Settings, sources: Sequence[Source], input_ids: Any, attention_mask: Any
) -> Prompts:
    """The prompts of an encoder-decoder: its start token, and then the decoder's `input_ids` if there are any."""
    start = start_token(facts, settings)
    starts = np.full((len(sources), 1), start, np.int64)
    tokens = starts if input_ids is None else checked_tokens("decoder_input_ids", input_ids, facts["vocabulary"])
    if len(tokens) != len(sources):
        raise ArgumentError(f"decoder_input_ids has {len(tokens)} rows, but the encoder's input has {len(sources)}")
    mask = checked_mask("decoder_attention_mask", attention_mask, tokens.shape)
    if (tokens[:, 0] != start).all():
        tokens = np.hstack([starts, tokens])
        mask = np.hstack([np.ones_like(starts, bool), mask])
    return Prompts(tokens, mask, sources)


def start_token(facts: Mapping[str, Any], settings: Settings) -> int:
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if start is None:
        raise ArgumentError("an encoder-decoder needs decoder_start_token_id or bos_token_id, and neither is set")
    check_known("decoder_start_token_id", [start], facts["vocabulary"])
    return start


def checked_tokens(name: str, given: Any, vocabulary: int) -> Tokens:
    if not isinstance(given, Tensor) or given.dtype not in (torch.int64, torch.int32) or given.dim() != 2:
        raise ArgumentError(f"{name} must be a tensor of integers, [rows, tokens], but got {_kind(given)}")
    if not given.numel():
        raise ArgumentError(f"{name} must hold a token, but has shape {list(given.shape)}")
    tokens = given.numpy(force=True).astype(np.int64)
    check_known(name, [tokens.min(), tokens.max()], vocabulary)
    return tokens


def check_known(name: str, tokens: Iterable[Any], vocabulary: int) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise ArgumentError(f"{name} holds the token {token}, but the model knows only 0 to {vocabulary - 1}")


def checked_mask(name: str, given: Any, shape: tuple[int, ...]) -> Mask:
    if given is None:
        return np.ones(shape, bool)
    if not isinstance(given, Tensor) or given.shape != shape:
        raise ArgumentError(f"{name} must be a tensor of shape {list(shape)}, but got {_kind(given)}")
    return given.ne(0).numpy(force=True)


def checked_features(facts: Mapping[str, Any], given: Any) -> Tensor:
    dimensions = 1 + len(facts["source"]["shape"])
    if not isinstance(given, Tensor) or not given.is_floating_point() or given.dim() != dimensions or not given.numel():
        raise ArgumentError(
            f"input_features must be a tensor of floats with {dimensions} dimensions, none of them empty, "
            f"but got {_kind(given)}"
        )
    _check_rows(facts, "input_features", len(given))
    return given.detach().cpu()


def _takes_features(facts: Mapping[str, Any]) -> bool:
    return bool(facts.get("source")) and facts["source"]["kind"] == "features"


def _input_tokens(facts: Mapping[str, Any], settings: Settings, input_ids: Any, vocabulary: int) -> Tokens:
    if input_ids is None:
        if settings.bos_token_id is None:
            raise ArgumentError("generate needs input_ids, or a bos_token_id to start from")
        check_known("bos_token_id", [settings.bos_token_id], vocabulary)
        return np.array([[settings.bos_token_id]], np.int64)
    tokens = checked_tokens("input_ids", input_ids, vocabulary)
    _check_rows(facts, "input_ids", len(tokens))
    return tokens


def _check_rows(facts: Mapping[str, Any], name: str, rows: int) -> None:
    if rows > facts["batch_size"]:
        raise ArgumentError(f"{name} has {rows} rows, but the Generator's batch_size is {facts['batch_size']}")


def _source(tokens: Tokens, mask: Mask, limit: int) -> Source:
    """One row of an encoder's tokens, less the padding on its right, which changes nothing."""
    if not mask.any():
        raise ArgumentError("attention_mask hides the whole of a row of input_ids")
    length = int(mask.nonzero()[0][-1]) + 1
    if length > limit:
        raise ArgumentError(f"input_ids has a row of {length} tokens, but the Generator's encoder takes only {limit}")
    seen = mask[:length].tolist()
    return Source(torch.from_numpy(tokens[:length]), None if all(seen) else seen)


def _kind(given: Any) -> str:
    return f"{given.dtype}{list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
