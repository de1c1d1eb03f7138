"""Checks a prompt, and gives it the mask and the positions that transformers would."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.generation.conversations import MASK, POSITIONS, TOKENS, Text
from fusewright.generation.search.settings import Settings
from fusewright.support.errors import ArgumentError


def checked_text(
    input_ids: Tensor, mask: Tensor | None, settings: Settings, facts: Mapping[str, Any], stop_at: int | None
) -> Text:
    """A prompt's text, with room for the answer. `facts` are the Generator's, and `stop_at` a criterion's length."""
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32) or input_ids.dim() != 2:
        came = (
            f"{input_ids.dtype}{list(input_ids.shape)}" if isinstance(input_ids, Tensor) else type(input_ids).__name__
        )
        raise ArgumentError(f"input_ids must be a tensor of integers, [rows, tokens], but got {came}")
    rows, prompt = input_ids.shape
    words = facts["vocabulary"]
    if not rows or not prompt:
        raise ArgumentError(f"input_ids must hold a token, but has shape {list(input_ids.shape)}")
    if rows > facts["batch_size"]:
        raise ArgumentError(f"input_ids has {rows} rows, but the Generator's batch_size is {facts['batch_size']}")
    longest = settings.longest(prompt, facts["max_length"], stop_at)
    tokens = input_ids.numpy(force=True)
    unknown = tokens[(tokens < 0) | (tokens >= words)]
    if unknown.size:
        raise ArgumentError(f"input_ids holds the token {unknown[0]}, but the model knows only 0 to {words - 1}")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != input_ids.shape):
        came = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise ArgumentError(f"attention_mask must be a tensor of shape {list(input_ids.shape)}, but got {came}")
    text = np.ones((3, rows, longest), np.int64)
    text[TOKENS, :, :prompt] = tokens
    if mask is not None:
        text[MASK, :, :prompt] = mask.ne(0).numpy(force=True)
    elif settings.pad_token_id not in (None, *settings.eos_token_id):
        text[MASK, :, :prompt] = tokens != settings.pad_token_id
    seen = text[MASK, :, :prompt]
    text[POSITIONS, :, :prompt] = (seen.cumsum(1) - 1) * seen
    text[POSITIONS, :, prompt:] = text[POSITIONS, :, prompt - 1 : prompt] + np.arange(1, longest - prompt + 1)
    return text
