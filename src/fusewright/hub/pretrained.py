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
from fusewright.program.archive.consistency import expect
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
# Where the libraries can neither fetch one of these nor find it cached, they go on with defaults, as if the model had
# none. So these are fetched first, by the hub's list of the model's files.
_SETTINGS = [
    *("config.json", "adapter_config.json", "generation_config.json", "preprocessor_config.json"),
    *("processor_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]*_*/*.json"),
]
# What a tokenizer of any class may be read from.
_ANY_VOCABULARY = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model")


class Pretrained:
    """A hub name or a folder. Each part is fetched when it is first asked for."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location) or os.curdir
        self.is_folder = Path(self.location).is_dir()

    @property
    def name(self) -> str:
        """What to call the model: its name on the hub, or its folder's."""
        return Path(self.location).resolve().name if self.is_folder else self.location

    @functools.cached_property
    def _folder(self) -> Path:
        """Where its settings are: its own folder, or one in the hub's cache that has all of `_SETTINGS` that exist."""
        if self.is_folder:
            return Path(self.location)
        hub = require("huggingface_hub")
        try:
            folder = hub.snapshot_download(self.location, allow_patterns=_SETTINGS)
        except Exception as error:  # the client lets through those of its HTTP library
            message = f"{self.location} is no file or folder here, and the hub did not give its files"
            raise FusewrightError(message) from error
        # Where the hub fails, the client gives what is cached, and checks that only if it has the list of files.
        if not hub.is_offline_mode():
            try:
                hub.get_cached_repo_tree(self.location)
            except hub.errors.CachedRepoTreeNotFoundError:
                raise FusewrightError(
                    f"the hub did not list the files of {self.location}, so those in its cache may not be all; "
                    "try again, or set HF_HUB_OFFLINE=1 to use them as they are"
                ) from None
        return Path(folder)

    def read_json(self, name: str, kind: type = dict) -> Any:
        """One of its settings files, which must hold a `kind`, or None if it has none of that name."""
        path = self._folder / name
        try:
            return expect(parse_json(path.read_bytes()), kind, "its content") if path.exists() else None
        except (TypeError, ValueError) as error:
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
        entries = self.read_json(posixpath.join(subfolder, "config.json"))
        if entries is None:
            raise FusewrightError(f"{self.location} is no model of transformers: it has no config.json")
        if "auto_map" in entries and entries.get("model_type") not in transformers.CONFIG_MAPPING:
            raise FusewrightError(f"{self.location} needs code of its own, and Fusewright never runs a model's code")
        if "pretrained_cfg" in entries or entries.get("model_type") == "timm_wrapper":
            raise FusewrightError(f"{self.location} is a model of timm, which is no task; fusewright.compile takes one")
        # Those loaders fetch kernels from the hub, or unpickle classes of their own.
        if entries.get("quantization_config"):
            raise FusewrightError(f"{self.location} is already quantised; give the original model, and --quantize")
        return self._part("config", "AutoConfig", subfolder=subfolder)

    def model(self, auto_class: str) -> Any:
        """The model in float32, as the class of transformers with this name loads it: "AutoModelForCausalLM", say."""
        self.read_json("generation_config.json")  # transformers takes a damaged one for none
        return self.trained(getattr(require("transformers"), auto_class), self.config)

    def trained(self, loader: Any, config: Any, subfolder: str = "", unused: tuple[str, ...] = ()) -> Any:
        """What a class loads, unless it would make up weights. Those that start as in `unused` may be missing."""
        with self.loading("weights"):
            model, notes = loader.from_pretrained(
                self.location, config=config, subfolder=subfolder, output_loading_info=True, **MODEL_OPTIONS
            )
        if missing := sorted(each for each in notes["missing_keys"] if not each.startswith(unused)):
            raise FusewrightError(
                f"{self.location} was not trained for this task: it has no weights for {', '.join(missing[:4])}"
            )
        return model.eval()

    @contextlib.contextmanager
    def loading(self, what: str) -> Iterator[None]:
        """Surrounds a library's loader, whose errors say neither which model nor which part of it is at fault."""
        try:
            yield
        except pickle.UnpicklingError:  # PyTorch's own refusal advises to turn its check off
            raise FusewrightError(
                f"{self.location} has a pickled checkpoint that is damaged, or that could run code"
            ) from None
        except Exception as error:
            raise FusewrightError(f"cannot load the {what} of {self.location}: {str(error).strip()}") from error

    def tokenizer(self) -> Any:
        tokenizer = self._part("tokenizer", "AutoTokenizer")
        self.check_vocabulary(tokenizer)
        return tokenizer

    def check_vocabulary(self, tokenizer: Any, subfolder: str = "") -> None:
        """With no files for it, transformers makes a tokenizer to which every word is unknown."""
        names = [*tokenizer.vocab_files_names.values()]
        if names and not any((self._folder / subfolder / each).exists() for each in (*names, *_ANY_VOCABULARY)):
            raise FusewrightError(f"{self.location} has no tokenizer; save the model's own there with save_pretrained")

    def feature_extractor(self) -> Any:
        return self._part("feature extractor", "AutoFeatureExtractor")

    def image_processor(self) -> Any:
        """The one that works with pillow, and so needs no torchvision."""
        return self._part("image processor", "AutoImageProcessor", backend="pil")

    def _part(self, what: str, auto_class: str, **options: Any) -> Any:
        transformers = require("transformers")
        with self.loading(what):
            return getattr(transformers, auto_class).from_pretrained(self.location, **options, **AS_DATA)
