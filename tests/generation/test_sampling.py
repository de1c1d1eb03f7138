"""The logits processors and sampling, against transformers' own, on random settings and with no model."""

import functools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fusewright
from fusewright.generation.search.kernels import functions
from fusewright.generation.search.sampling import Sampler
from fusewright.generation.search.settings import settings_from
from fusewright.llvm.target import named_targets

transformers = pytest.importorskip("transformers")


def random_settings(rng, words):
    def tokens(most):
        return [rng.randrange(min(words, 8)) for _ in range(rng.randint(1, most))]

    def allowed(prompt, text):
        return [(prompt + int(text[-1]) + step) % words for step in range(0, words, 2)]

    choices = {
        "repetition_penalty": rng.choice([0.7, 1.3]),
        "no_repeat_ngram_size": rng.randint(1, 4),
        "bad_words_ids": [[words - 1], *(tokens(3) for _ in range(rng.randint(1, 6)))],
        "eos_token_id": tokens(2),
        "min_length": rng.randint(0, 9),
        "min_new_tokens": rng.randint(0, 4),
        "prefix_allowed_tokens_fn": allowed,
        "forced_bos_token_id": rng.randrange(words),
        "forced_eos_token_id": tokens(2),
        "suppress_tokens": [*tokens(3), words + 3],
        "begin_suppress_tokens": tokens(3),
        "renormalize_logits": True,
        "temperature": rng.choice([0.3, 0.7, 1.9]),
        "top_p": rng.choice([0.0, 0.3, 0.8, 0.97]),
        "min_p": rng.choice([0.01, 0.2, 1.0]),
        "num_beams": rng.randint(2, 3),
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.35}
    top_k = rng.choice([0, 0, 1, 5, 50, 300])
    return {**chosen, "do_sample": rng.random() < 0.6, "top_k": top_k, "max_new_tokens": rng.randint(2, 7)}


def random_given(rng):
    def shifted(tokens, scores):
        return scores + torch.arange(scores.shape[1]) % 3 * tokens[:, -1:] / 8

    choices = [
        shifted,
        transformers.RepetitionPenaltyLogitsProcessor(1.7),
        transformers.NoRepeatNGramLogitsProcessor(3),
        transformers.MinLengthLogitsProcessor(4, 1),
        transformers.ForcedBOSTokenLogitsProcessor(2),
        transformers.SuppressTokensLogitsProcessor([5]),
        transformers.TemperatureLogitsWarper(0.5),
    ]
    return rng.sample(choices, rng.choice([0, 0, 1, 3]))


def their_processors(arguments, mask, given):
    arguments = dict(arguments)
    allowed = arguments.pop("prefix_allowed_tokens_fn", None)
    prompt = mask.shape[1]
    config = transformers.GenerationConfig()
    vars(config).update({"num_beams": 1, "num_return_sequences": 1, **arguments})
    config.max_length = prompt + config.max_new_tokens
    if config.min_new_tokens is not None:
        config.min_length = prompt + config.min_new_tokens
    config._eos_token_tensor = torch.tensor(config.eos_token_id) if config.eos_token_id else None
    model = transformers.GenerationMixin()
    model.config = SimpleNamespace(is_encoder_decoder=False)
    inputs = {"attention_mask": mask.repeat_interleave(config.num_beams, 0)}
    given = transformers.LogitsProcessorList(given)
    return model._get_logits_processor(config, prompt, None, allowed, given, "cpu", inputs)


