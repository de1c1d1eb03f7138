"""Loads a model through sentence-transformers, once its files are known to name no code.

That library imports and calls what `modules.json` and the configs name. So each name is looked at first.
"""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

import torch

from fusewright.hub.extras import require
from fusewright.hub.pretrained import AS_DATA, MODEL_OPTIONS, Pretrained
from fusewright.support.errors import FusewrightError

_MODULES = ("Transformer", "Pooling", "WeightedLayerPooling", "Dense", "LayerNorm", "Dropout", "Normalize")
_BARE_MODEL = {"type": "sentence_transformers.models.Transformer", "path": ""}
_MODULE = re.compile(r"sentence_transformers(?:\.[a-z][a-z_]*)+\.(\w+)")
_ACTIVATION = re.compile(r"torch\.nn(?:\.modules\.[a-z]+)?\.([A-Z]\w*)")
# Entries of a Transformer's config that are handed to a loader as they are, or that change how a text is tokenised.
_LOADER_ARGUMENTS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
_OTHER_TOKENS = ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path")


def load_sentence_model(source: Pretrained, family: str) -> Any:
    """The model as a `SentenceTransformer` or a `CrossEncoder`, which is what `family` names."""
    library = require("sentence_transformers")
    modules = source.read_json("modules.json", list) or [_BARE_MODEL]
    for module in modules:
        _check_module(source, module)
    _check_activation(source, source.read_json("config_sentence_transformers.json") or {}, "activation_fn")
    with source.loading("modules"):
        model = getattr(library, family)(source.location, device="cpu", model_kwargs=dict(MODEL_OPTIONS), **AS_DATA)
    if list(model[0].modality_config) != ["text"]:
        raise FusewrightError(
            f"{source.location} reads its input through a chat template, or takes more than text, and no task does "
            "that for such a model. fusewright.hub.optimize takes it"
        )
    source.check_vocabulary(model.tokenizer, modules[0]["path"])
    # The library gives random values to weights that are missing, and does not say which. A pooler is seldom read.
    inner = model[0].model
    reads_pooler = "pooler_output" in (model[0].modality_config["text"]["method_output_name"] or ())
    source.trained(type(inner), inner.config, modules[0]["path"], unused=() if reads_pooler else ("pooler.",))
    return model.eval()


def prompts_of(model: Any) -> dict[str, Any]:
    """The settings that say what is put before a text."""
    prompts = {name: text or "" for name, text in model.prompts.items()}
    return {"prompts": prompts, "prompt": prompts.get(model.default_prompt_name, "")}


def _check_module(source: Pretrained, module: Mapping[str, Any]) -> None:
    named = _MODULE.fullmatch(module["type"])
    if named is None:
        raise FusewrightError(f"{source.location} needs the code of {module['type']}, and Fusewright never runs that")
    if named[1] not in _MODULES:
        raise FusewrightError(f"{source.location} has a {named[1]}; the modules that compile are {', '.join(_MODULES)}")
    folder = module["path"]
    if not re.fullmatch(r"(\w[\w.-]*)?", folder):
        raise FusewrightError(f"{source.location} has a module at {folder!r}, which is no folder of its own")
    if named[1] == "Dense":
        _check_activation(source, source.read_json(posixpath.join(folder, "config.json")) or {}, "activation_function")
    if named[1] == "Transformer":
        _check_transformer(source, folder)


def _check_transformer(source: Pretrained, folder: str) -> None:
    config = source.config_in(folder).to_dict()
    _check_activation(source, config, "sbert_ce_default_activation_function")
    _check_activation(source, config.get("sentence_transformers") or {}, "activation_fn")
    entries = require("sentence_transformers.base.modules").Transformer.load_config(source.location, subfolder=folder)
    # The options that every model is loaded with replace those of the same names.
    asked = [key for name in _LOADER_ARGUMENTS for key in entries.get(name, ()) if key not in MODEL_OPTIONS]
    asked += [name for name in _OTHER_TOKENS if entries.get(name)]
    asked += [each["method"] for each in entries["modality_config"].values() if each["method"] != "forward"]
    if asked:
        raise FusewrightError(f"{source.location} asks for {asked[0]}, which Fusewright does not follow")


def _check_activation(source: Pretrained, config: Mapping[str, Any], key: str) -> None:
    if (path := config.get(key)) is None:
        return
    named = _ACTIVATION.fullmatch(path)
    if named is None or not hasattr(torch.nn, named[1]):
        raise FusewrightError(f"{source.location} has {path} as an activation; Fusewright runs only those of torch.nn")
