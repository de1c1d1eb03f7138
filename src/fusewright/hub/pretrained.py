"""A model on the Hugging Face hub or in a folder, read as data: none of its code is run, and no pickle unchecked."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from fusewright.hub.extras import require
from fusewright.program.archive.container import first_line, parse_json
from fusewright.support.errors import FusewrightError

# Left unsaid, `trust_remote_code` asks at the terminal.
AS_DATA = {"trust_remote_code": False}
_OWN_ATTENTIONS = (None, "eager", "sdpa")


class Pretrained:
    """A hub name or a folder. Each part is fetched when it is first asked for."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self.is_folder = Path(self.location).is_dir()

    @property
    def name(self) -> str:
        """What to call the model: its name on the hub, or its folder's."""
        return Path(self.location).resolve().name if self.is_folder else self.location

    def read_json(self, name: str) -> Any:
        """One of its files, or None if it has none of that name."""
        path = require("transformers.utils").cached_file(
            self.location, name, _raise_exceptions_for_missing_entries=False
        )
        if path is None:
            return None
        try:
            return parse_json(Path(path).read_bytes())
        except ValueError as error:
            raise FusewrightError(f"cannot read {name} of {self.location} ({first_line(error)})") from error

    @functools.cached_property
    def config(self) -> Any:
        transformers = require("transformers")
        entries = self.read_json("config.json")
        if not isinstance(entries, dict):
            raise FusewrightError(f"{self.location} is no model of transformers: it has no config.json")
        if "auto_map" in entries and entries.get("model_type") not in transformers.CONFIG_MAPPING:
            raise FusewrightError(f"{self.location} needs code of its own, and Fusewright never runs a model's code")
        return transformers.AutoConfig.from_pretrained(self.location, **AS_DATA)

    @property
    def model_options(self) -> dict[str, Any]:
        """What `from_pretrained` is told, so that the model's files cannot say otherwise."""
        # A config may name a repository of kernels as its attention, which transformers would fetch and import.
        return {**AS_DATA, "weights_only": True, "dtype": torch.float32, "attn_implementation": None}

    def model(self, auto_class: str) -> Any:
        """The model in float32, as the class of transformers with this name loads it: "AutoModelForCausalLM", say."""
        loader = getattr(require("transformers"), auto_class)
        model, notes = loader.from_pretrained(
            self.location, config=self.config, output_loading_info=True, **self.model_options
        )
        if missing := sorted(notes["missing_keys"]):
            raise FusewrightError(
                f"{self.location} was not trained for this task: it has no weights for {', '.join(missing[:4])}"
            )
        return model.eval()

    def tokenizer(self) -> Any:
        return require("transformers").AutoTokenizer.from_pretrained(self.location, **AS_DATA)

    def feature_extractor(self) -> Any:
        return require("transformers").AutoFeatureExtractor.from_pretrained(self.location, **AS_DATA)
