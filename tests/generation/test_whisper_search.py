"""Whisper's `generate` against transformers', on a small model with random weights and windows of 40 frames."""

import copy
import functools
import json
import random

import pytest
import torch
import transformers
from eager_engine import EagerEngine, Stream, drawn_from

import fusewright
from fusewright.generation.search.call import prepare
from fusewright.generation.search.whisper.timestamps import segments_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:transformers")

WINDOW = 40
END, START, PREVIOUS, NO_TIMESTAMPS = 20, 21, 27, 29
ENTRIES = {
    "lang_to_id": {"<|en|>": 22, "<|fr|>": 23, "<|de|>": 24},
    "task_to_id": {"translate": 25, "transcribe": 26},
    "prev_sot_token_id": PREVIOUS,
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "forced_decoder_ids": [[1, None], [2, 26]],
    "is_multilingual": True,
    "max_initial_timestamp_index": 3,
    "suppress_tokens": [1, *range(START, NO_TIMESTAMPS)],
    "begin_suppress_tokens": [2, END],
    "max_length": 8,
}


@functools.cache
def whisper(has_entries=True):
    torch.manual_seed(0)
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in layers.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        vocab_size=NO_TIMESTAMPS + 2 + WINDOW // 2,
        decoder_start_token_id=START,
        begin_suppress_tokens=None,
        num_mel_bins=4,
        d_model=16,
        max_source_positions=WINDOW // 2,
        max_target_positions=32,
        init_std=0.5,
        tie_word_embeddings=False,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.proj_out.weight.data[NO_TIMESTAMPS:] /= 2
    model.proj_out.weight.data[END] *= 2
    if has_entries:
        model.generation_config = transformers.GenerationConfig(
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
            decoder_start_token_id=START,
            **ENTRIES,
        )
    engine = EagerEngine(model, max_length=32)
    engine.facts = json.loads(json.dumps(engine.facts))
    return model, engine


def comparable(result):
    """The part of a result that a Generator gives, in plain containers."""
    if isinstance(result, list | tuple):
        return [comparable(each) for each in result]
    if hasattr(result, "items"):
        return {name: comparable(each) for name, each in result.items() if name != "cache"}
    return result


def assert_same(seed, features, arguments, has_entries=True):
    found = []
    for each in whisper(has_entries):
        torch.manual_seed(seed)
        found.append(each.generate(input_features=features, **arguments))
    wanted, got = map(comparable, found)
    torch.testing.assert_close(got, wanted, atol=2e-3, rtol=1e-3, msg=lambda text: f"{text}\n{seed} {arguments}")
    return got


def features_of(seed, rows, frames):
    return torch.randn(rows, 4, frames, generator=torch.Generator().manual_seed(seed))


CHOICES = {
    "language": [None, None, "fr", "German", "<|en|>"],
    "task": [None, None, "translate"],
    "prompt_ids": [None, None, torch.tensor([PREVIOUS, 5, 6])],
    "num_beams": [1, 1, 2],
    "temperature": [None, None, None, 0.7],
    "max_new_tokens": [None, 9],
    "return_segments": [False, True],
    "return_dict_in_generate": [None, None, True],
    "output_scores": [None, True],
}


def test_one_window_gives_what_transformers_does():
    for seed in range(60):
        draw = random.Random(seed)
        arguments = drawn_from(CHOICES | {"return_timestamps": [None, True]}, draw)
        rows = draw.randint(1, 3)
        if not arguments.get("return_timestamps"):
            # A trained model writes no timestamp unless it is asked to.
            arguments["suppress_tokens"] = list(range(START, whisper()[0].config.vocab_size))
        if draw.random() < 0.2:
            arguments["language"] = draw.choices(["en", "fr"], k=rows)
        if "temperature" in arguments and arguments["num_beams"] == 1:
            arguments |= {"do_sample": True, "num_return_sequences": draw.randint(1, 2)}
        assert_same(seed, features_of(seed, rows, WINDOW), arguments)


def test_long_audio_gives_what_transformers_does():
    for seed in range(40):
        draw = random.Random(seed)
        arguments = drawn_from(CHOICES | {"condition_on_prev_tokens": [None, True]}, draw) | {"return_timestamps": True}
        if "condition_on_prev_tokens" in arguments and draw.random() < 0.3:
            arguments["prompt_condition_type"] = "all-segments"
        lengths = torch.tensor([101, *(draw.randint(10, 101) for _ in range(draw.randint(0, 2)))])
        arguments["attention_mask"] = (torch.arange(101) < lengths[:, None]).long()
        assert_same(seed, features_of(seed, len(lengths), 101), arguments)


def test_temperature_fallback_and_silence_give_what_transformers_does():
    choices = {
        "compression_ratio_threshold": [None, 0.58],
        "logprob_threshold": [-1.2, -1.05],
        "no_speech_threshold": [None, 0.07],
        "condition_on_prev_tokens": [False, True],
        "num_beams": [1, 2],
    }
    for seed in range(25):
        arguments = drawn_from(choices, random.Random(seed)) | {
            "temperature": (0.0, 0.4, 0.8),
            "return_timestamps": True,
        }
        found = []
        for each in whisper():
            torch.manual_seed(seed)
            found.append(each.generate(features_of(seed, 1, 101), **arguments).tolist())
        assert found[0] == found[1], (seed, arguments)


