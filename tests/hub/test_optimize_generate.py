"""`optimize` on models that generate."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from optimised import assert_same, batch, compiled, reported, tiny, with_twin
from pretrained_models import VOCABULARY, tokenizer
from text_models import speller, summariser, whisper

from fusewright.hub import optimize
from fusewright.hub.in_place import generate

TOKENS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
PROMPTS = batch(3, 6, pads_left=True)


def llama():
    return tiny("LlamaForCausalLM", max_position_embeddings=64, **TOKENS)


@pytest.fixture(scope="module")
def pair():
    return with_twin(llama())


def check(functions, *args, **kwargs):
    results = []
    for each in functions:
        torch.manual_seed(3)
        results.append(getattr(each, "generate", each)(*args, **kwargs))
    assert_same(*results)


def test_searches_and_batches(pair):
    with compiled():
        check(pair, **PROMPTS)
        check(pair, PROMPTS["input_ids"][:1, -1:], transformers.GenerationConfig(max_length=9))
        check(pair, **batch(40, 9, pads_left=True), max_new_tokens=5)
        check(pair, **batch(1, 55, pads_left=True))
        check(pair, **PROMPTS, do_sample=True, top_p=0.9, num_return_sequences=2, max_new_tokens=8)
        check(pair, **PROMPTS, num_beams=3, max_new_tokens=8)


def test_pipeline(pair):
    words = tokenizer(padding_side="left", model_input_names=["input_ids", "attention_mask"])
    pipes = [transformers.pipeline("text-generation", model=each, tokenizer=words) for each in pair]
    with compiled():
        check(pipes, ["the cat", "berlin sat on the mat"], batch_size=2, max_new_tokens=8)


def test_what_a_generator_cannot_do_is_eagers(pair):
    with reported("typical_p"):
        check(pair, **PROMPTS, do_sample=True, typical_p=0.5, max_new_tokens=4)
    with reported("return_dict_in_generate"):
        check(pair, **PROMPTS, return_dict_in_generate=True, output_scores=True, max_new_tokens=4)
    with reported("max_length is 64"):
        check(pair, **batch(1, 60, pads_left=True), max_new_tokens=8)
    with reported("autocast"), torch.autocast("cpu", torch.bfloat16):
        check(pair, **PROMPTS, max_new_tokens=4)
    seen = []
    with reported("forward hook"), pair[0].register_forward_hook(lambda *_: seen.append(None)):
        check(pair, **PROMPTS, max_new_tokens=4, min_new_tokens=4)
    assert len(seen) == 4
    with pytest.raises(ValueError, match="seed"):
        pair[0].generate(**PROMPTS, seed=1)


def test_a_call_in_eager_does_not_compile_its_steps(pair):
    with reported("use_cache=False"):
        check(pair, **PROMPTS, use_cache=False, max_new_tokens=4)
    assert not pair[0].forward.code


def test_a_call_with_a_static_cache_costs_no_compile(pair):
    with reported("cache_implementation"):
        check(pair, **PROMPTS, cache_implementation="static", max_new_tokens=4)
    with compiled():
        check(pair, **PROMPTS, max_new_tokens=4)


def test_a_summary_has_its_own_room_after_the_longest_article(tmp_path):
    pair = with_twin(transformers.AutoModelForSeq2SeqLM.from_pretrained(summariser(tmp_path)))
    article = torch.randint(5, 30, (1, 48), generator=torch.Generator().manual_seed(0))
    with compiled():
        check(pair, article, max_new_tokens=40)


def test_a_streamers_error_ends_the_call_and_eager_does_not_repeat_it(pair):
    heard = []

    class Streamer:
        def put(self, tokens):
            heard.append(tokens)
            if len(heard) == 2:
                raise ValueError("enough")

        def end(self):
            pass

    with pytest.raises(ValueError, match="enough"):
        pair[0].generate(PROMPTS["input_ids"][:1, -1:], streamer=Streamer())
    assert len(heard) == 2


def test_a_new_generation_config_and_new_weights_need_no_compile(pair, monkeypatch):
    with compiled():
        before = pair[0].generate(**PROMPTS)
        for each in pair:
            monkeypatch.setattr(each, "generation_config", copy.deepcopy(each.generation_config))
            each.generation_config.update(max_new_tokens=7, repetition_penalty=3.0, eos_token_id=None)
        check(pair, **PROMPTS)
        monkeypatch.undo()
        for each in pair:
            each.model.layers[0].self_attn.v_proj.weight.neg_()
        check(pair, **PROMPTS)
        assert not torch.equal(pair[0].generate(**PROMPTS), before)


def test_a_tuned_prompt_is_not_left_out(pair):
    tuned = []
    for each in pair:
        torch.manual_seed(1)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        tuned.append(peft.get_peft_model(copy.deepcopy(each), config).eval())
    with reported("prepare_inputs_for_generation has been replaced"):
        check(tuned, **PROMPTS, max_new_tokens=6)


@pytest.mark.slow
def test_a_peft_model_and_room_that_grows(monkeypatch):
    monkeypatch.setattr(generate, "_FIRST_LENGTH", 24)
    pair = with_twin(peft.get_peft_model(llama(), peft.LoraConfig("CAUSAL_LM", init_lora_weights=False)).eval())
    with compiled():
        check(pair, **PROMPTS, max_new_tokens=18)
    # The default of 20 new tokens must not give way to the room that there happens to be.
    with compiled(compiles=1):
        check(pair, **PROMPTS, eos_token_id=None)
        check(pair, **PROMPTS, max_length=64)


def test_a_generate_of_the_models_own_is_kept():
    class Reversing(transformers.LlamaForCausalLM):
        def generate(self, **arguments):
            return super().generate(**arguments).flip(1)

    model = Reversing(llama().config).eval()
    expected = model.generate(**PROMPTS)
    with reported("its own generate"):
        assert_same(optimize(model).generate(**PROMPTS), expected)


@pytest.mark.slow
def test_an_encoder_decoder():
    config = transformers.T5Config(
        vocab_size=len(VOCABULARY), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    pair = with_twin(transformers.T5ForConditionalGeneration(config).eval())
    with compiled():
        check(pair, **batch(3, 9), num_beams=2, max_new_tokens=6)
    with compiled(compiles=1):
        for rows, length, target in [(2, 5, 3), (1, 9, 1)]:
            inputs = batch(rows, length) | {"decoder_input_ids": batch(rows, target)["input_ids"]}
            assert_same(*(each(**inputs) for each in pair))


@pytest.mark.parametrize(("make", "compiles"), [(whisper, 0), pytest.param(speller, 1, marks=pytest.mark.slow)])
def test_speech(tmp_path, make, compiles):
    folder = str(make(tmp_path))
    pipes = [transformers.pipeline("automatic-speech-recognition", folder) for _ in range(2)]
    for each in pipes:
        each.tokenizer.pad_token = each.tokenizer.pad_token or each.tokenizer.eos_token
    optimize(pipes[0].model)
    samples = np.random.default_rng(0).normal(size=15_000).astype(np.float32)
    options = {"generate_kwargs": {"max_new_tokens": 8}} if make is whisper else {}
    with compiled(compiles):
        for count in (15_000, 4_001, 700):
            check(pipes, samples[:count], **options)
        check(pipes, [samples, samples[:9_000]], batch_size=2, **options)
