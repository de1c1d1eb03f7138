"""Chooses which methods of a model to replace, and compiles the call that it will most likely get."""

import sys
from typing import Any, TypeVar

import torch

from fusewright.hub.in_place.encoding import replace_encode
from fusewright.hub.in_place.forward import Forward
from fusewright.hub.in_place.generate import Generate
from fusewright.hub.in_place.replacement import CompiledMethod, restore
from fusewright.hub.in_place.sentences import SentenceForward
from fusewright.support import torch_private
from fusewright.support.options import Quantize, check_quantize

Model = TypeVar("Model", bound=torch.nn.Module)


def optimize(model: Model, quantize: Quantize = None) -> Model:
    """Compiles a model of transformers or sentence-transformers in place, and returns it.

    Its methods and pipelines then work as before, for every batch and length. A call that compiled code cannot answer
    runs in eager, with a warning that says why. `quantize` is as for `fusewright.compile`.
    """
    check_quantize(quantize)
    root = torch_private.without_compile(model)
    if _is_instance(root, "peft", "PeftModel"):
        root = root.get_base_model()
    holds_sentences = _is_instance(root, "sentence_transformers.base.model", "BaseModel")
    if not (holds_sentences or _is_instance(root, "transformers.modeling_utils", "PreTrainedModel")):
        advice = "give it the pipeline's `model`" if hasattr(model, "task") else "use fusewright.compile for any other"
        raise TypeError(
            f"optimize takes a model of transformers, or of sentence-transformers 6 or later, "
            f"not {type(model).__name__}; {advice}"
        )
    restore(root)
    try:
        usual = _replace_in_sentence_model(root, quantize) if holds_sentences else _replace_in_model(root, quantize)
        usual.compile_ahead()
    except BaseException:
        restore(root)
        raise
    return model


def _is_instance(model: object, module: str, name: str) -> bool:
    """Imports nothing, since no model can be of a library that has not been imported."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def _replace_in_model(model: Any, quantize: Quantize) -> CompiledMethod[Any]:
    """Returns the method that such a model is mostly used through."""
    forward = Forward.put_in(model, "forward", quantize)
    return Generate.put_in(model, "generate", quantize) if model.can_generate() else forward


def _replace_in_sentence_model(model: Any, quantize: Quantize) -> CompiledMethod[Any]:
    """The models inside are compiled only if they are called alone, or if the whole cannot be captured."""
    for each in _outermost_models(model):
        _replace_in_model(each, quantize)
    replace_encode(model)
    return SentenceForward.put_in(model, "forward", quantize)


def _outermost_models(module: torch.nn.Module) -> set[torch.nn.Module]:
    if _is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        return {module}
    return {each for child in module.children() for each in _outermost_models(child)}
