"""Rotary positions whose frequencies change once a text is long enough: LongRoPE and dynamic RoPE.

LongRoPE has two sets of frequencies, and a step is told which one each token takes. Dynamic RoPE has other frequencies
for each length past its switch, so a Generator serves it only up to there.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_rope_utils

from fusewright.support.errors import CaptureError


@dataclass(frozen=True)
class _Frequencies:
    """One set of frequencies of a rotary module. It has a set for each type of layer, or one with no type."""

    module: Any
    layer_type: str | None
    rope_type: str

    @property
    def prefix(self) -> str:
        return "" if self.layer_type is None else f"{self.layer_type}_"

    @property
    def switch(self) -> int:
        """The most tokens for which the first frequencies hold."""
        if self.rope_type != "longrope":
            return int(self.module.original_max_seq_len)
        parameters = self.module.config.rope_parameters
        if self.layer_type is not None:
            parameters = parameters[self.layer_type]
        return int(parameters["original_max_position_embeddings"])

    def for_long_texts(self) -> Tensor:
        make: Any = modeling_rope_utils.ROPE_INIT_FUNCTIONS[self.rope_type]
        frequencies: Tensor = make(self.module.config, "cpu", seq_len=self.switch + 1, layer_type=self.layer_type)[0]
        return frequencies


def _changing_frequencies(model: nn.Module) -> Iterator[_Frequencies]:
    """Asks the modules, as transformers does, since a config may be nested, or overruled by its model."""
    for module in model.modules():
        declared = getattr(module, "rope_type", None)
        by_layer_type = declared if isinstance(declared, dict) else {None: declared}
        for layer_type, rope_type in by_layer_type.items():
            if isinstance(rope_type, str) and (rope_type == "longrope" or "dynamic" in rope_type):
                yield _Frequencies(module, layer_type, rope_type)


class Rescaling:
    """How a model rescales within `max_length` tokens. `switch` is the most tokens for which it does not, or None."""

    def __init__(self, model: nn.Module, max_length: int) -> None:
        self._all = list(_changing_frequencies(model))
        self._reached = [each for each in self._all if each.switch < max_length]
        self._for_long_texts: dict[nn.Module, nn.Module] = {}
        first = min(self._reached, key=lambda each: each.switch, default=None)
        self.switch = None if first is None else first.switch
        for each in self._reached:
            if each.rope_type != "longrope" or each.switch != self.switch:
                raise CaptureError(
                    f"{type(model).__name__} rescales its positions once a text has over {each.switch} tokens "
                    f"(rope_type={each.rope_type!r}), so its keys depend on the length and a Generator cannot cache "
                    f"them; compile with max_length={each.switch} or less, or use torch.compile"
                )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds each module to the frequencies of a short text, so that it neither tests the length nor changes."""
        with contextlib.ExitStack() as undo:

            def assign(module: Any, name: str, value: object) -> None:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)

            for each in self._all:
                module = each.module
                is_typed = each.layer_type is not None
                assign(module, "rope_type", module.rope_type | {each.layer_type: "default"} if is_typed else "default")
                # The model's last call may have been a long one.
                assign(module, f"{each.prefix}inv_freq", getattr(module, f"{each.prefix}original_inv_freq"))
            self._for_long_texts = {each.module: copy.deepcopy(each.module) for each in self._reached}
            for each in self._reached:
                setattr(self._for_long_texts[each.module], f"{each.prefix}inv_freq", each.for_long_texts())
            yield

    @contextlib.contextmanager
    def choosing_by(self, is_rescaled: Tensor) -> Iterator[None]:
        """While they are `held`, has the modules give each token the cosines and sines of its own set."""

        def choose(twin: nn.Module, _: nn.Module, args: Any, kwargs: Any, short: Any) -> Any:
            pairs = zip(twin.forward(*args, **kwargs), short, strict=True)
            return tuple(torch.where(is_rescaled[..., None], *pair) for pair in pairs)

        with contextlib.ExitStack() as undo:
            for module, twin in self._for_long_texts.items():
                undo.enter_context(module.register_forward_hook(functools.partial(choose, twin), with_kwargs=True))
            yield