def test_each_row_of_a_batch_skips_and_remembers_its_own_windows():
    _, engine = whisper()
    features = features_of(0, 3, 161)
    arguments = {"condition_on_prev_tokens": True, "max_new_tokens": 8, "return_segments": True}
    silence = {"logprob_threshold": -1.1, "no_speech_threshold": 0.05}

    def texts(features, **more):
        result = engine.generate(features, torch.ones(len(features), 161), **arguments, **more)
        return [[(each["start"].item(), each["tokens"].tolist()) for each in row] for row in result["segments"]]

    together = texts(features, **silence)
    assert together == [texts(row[None], **silence)[0] for row in features]
    assert any(together) and together != texts(features)


def test_a_processor_is_told_where_the_text_of_each_window_begins():
    processor = transformers.SuppressTokensAtBeginLogitsProcessor([30, 31, 32], begin_index=0)
    arguments = {"logits_processor": [processor], "return_timestamps": True, "condition_on_prev_tokens": True}
    assert assert_same(0, features_of(0, 1, 101), arguments)[0, 0] == 33


def test_an_encoder_of_features_that_is_not_whispers_generates_as_any_other():
    model, engine = whisper()
    facts = {name: value for name, value in engine.facts.items() if name != "whisper"}
    engine = copy.copy(engine)
    engine.facts = facts
    features = features_of(0, 2, WINDOW)
    assert torch.equal(engine.generate(features), transformers.GenerationMixin.generate(model, features))
    with pytest.raises(fusewright.FusewrightError, match=r"must have shape \[4, 40\]"):
        engine.generate(features[..., 1:])


def test_a_config_without_the_entries_still_generates_as_whisper():
    assert_same(0, features_of(0, 2, WINDOW), {}, has_entries=False)


def test_a_given_config_has_its_say():
    config = copy.deepcopy(whisper()[0].generation_config)
    config.language = "german"
    config.return_timestamps = True
    assert_same(0, features_of(0, 2, WINDOW), {"generation_config": config})


def test_detection_shares_the_encoding_and_a_streamer_hears_the_window():
    streams = Stream(), Stream()
    for each, stream in zip(whisper(), streams, strict=True):
        each.generate(features_of(0, 2, WINDOW), streamer=stream, return_dict_in_generate=True, max_new_tokens=1)
    assert streams[0].parts == streams[1].parts
    assert whisper()[1].encoded == 2


def test_a_text_that_covers_no_time_moves_on_by_a_window():
    assert segments_of([30, 30, 5], zero=30, frames=WINDOW)[1] == WINDOW


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"language": "klingon"}, "but got 'klingon'"),
        ({"language": ["en"]}, "has 1 entries"),
        ({"language": "en", "is_multilingual": False}, "only English"),
        ({"task": "sing"}, "task must be one of"),
        ({"return_timestamps": "word"}, "return_timestamps must be"),
        ({"return_token_timestamps": True}, "does not support return_token_timestamps"),
        ({"decoder_input_ids": torch.tensor([[1]])}, "does not support decoder_input_ids"),
        ({"monitor_progress": print}, "does not support monitor_progress"),
        ({"prompt_ids": torch.tensor([99])}, "the token 99"),
        ({"prompt_ids": torch.tensor([[1]])}, "one dimension"),
        ({"prompt_condition_type": "all-segments"}, "needs condition_on_prev_tokens"),
        ({"no_speech_threshold": 0.5}, "needs a logprob_threshold"),
        ({"temperature": (0, -1)}, "temperature must be"),
        ({"max_new_tokens": 29}, "needs room for 33"),
        ({"input_features": torch.ones(2, 5, WINDOW)}, "must have 4 mel bins"),
        ({"input_features": torch.ones(2, 4, 0)}, "none of them empty"),
        ({"input_features": torch.ones(2, 4, 41)}, "needs an attention_mask"),
        ({"input_features": torch.ones(1, 4, 41), "return_timestamps": False}, "pass return_timestamps=True"),
    ],
)
def test_a_bad_call_is_refused_when_it_is_prepared(arguments, cause):
    with pytest.raises(fusewright.FusewrightError, match=cause):
        prepare(whisper()[1].facts, None, None, {"input_features": torch.ones(2, 4, WINDOW)} | arguments)


def test_bad_facts_are_an_error_or_harmless():
    model, good = whisper()
    engine = EagerEngine(model)
    for name in good.facts["whisper"]:
        for value in (None, -1, 0, 1, 10**6, "a", [], [[1, "a"]], [[1, 10**6]], {"a": None}, {"<|en|>": 10**6}):
            engine.facts = good.facts | {"whisper": good.facts["whisper"] | {name: value}}
            try:
                engine.generate(features_of(0, 1, 41), max_new_tokens=2, condition_on_prev_tokens=True)
            except fusewright.FusewrightError:
                continue
