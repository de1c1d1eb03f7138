"""Runs a step in eager, to refuse a method that does not suit a model, and to learn how long a text may be."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.generation.contract import BLOCK, LEAST_SIZE, Column, Layout
from fusewright.generation.engine.cache import Cache, Entry
from fusewright.generation.engine.engine import Engine
from fusewright.generation.engine.runner import Runner
from fusewright.generation.engine.texts import blocks_for
from fusewright.generation.reads import Continuation, Logits, Prompt, Search, Source
from fusewright.generation.tracing.attention import dense_attention, replacing
from fusewright.generation.tracing.model import LanguageModel, first_set
from fusewright.generation.tracing.step import Stepper
from fusewright.support.errors import CaptureError

# Prompts of these lengths are read together, in chunks, and then each gets one more token.
_PROMPTS = (5, 1, 3)
_CHUNK = 3
LONGEST_TRIAL = max(_PROMPTS) + 1
# As a share of the largest logit or key. Far above rounding, and far below what a misplaced key does.
_TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}
_TOLERANCE = 2e-3


def some_text(model: LanguageModel, count: int, first: int = 0) -> Tensor:
    """The tokens vary, since padding alone may give logits of 0 whatever is wrong."""
    return (torch.arange(first, first + count) * 7 + 3) % model.vocabulary


def one_text(model: LanguageModel, count: int, first: int = 0) -> list[Tensor]:
    """The first four arguments of a step that reads `count` tokens from place `first` on, all into one block."""
    tokens = torch.zeros(1, count, len(Column), dtype=torch.int64)
    tokens[..., Column.TOKEN] = some_text(model, count)
    tokens[..., Column.POSITION] = tokens[..., Column.PLACE] = torch.arange(first, first + count)
    tables = torch.zeros(LEAST_SIZE, max(blocks_for(first + count), LEAST_SIZE), dtype=torch.int64)
    return [tokens, tables, torch.ones(LEAST_SIZE, first + count, dtype=torch.bool), torch.tensor([count - 1])]


def stored_source(model: LanguageModel) -> list[Tensor]:
    """The last argument of a step that encodes nothing."""
    if not model.has_encoder:
        return []
    tables = torch.ones(LEAST_SIZE, LEAST_SIZE, dtype=torch.int64)
    return [tables, tables.bool(), tables, tables, tables[:1]]


def empty_cache(stepper: Stepper, count: int = LEAST_SIZE) -> tuple[list[Tensor], list[Tensor]]:
    states = [each.new_zeros(count, *each.shape[1:]) for each in stepper.model.states]
    return [tensor for form in stepper.forms for tensor in form.empty(count)], states


def entries_of(stepper: Stepper) -> list[list[Entry]]:
    return [[Entry(tuple(each.shape[1:]), each.dtype) for each in kind] for kind in empty_cache(stepper, 1)]


def most_positions(stepper: Stepper, max_length: int) -> int:
    """The longest text. Learnt positions end with their table, and others go on, as they do in transformers."""
    model = stepper.model
    config = model.base.config.get_text_config(decoder=True)
    names = ("max_target_positions", "max_position_embeddings", "max_seq_len")
    trained = first_set(config, names, max_length)
    try:
        if 0 < trained < max_length:
            stepper.function()(*one_text(model, 1, max_length - 1), *empty_cache(stepper), stored_source(model))
    except (IndexError, RuntimeError):
        return int(trained)
    return max_length


def check_logits(stepper: Stepper, facts: Mapping[str, Any]) -> None:
    """Refuses a model that keeps state anywhere but in its cache, which would give wrong tokens with no sign."""
    model = stepper.model
    longest = min(facts["max_length"], facts["rescales_after"] or LONGEST_TRIAL)
    texts = [some_text(model, min(each + 1, longest), at * LONGEST_TRIAL) for at, each in enumerate(_PROMPTS)]
    if longest < LEAST_SIZE:
        return
    sources = [model.some_source(len(each)) if model.has_encoder else None for each in texts]
    if model.has_encoder and model.reads_features:  # whose encoder is slow
        sources = sources[:1] * len(texts)
    got = _engine(stepper, facts).run(lambda _: _search(texts, sources), None, runs_user_code=False)
    encode = functools.cache(model.encode_all)
    for text, inputs, logits in zip(texts, sources, got, strict=True):
        for length, own in enumerate(logits, len(text) - 1):
            ids = text[None, :length]
            source = None if inputs is None else encode(inputs)
            wanted = model.logits(ids, torch.arange(length)[None], torch.ones_like(ids), None, source)
            if _differs(model, torch.tensor(own), wanted[0]):
                raise CaptureError(
                    f"{model.name} gives other logits with a Generator's cache than with none, as one does that keeps "
                    "state outside its cache"
                )


def _search(texts: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> Search[list[tuple[Logits, Logits]]]:
    sources = {each: None if each is None else Source(each[0]) for each in inputs}
    first = yield [Prompt(text[:-1].tolist(), None, sources[own]) for text, own in zip(texts, inputs, strict=True)]
    second = yield [Continuation(number, text[-1:].tolist()) for number, text in enumerate(texts)]
    return list(zip(first, second, strict=True))


def _engine(stepper: Stepper, facts: Mapping[str, Any]) -> Engine:
    source = facts["source"] and facts["source"] | {"max_length": LONGEST_TRIAL}
    small = {"max_length": LONGEST_TRIAL, "chunk": min(facts["chunk"], _CHUNK), "cache_bytes": None, "source": source}
    facts = {**facts, **small, "batch_size": len(_PROMPTS)}
    of_blocks, of_states = entries_of(stepper)
    step = stepper.function()

    def bind(arguments: list[Tensor]) -> Callable[[], Tensor]:
        tokens, tables, mask, wanted, *others = arguments
        cache = others[: len(of_blocks)]
        states = others[len(cache) :][: len(of_states)]
        return functools.partial(step, tokens, tables, mask, wanted, cache, states, others[len(cache) + len(states) :])

    features = stepper.model.base.dtype if source and source["kind"] == "features" else None
    return Engine(Runner(bind, Cache(of_blocks, of_states, facts), facts, features), facts)


def check_late_position(stepper: Stepper, limit: int) -> None:
    """Refuses a model that rescales its positions in a way of its own, which `Rescaling` cannot know of.

    It moves the last of a few tokens to the last position. That must not change the keys of those before it.
    """
    model = stepper.model
    count = min(LONGEST_TRIAL, limit, BLOCK, stepper.method.chunk)
    if stepper.method.layout is Layout.SINGLE and not model.takes_positions:
        return
    found = []
    for last in (count - 1, limit - 1) if count > 1 else ():
        arguments = one_text(model, count)
        arguments[0][0, -1, Column.POSITION] = last
        cache, states = empty_cache(stepper)
        stepper.function()(*arguments, cache, states, stored_source(model))
        found.append([pool.gather(torch.arange(count - 1))[0] for pool in stepper.pools(cache)])
    if any(_differs(model, far, near) for near, far in zip(*found, strict=True)):
        raise CaptureError(
            f"{model.name} gives a token other keys in a text of {limit} tokens than in one of {count}, as when "
            "positions rescale with the length, so a Generator cannot cache them; compile with a smaller max_length, "
            "or use torch.compile"
        )


def check_windows(model: LanguageModel, max_length: int) -> None:
    """Refuses a model whose cache drops keys that its masks show. Its answers depend on how a text is cut."""
    functions = []

    def record(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
        functions.append(options["mask_function"])
        return own(*args, **options)

    windows = {getattr(each, "sliding_window", None) or max_length for each in model.layers}
    if (window := min(windows, default=max_length)) >= max_length:
        return
    ids = some_text(model, 1)[None]
    source = model.encode_all(model.some_source(_CHUNK)) if model.has_encoder else None
    with replacing(dense_attention, record):
        model.logits(ids, torch.zeros_like(ids), torch.ones_like(ids), None, source)
    zero = torch.zeros(1, 1, 1, 1, dtype=torch.int64)
    # A mask that looks its tokens up cannot be asked about one beyond this text.
    with contextlib.suppress(IndexError):
        if functions and all(each(zero, zero, zero + window, zero) for each in functions):
            raise CaptureError(
                f"{model.name} attends to a whole prompt, but to only {window} tokens when it decodes, so a Generator "
                f"cannot share its keys; compile with max_length={window} or less, or use torch.compile"
            )


def check_tokens_stand_alone(stepper: Stepper) -> None:
    """Refuses to pack a model in which a token's place in its step matters, as when an expert takes only so many."""
    model = stepper.model
    tokens, tables, mask, _ = one_text(model, 1)
    count = stepper.method.chunk
    ends = torch.tensor([0, count - 1])
    arguments = tokens.repeat(1, count, 1), tables, mask.repeat(1, LEAST_SIZE), ends
    first, last = stepper.function()(*arguments, *empty_cache(stepper), stored_source(model))
    if _differs(model, last, first):
        raise CaptureError(f"in {model.name}, the tokens of a step affect each other outside attention")


def check_states_are_read(stepper: Stepper) -> None:
    """Refuses chunks if the model starts each one's scan from zeros, as Mamba does, however small the error."""
    model = stepper.model
    cache, states = empty_cache(stepper)
    recurrent = [each for each, kind in zip(states, model.kinds_of_states, strict=True) if kind == "recurrent_states"]
    for each in recurrent:
        each.fill_(torch.nan)
    arguments = one_text(model, min(_CHUNK, stepper.method.chunk), 1)
    if not stepper.function()(*arguments, cache, states, stored_source(model)).isnan().any():
        raise CaptureError(f"{model.name} does not go on from its recurrent state")


def _differs(model: LanguageModel, got: Tensor, wanted: Tensor) -> bool:
    """Some models rule a word out with minus infinity or the lowest float, which must not set the scale."""
    tolerance = _TOLERANCES.get(model.base.dtype, _TOLERANCE)
    scale = wanted.masked_fill(wanted <= torch.finfo(model.base.dtype).min, 0).abs().max()
    return not bool(((got == wanted) | ((got - wanted).abs() <= tolerance * scale)).all())
