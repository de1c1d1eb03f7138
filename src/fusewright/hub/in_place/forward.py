"""Stands in for `forward` of a transformers model. The caller sees all of its result, padded positions too."""

import inspect
from typing import Any

import torch

from fusewright.hub import sizes
from fusewright.hub.extras import require
from fusewright.hub.in_place.programs import ProgramMethod
from fusewright.hub.in_place.replacement import Arguments, NotCompiledError

# The call that is made up. Its sizes are only hints.
_ROWS = 4
_TOKENS = 32
# A config has these too, and transformers takes None to mean its value.
_FLAGS = ("return_dict", "output_attentions", "output_hidden_states")


def _forward(model: Any, arguments: Arguments) -> Any:
    return model.forward(**arguments)


class Forward(ProgramMethod):
    def _answer(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments = self.by_name(args, kwargs)
        if arguments.get("output_attentions"):
            raise NotCompiledError("the call asks for attentions")
        return self.run(_forward, {name: each for name, each in arguments.items() if not self._is_default(name, each)})

    def _is_default(self, name: str, value: object) -> bool:
        """Whether to leave an argument out, so that calls which mean the same are of one kind."""
        if name in _FLAGS and value is getattr(self.model.config, name, None):
            return True
        return name in self.parameters and value is self.parameters[name].default

    def compile_ahead(self) -> None:
        if arguments := self._usual_arguments():
            self.guess(_forward, arguments, is_real=False)

    def _usual_arguments(self) -> Arguments:
        """What a pipeline would pass, as far as the config tells."""
        model = self.model
        config = model.config
        if model.main_input_name == "pixel_values" and isinstance(size := getattr(config, "image_size", None), int):
            shape = _ROWS, getattr(config, "num_channels", 3), size, size
            return {"pixel_values": torch.zeros(shape, dtype=model.dtype, device=model.device)}
        if model.main_input_name != "input_ids":
            return {}
        length = min(_TOKENS, sizes.most_tokens(model) or _TOKENS)
        ones = torch.ones(_ROWS, length, dtype=torch.int64, device=model.device)
        arguments: Arguments = {"input_ids": ones.clone(), "attention_mask": ones}
        if isinstance(end := getattr(config, "eos_token_id", None), int):
            arguments["input_ids"][:, -1] = end  # BART classifies by it
        tokenizer = require("transformers").TOKENIZER_MAPPING.get(type(config), None)
        if "token_type_ids" in inspect.getattr_static(tokenizer, "model_input_names", ()):
            arguments["token_type_ids"] = torch.zeros_like(ones)
        if "use_cache" in self.parameters and type(model).__name__.endswith("ForSequenceClassification"):
            arguments["use_cache"] = False
        return arguments
