"""A model on the Hugging Face hub or in a folder, read as data: none of its code is run, and no pickle unchecked."""

import contextlib
import functools
import os
import pickle
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fusewright.hub.extras import require
from fusewright.program.archive.container import first_line, parse_json
from fusewright.support.errors import FusewrightError

# Left unsaid, `trust_remote_code` asks at the terminal.
AS_DATA = {"trust_remote_code": False}
# What `from_pretrained` is told, so that the model's files cannot say otherwise. A config may name a repository of
# kernels as an implementation, which transformers would fetch and import.
MODEL_OPTIONS = {
    **AS_DATA,
    "weights_only": True,
    "dtype": torch.float32,
    "attn_implementation": None,
    "experts_implementation": None,
}


class Pretrained:
    """A hub name or a folder. Each part is fetched when it is first asked for."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location) or os.curdir
        self.is_folder = Path(self.location).is_dir()

    @property
    def name(self) -> str:
        """What to call the model: its name on the hub, or its folder's."""
        return Path(self.location).resolve().name if self.is_folder else self.location

    def read_json(self, name: str, *, is_needed: bool = False) -> Any:
        """One of its files, or None if it has none of that name. With `is_needed`, the hub's refusal is an error."""
        find = require("transformers.utils").cached_file
        try:
            path = find(self.location, name, _raise_exceptions_for_missing_entries=is_needed)
        except OSError as error:
            what = "has no" if self.is_folder else "is no file or folder here, and the hub did not give its"
            raise FusewrightError(f"{self.location} {what} {name}") from error
        try:
            return None if path is None else parse_json(Path(path).read_bytes())
        except ValueError as error:
            raise FusewrightError(f"cannot read {name} of {self.location} ({first_line(error)})") from error

    @functools.cached_property
    def config(self) -> Any:
        return self.config_in("")

    def config_in(self, subfolder: str) -> Any:
        """The config of a model of transformers, if that can be loaded with no code but the library's."""
        transformers = require("transformers")
        # Its base is another model, whose files would be loaded unseen.
        if self.read_json(posixpath.join(subfolder, "adapter_config.json")) is not None:
            raise FusewrightError(f"{self.location} is an adapter; merge it into its base model, and save that")
        entries = self.read_json(posixpath.join(subfolder, "config.json"), is_needed=True)
        if not isinstance(entries, dict):
            raise FusewrightError(f"{self.location} is no model of transformers: it has no config.json")
        if "auto_map" in entries and entries.get("model_type") not in transformers.CONFIG_MAPPING:
            raise FusewrightError(f"{self.location} needs code of its own, and Fusewright never runs a model's code")
        # Those loaders fetch kernels from the hub, or unpickle classes of their own.
        if entries.get("quantization_config"):
            raise FusewrightError(f"{self.location} is already quantised; give the original model, and --quantize")
        return transformers.AutoConfig.from_pretrained(self.location, subfolder=subfolder, **AS_DATA)

    def model(self, auto_class: str) -> Any:
        """The model in float32, as the class of transformers with this name loads it: "AutoModelForCausalLM", say."""
        return self.trained(getattr(require("transformers"), auto_class), self.config)

    def trained(self, loader: Any, config: Any, subfolder: str = "", unused: tuple[str, ...] = ()) -> Any:
        """What a class loads, unless it would make up weights. Those that start as in `unused` may be missing."""
        with self.refusing_pickled_code():
            model, notes = loader.from_pretrained(
                self.location, config=config, subfolder=subfolder, output_loading_info=True, **MODEL_OPTIONS
            )
        if missing := sorted(each for each in notes["missing_keys"] if not each.startswith(unused)):
            raise FusewrightError(
                f"{self.location} was not trained for this task: it has no weights for {', '.join(missing[:4])}"
            )
        return model.eval()

    @contextlib.contextmanager
    def refusing_pickled_code(self) -> Iterator[None]:
        """Surrounds the loading of weights. PyTorch's own refusal advises to turn its check off."""
        try:
            yield
        except pickle.UnpicklingError:
            raise FusewrightError(
                f"{self.location} has a pickled checkpoint that is damaged, or that could run code"
            ) from None

    def tokenizer(self) -> Any:
        return require("transformers").AutoTokenizer.from_pretrained(self.location, **AS_DATA)

    def feature_extractor(self) -> Any:
        return require("transformers").AutoFeatureExtractor.from_pretrained(self.location, **AS_DATA)

    def image_processor(self) -> Any:
        """The one that works with pillow, and so needs no torchvision."""
        return require("transformers").AutoImageProcessor.from_pretrained(self.location, backend="pil", **AS_DATA)
