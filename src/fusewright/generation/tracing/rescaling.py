"""Rotary positions whose frequencies change once a text is long enough: LongRoPE and dynamic RoPE.

Past that switch, a token's key depends on the length of the text that it was read with. A Generator reads a prompt in
chunks and keeps keys between calls, so its keys would not be those of transformers. Up to the switch the frequencies
are constants, and such a model is like any other.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from fusewright.support.errors import CaptureError


@dataclass(frozen=True)
class _Rescaling:
    """One set of frequencies of a rotary module. It has a set for each type of layer, or one with no type."""

    module: Any
    layer_type: str | None
    rope_type: str

    @property
    def switch(self) -> int:
        """The most tokens for which the first frequencies hold."""
        if self.rope_type != "longrope":
            return int(self.module.original_max_seq_len)
        parameters = self.module.config.rope_parameters
        if self.layer_type is not None:
            parameters = parameters[self.layer_type]
        return int(parameters["original_max_position_embeddings"])


def _rescalings(model: nn.Module) -> Iterator[_Rescaling]:
    """Asks the modules, as transformers does, since a config may be nested, or overruled by its model."""
    for module in model.modules():
        declared = getattr(module, "rope_type", None)
        by_layer_type = declared if isinstance(declared, dict) else {None: declared}
        for layer_type, rope_type in by_layer_type.items():
            if isinstance(rope_type, str) and (rope_type == "longrope" or "dynamic" in rope_type):
                yield _Rescaling(module, layer_type, rope_type)


def refuse_rescaling(model: nn.Module, max_length: int) -> None:
    """Raises if a text of `max_length` tokens passes a switch."""
    first = min(_rescalings(model), key=lambda each: each.switch, default=None)
    if first is not None and first.switch < max_length:
        raise CaptureError(
            f"{type(model).__name__} rescales its positions once a text has over {first.switch} tokens "
            f"(rope_type={first.rope_type!r}), so its keys depend on the length and a Generator cannot cache them; "
            f"compile with max_length={first.switch} or less, or use torch.compile"
        )


@contextlib.contextmanager
def first_frequencies(model: nn.Module) -> Iterator[None]:
    """Holds each module to the frequencies of a short text, so that it neither tests the length nor updates itself."""
    with contextlib.ExitStack() as undo:

        def assign(module: Any, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for each in list(_rescalings(model)):
            if each.layer_type is None:
                prefix = ""
                assign(each.module, "rope_type", "default")
            else:
                prefix = f"{each.layer_type}_"
                assign(each.module, "rope_type", each.module.rope_type | {each.layer_type: "default"})
            # The model's last call may have been a long one.
            assign(each.module, f"{prefix}inv_freq", getattr(each.module, f"{prefix}original_inv_freq"))
        yield
