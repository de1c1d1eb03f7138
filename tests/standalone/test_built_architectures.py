"""Libraries of encoder-decoders, recurrent layers and rescaled positions, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from built import compile_c, module_in, run_example
from programs import under_valgrind

from fusewright.generation import Generator
from fusewright.generation.tracing import compiling

WORDS, ROOM = 61, 40
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"vocab_size": WORDS, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
START, FRENCH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(55, WORDS)


def compiled(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "CHUNK", 8)
        return Generator.compile(model.eval(), max_length=ROOM)


def library_of(generator, folder, **settings):
    generator.build(folder, **settings)
    return module_in(folder).load()


def tokens(length):
    return torch.randint(3, WORDS, (1, length))


def assert_same(library, model, prompt, **settings):
    assert library.generate(prompt.numpy(), **settings).tolist() == model.generate(prompt, **settings).tolist()


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.BartConfig(**LAYERS, d_model=32, vocab_size=WORDS, max_position_embeddings=ROOM, init_std=0.5)
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=2, forced_bos_token_id=0, max_length=19)
    generator, folder = compiled(model), tmp_path_factory.mktemp("bart")
    return model, generator, folder, library_of(generator, folder, num_beams=1)


def test_an_encoder_decoder_follows_its_config_for_sources_of_every_length(bart):
    model, _, _, library = bart
    for length in (17, 1, ROOM, 2, 16, 16):
        assert_same(library, model, tokens(length), num_beams=1)
    prompt = torch.cat([torch.tensor([[2]]), tokens(11)], 1)
    assert_same(library, model, tokens(5), num_beams=1, decoder_input_ids=prompt, max_new_tokens=25)
    assert_same(library, model, tokens(5), num_beams=1, no_repeat_ngram_size=None, forced_eos_token_id=None)


def test_beams_in_a_config_stop_the_build_with_the_way_out(bart, tmp_path):
    with pytest.raises(ValueError, match="does not support num_beams=4; pass num_beams=1"):
        bart[1].build(tmp_path)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ([], {}, "the source has 0 tokens"),
        ([5] * 41, {}, "the source has 41 tokens, but the Generator's encoder takes from 1 to 40"),
        ([5, WORDS], {}, "the source has the token 61"),
        ([0.5], {}, "the source must be one row of integers"),
        ([5], {"decoder_input_ids": [7]}, "must begin with its start token, 2"),
        ([5], {"decoder_input_ids": [2, -1]}, "the prompt has the token -1"),
        ([5], {"max_new_tokens": ROOM}, "needs room for 41"),
    ],
)
def test_a_bad_source_is_refused(bart, source, settings, message):
    with pytest.raises(RuntimeError, match=message):
        bart[3].generate(source, **settings)


def test_the_c_example_takes_a_source_as_its_prompt(bart):
    source = tokens(ROOM)
    done, (whole,) = run_example(compile_c(bart[2]), [source], under_valgrind(), ["39"])
    assert (done.returncode, done.stderr) == (0, "")
    assert whole.tolist() == bart[0].generate(source, num_beams=1, max_new_tokens=39).tolist()


@pytest.mark.slow
def test_t5_samples_as_transformers_does(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": WORDS}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    settings = {"do_sample": True, "temperature": 2.0, "max_new_tokens": 20}
    library = library_of(compiled(model), tmp_path, seed=5, **settings)
    for source in map(tokens, (19, 1, 6)):
        torch.manual_seed(5)
        assert library.generate(source.numpy()).tolist() == model.generate(source, **settings).tolist()


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    torch.manual_seed(0)
    special = {"pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": START}
    sizes = {"d_model": 32, "num_mel_bins": 4, "max_source_positions": 18, "max_target_positions": ROOM}
    config = transformers.WhisperConfig(
        **LAYERS, **special, **sizes, vocab_size=WORDS, begin_suppress_tokens=None, init_std=0.5
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **special,
        max_length=12,
        suppress_tokens=list(range(40, WORDS)),
        begin_suppress_tokens=list(range(2, 25)),
        is_multilingual=True,
        lang_to_id={"<|fr|>": FRENCH, "<|de|>": GERMAN},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
    )
    generator, folder = compiled(model), tmp_path_factory.mktemp("whisper")
    return model, generator, folder, library_of(generator, folder, task="translate")


def transcript(model, features, **settings):
    """With the start tokens, which transformers leaves out of a plain result."""
    return model.generate(features, return_dict_in_generate=True, **settings).sequences.tolist()


def test_whisper_detects_the_language_or_takes_the_decoders_prompt(whisper):
    model, _, _, library = whisper
    languages = set()
    for features in torch.randn(12, 1, 4, 36) * 3:
        wanted = transcript(model, features, task="translate")
        assert library.generate(features.numpy()).tolist() == wanted
        languages.add(wanted[0][1])
    assert languages == {FRENCH, GERMAN}
    prompt = [START, GERMAN, TRANSCRIBE, NO_TIMESTAMPS]
    got = library.generate(np.asfortranarray(features[0].double()), decoder_input_ids=prompt, max_new_tokens=30)
    assert [got.tolist()] == transcript(model, features, language="german", max_new_tokens=30)


def test_the_c_example_takes_features(whisper):
    features = torch.randn(1, 4, 36)
    done, (whole,) = run_example(compile_c(whisper[2]), [features], under_valgrind())
    assert (done.returncode, done.stderr) == (0, "")
    assert [whole.tolist()] == transcript(whisper[0], features, task="translate")


def test_whisper_is_built_for_a_language(whisper, tmp_path):
    features = torch.randn(1, 4, 36)
    got = library_of(whisper[1], tmp_path, language="french").generate(features.numpy())
    assert got.tolist() == transcript(whisper[0], features, language="french")


def test_whisper_refuses_what_needs_more_than_one_plain_window(whisper, tmp_path):
    with pytest.raises(RuntimeError, match=r"must be float32\[4, 36\], but has shape \[4, 37\]"):
        whisper[3].generate(np.zeros((4, 37), np.float32))
    for settings in ({"return_timestamps": True}, {"temperature": (0, 0.5)}, {"prompt_ids": [3]}):
        with pytest.raises(ValueError, match="a built library does not support"):
            whisper[1].build(tmp_path, **settings)


def test_a_recurrent_state_is_reused_only_by_a_prompt_that_continues_its_text(tmp_path):
    torch.manual_seed(0)
    config = transformers.Lfm2Config(**SIZES, num_hidden_layers=2, layer_types=["conv", "full_attention"])
    model = transformers.Lfm2ForCausalLM(config)
    library = library_of(compiled(model), tmp_path)
    prompt = tokens(11)
    answered = model.generate(prompt, max_new_tokens=4)
    for each in (prompt, torch.cat([answered, tokens(3)], 1), prompt, answered[:, :-1], prompt[:, :6], prompt[:, :1]):
        assert_same(library, model, each, max_new_tokens=4)


@pytest.mark.parametrize("kind", ["Llama", pytest.param("Phi3", marks=pytest.mark.slow)])
def test_positions_are_rescaled_where_transformers_rescales_them(kind, tmp_path):
    """Phi-3 also reads its text again when that passes the switch."""
    torch.manual_seed(0)
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 12}
    config = getattr(transformers, f"{kind}Config")(
        **SIZES,
        num_hidden_layers=2,
        max_position_embeddings=ROOM,
        original_max_position_embeddings=12,
        rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, "factor": ROOM / 12, **factors},
    )
    model = getattr(transformers, f"{kind}ForCausalLM")(config)
    library = library_of(compiled(model), tmp_path)
    prompt = tokens(20)
    for length in (7, 20, 12, 13, 5):
        assert_same(library, model, prompt[:, :length], max_new_tokens=12, eos_token_id=None)
