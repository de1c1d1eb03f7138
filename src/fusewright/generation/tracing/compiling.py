"""Compiles a transformers model's step into a Program, by the best method that the model allows."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fusewright.capture.export.failures import first_line_of
from fusewright.generation.contract import Layout
from fusewright.generation.engine.cache import Cache
from fusewright.generation.search.call import facts_of
from fusewright.generation.search.settings import entries_of
from fusewright.generation.tracing import trials
from fusewright.generation.tracing.attention import IMPLEMENTATIONS, intercepting
from fusewright.generation.tracing.model import LanguageModel, first_set
from fusewright.generation.tracing.rescaling import Rescaling
from fusewright.generation.tracing.scans import quick_scans
from fusewright.generation.tracing.sizes import example_call, with_decoding
from fusewright.generation.tracing.step import Method, Stepper
from fusewright.serving.instance import plain_inference, tracing
from fusewright.serving.program import Program, compile_with
from fusewright.support.errors import CaptureError
from fusewright.support.options import Quantize

# A step reads so many tokens at most, which bounds its memory, and how long a prompt stalls other texts.
CHUNK = 256
# Recurrent layers scan in chunks of their own, with a loop in Python. This is their size unless the config has one.
_SCANNED_CHUNK = 64

Facts = dict[str, Any]

_log = logging.getLogger(__name__)


def compile_step(
    module: Any, limits: Mapping[str, Any], quantize: Quantize, threads: int | None
) -> tuple[Program, Facts]:
    """The program, and the facts that a Generator needs besides. `limits` are the first of those."""
    model = LanguageModel(module)
    rescaling = Rescaling(model.base, limits["max_length"])
    with (
        tracing.held,
        torch.inference_mode(False),
        plain_inference(),
        model.without_dropout(),
        rescaling.held(),
        intercepting(),
    ):
        model.learn_cache(limits["max_length"])
        trials.check_windows(model, limits["max_length"])
        facts = {
            **limits,
            **facts_of(model.base),
            "vocabulary": model.vocabulary,
            "config": entries_of(module.generation_config),
            "takes_positions": model.takes_positions,
            "rescales_after": rescaling.switch,
            "rereads": rescaling.switch is not None and _rereads(model, rescaling.switch),
            "source": _facts_of_source(model, limits["max_length"]) if model.has_encoder else None,
        }
        return _by_best_method(model, rescaling, facts, functools.partial(_compile, quantize=quantize, threads=threads))


def _by_best_method(
    model: LanguageModel, rescaling: Rescaling, facts: Facts, compile: Callable[[Stepper, Facts], tuple[Program, Facts]]
) -> tuple[Program, Facts]:
    """If none works, the error is the last one's, which asks the least of the model."""
    untraceable: set[tuple[Layout, int]] = set()
    for method in _methods(model):
        if (method.layout, method.chunk) in untraceable:
            continue
        stepper = Stepper(model, method, rescaling)
        try:
            own = _tried(stepper, facts)
            untraceable.add((method.layout, method.chunk))  # unless it returns
            return compile(stepper, own)
        except CaptureError as error:
            _log.info("%s does not suit %s: %s", method, model.name, error)
            refusal = error
    raise refusal


def _methods(model: LanguageModel) -> Iterator[Method]:
    """The fastest first. The last ones read a prompt a token at a time, if it has states."""
    config = model.base.config.get_text_config(decoder=True)
    chunks = [CHUNK]
    if "recurrent_states" in model.kinds_of_states:
        names = ("chunk_size", "mamba_chunk_size")
        scanned = first_set(config, names, _SCANNED_CHUNK)
        # A chunk that is full is a special case of its own.
        chunks = [min(CHUNK, scanned - 1), 1]
    if "compressed_states" in model.kinds_of_states:
        chunks = [1]  # sparse attention cannot be traced for a dynamic number of queries
    if config._attn_implementation in IMPLEMENTATIONS:
        for chunk in chunks:
            for shows_length in (True, False):
                yield Method(Layout.ROWS if model.states else Layout.PACKED, chunk, shows_length)
    for chunk in chunks:
        yield Method(Layout.SINGLE, chunk)


def _tried(stepper: Stepper, facts: Facts) -> Facts:
    """Runs a method in eager, and adds the facts that follow from it."""
    model = stepper.model
    facts = facts | {"layout": stepper.method.layout.value, "chunk": stepper.method.chunk}
    try:
        stepper.find_pools(trials.one_text(model, 1, 1), trials.stored_source(model))
        facts["max_length"] = trials.most_positions(stepper, facts["max_length"])
        trials.check_logits(stepper, facts)
        if stepper.method.layout is Layout.PACKED:
            trials.check_tokens_stand_alone(stepper)
        if "recurrent_states" in model.kinds_of_states:
            trials.check_states_are_read(stepper)
        trials.check_late_position(stepper, facts["max_length"])
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(f"{model.name} fails with a Generator's cache: {first_line_of(error)}") from error
    return facts


def _compile(stepper: Stepper, facts: Facts, quantize: Quantize, threads: int | None) -> tuple[Program, Facts]:
    stepper.set_quantize(quantize)
    of_blocks, of_states = trials.entries_of(stepper)
    Cache(of_blocks, of_states, facts)  # refuses too small a budget before the long work
    facts |= {"cache_tensors": len(of_blocks), "state_tensors": len(of_states)}
    arguments, shapes = example_call(facts, *trials.empty_cache(stepper, 1), stepper.model.base.dtype)
    flat_shapes = [*shapes[:4], *(each for group in shapes[4:] for each in group)]
    adjust = functools.partial(with_decoding, facts=facts, shapes=flat_shapes)
    with quick_scans(stepper.model.base):
        step = stepper.function()
        program = compile_with(step, arguments, {}, shapes, threads, quantize, adjust=adjust, has_real_example=False)
    return program, facts


def _rereads(model: LanguageModel, switch: int) -> bool:
    """Whether the model has `generate` drop its cache when a text passes the switch, as Phi-3 does."""
    token = torch.zeros(1, 1, dtype=torch.int64)
    cache = model.new_cache()
    model.logits(token, token, torch.ones_like(token), cache, None)
    name = model.cache_name
    inputs = model.base.prepare_inputs_for_generation(token.expand(1, switch + 1), **{name: cache})
    return inputs.get(name) is None


def _facts_of_source(model: LanguageModel, max_length: int) -> dict[str, Any]:
    if model.reads_features:
        results = model.source_layers[0].keys.shape[2]
        return {"kind": "features", "shape": list(model.some_source(1).shape[1:]), "results": results}
    config = getattr(model.base.get_encoder(), "config", model.base.config)
    names = ("max_encoder_position_embeddings", "max_position_embeddings")
    trained = first_set(config, names, max_length)
    try:
        if trained < max_length:
            model.encode_all(model.some_source(max_length))
    except (IndexError, RuntimeError):
        max_length = trained
    return {"kind": "tokens", "max_length": max_length, "vocabulary": model.source_vocabulary}