def has_ties(*scores):
    return any(len(row[row.isfinite()].unique()) < row.isfinite().sum() for each in scores for row in each)


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_scores_and_drawn_tokens_are_those_of_transformers(first_seed, monkeypatch):
    # Where top-p cuts among equal scores, torch's sort chooses as it likes.
    monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        words = rng.choice([9, 23, 64, 100, 1003])
        arguments = random_settings(rng, words)
        given = random_given(rng)
        prompt = rng.choice([1, 1, 2, 6])
        mask = torch.arange(prompt) >= torch.randint(prompt, (rng.randint(1, 3), 1))
        theirs = their_processors(arguments, mask, given)
        sampler = Sampler(settings_from({}, None, arguments), mask, given)
        rows = len(mask) * arguments.get("num_beams", 1)
        for length in range(prompt, prompt + arguments["max_new_tokens"]):
            tokens = torch.randint(6, (rows, length))
            logits = torch.randn(rows, words) * rng.choice([0.5, 4])
            if seed % 4 == 0:
                logits = logits.bfloat16().float()  # many of which are equal
            before = logits.clone()
            expected = theirs(tokens, logits.clone())
            scores = sampler.scores(tokens.numpy(), logits)
            assert torch.equal(logits, before)
            assert sampler.changes_scores or torch.equal(expected, logits)
            if not expected.amax(1).isfinite().all():
                continue
            if "min_p" in arguments and "num_beams" in arguments and has_ties(logits, expected):
                continue  # which of equal scores make up the fewest that min-p keeps is left to `topk`
            torch.testing.assert_close(scores, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")
            ours, others = (torch.Generator().manual_seed(seed + length) for _ in range(2))
            if arguments["do_sample"]:
                wanted = torch.multinomial(expected.softmax(-1), 1, generator=others)[:, 0]
            else:
                wanted = expected.argmax(1)
            assert sampler.choose(scores, ours) == wanted.tolist(), seed
            assert torch.equal(ours.get_state(), others.get_state())


@pytest.mark.parametrize("is_default", [True, False])
def test_draws_follow_torch_through_a_large_vocabulary_and_other_uses_of_the_generator(is_default):
    sampler = Sampler(settings_from({}, None, {"do_sample": True}), np.ones((2, 1), np.int64), [])
    scores = torch.randn(2, 50257)

    def drawn(choose):
        generator = torch.manual_seed(2**40 + 5) if is_default else torch.Generator().manual_seed(2**40 + 5)
        return [(choose(generator), torch.rand(count, generator=generator).tolist()) for count in range(12)]

    wanted = drawn(lambda generator: torch.multinomial(scores.softmax(1), 1, generator=generator)[:, 0].tolist())
    assert drawn(lambda generator: sampler.choose(scores, None if is_default else generator)) == wanted


@pytest.mark.parametrize("target", ["sse2", "avx2"])
def test_every_instruction_set_gives_the_same_scores_and_tokens(target, monkeypatch):
    if not named_targets()[target].runs_here:
        pytest.skip(f"this CPU has no {target}")
    arguments = {"do_sample": True, "top_k": 90, "top_p": 0.9, "min_p": 0.01, "renormalize_logits": True}
    logits = torch.randn(8, 1003)
    results = []
    for jitted in (functions.jitted(), functions.Jitted(named_targets()[target])):
        monkeypatch.setattr(functions, "jitted", lambda jitted=jitted: jitted)
        sampler = Sampler(settings_from({}, None, arguments), np.ones((8, 1), np.int64), [])
        scores = sampler.scores(np.ones((8, 1), np.int64), logits)
        results.append((scores, sampler.choose(scores, torch.Generator().manual_seed(0))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("cuts", [{}, {"top_k": 0, "top_p": 0.5, "min_p": 0.1}, {"top_k": 3, "top_p": 0.5}])
def test_scores_that_are_no_distribution_are_an_error(value, cuts):
    sampler = Sampler(settings_from({}, None, {"do_sample": True, **cuts}), np.ones((1, 1), np.int64), [])
    logits = torch.full((1, 100), value) if value < 0 else torch.randn(1, 100).index_fill(1, torch.tensor(37), value)
    with pytest.raises(fusewright.FusewrightError, match="no token to sample"):
        sampler.choose(sampler.scores(np.ones((1, 1), np.int64), logits))


@pytest.mark.parametrize(
    "arguments",
    [
        {"bad_words_ids": [[10]]},
        {"bad_words_ids": [[2**62, 3, 3, 3]]},
        {"forced_bos_token_id": 2**63 - 1},
        {"forced_eos_token_id": [1, 10], "max_new_tokens": 1},
        {"prefix_allowed_tokens_fn": lambda prompt, text: [10]},
        {"prefix_allowed_tokens_fn": lambda prompt, text: []},
    ],
)
def test_a_token_beyond_the_vocabulary_is_an_error_where_it_is_in_transformers(arguments):
    sampler = Sampler(settings_from({}, None, arguments), np.ones((1, 1), np.int64), [])
    with pytest.raises(fusewright.FusewrightError, match=next(iter(arguments))):
        sampler.scores(np.ones((1, 1), np.int64), torch.randn(1, 10))


def test_plain_greedy_decoding_changes_no_score():
    settings = settings_from({"eos_token_id": 2, "temperature": 0.7}, None, {})
    assert not Sampler(settings, np.ones((1, 3), np.int64), []).changes_scores


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 0}, "num_beams must be an integer of at least 1, but got 0"),
        ({"min_p": 1.5}, "min_p must be a number of at least 0 and at most 1"),
        ({"min_p": float("nan")}, "min_p must be"),
        ({"top_k": 2**70}, "top_k must fit in 64 bits"),
        ({"early_stopping": "always"}, "early_stopping must be True or False or 'never'"),
        ({"bad_words_ids": [3]}, "bad_words_ids must be a list of lists"),
        ({"bad_words_ids": [[-1]]}, "each token of bad_words_ids must be an integer of at least 0"),
        ({"stop_strings": ["a", ""]}, "stop_strings must be a string or a list of strings"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"prefix_allowed_tokens_fn": [1]}, "prefix_allowed_tokens_fn must be a function"),
        ({"num_return_sequences": 2}, "needs as many beams"),
        ({"num_return_sequences": 3, "num_beams": 2, "do_sample": True}, "needs as many beams"),
    ],
)
def test_a_bad_setting_is_named(arguments, message):
    with pytest.raises(fusewright.FusewrightError, match=message):
        settings_from({}, None, arguments)
