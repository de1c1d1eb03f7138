"""One architecture of each kind that needs its own handling. `architectures.py` runs all of them."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from generation.architectures import answers, calls, compare
from generation.tiny_models import tiny_model
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from fusewright import FusewrightError
from fusewright.generation import Generator
from fusewright.generation.tracing.scans import unit_lower_inverse


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.cache
def compiled(kind, model_type):
    model = tiny_model(kind, model_type)
    return model, Generator.compile(model, max_length=32, batch_size=2)


@pytest.mark.parametrize(
    ("kind", "model_type", "layout"),
    [
        ("causal", "deepseek_v3", "packed"),  # latent attention
        ("causal", "gemma4_text", "packed"),
        ("causal", "lfm2", "rows"),
        ("seq2seq", "t5", "packed"),
        slow("causal", "gpt_oss", "packed"),  # sinks
        slow("causal", "llama4_text", "packed"),  # chunked masks
        slow("causal", "bloom", "single"),
        slow("causal", "mamba", "rows"),
        slow("causal", "mamba2", "rows"),
        slow("causal", "qwen3_5_text", "rows"),
        slow("seq2seq", "bart", "packed"),
        slow("seq2seq", "marian", "packed"),
        slow("seq2seq", "m2m_100", "single"),
        slow("seq2seq", "whisper", "packed"),
    ],
)
def test_tokens_are_those_of_transformers_alone_together_and_with_beams(kind, model_type, layout):
    model, generator = compiled(kind, model_type)
    given = calls(model)
    wanted = answers(model, given)
    compare(answers(generator, given), wanted)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(answers, [generator] * 4, [given] * 4):
            compare(got, wanted)
    beams = {**given[0], "num_beams": 3, "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(generator.generate(**beams), model.generate(**beams))
    assert generator._facts["layout"] == layout


@pytest.mark.parametrize(("kind", "model_type"), [("causal", "lfm2"), ("seq2seq", "t5")])
def test_states_and_encoders_are_stored_and_take_new_weights(kind, model_type, tmp_path):
    model, generator = compiled(kind, model_type)
    given = calls(model)
    generator.save(tmp_path / "model.fw")
    loaded = Generator.load(tmp_path / "model.fw")
    for each in (loaded, pickle.loads(pickle.dumps(generator))):
        compare(answers(each, given), answers(model, given))
    other = copy.deepcopy(model)
    with torch.no_grad():
        for each in other.parameters():
            each.add_(torch.randn_like(each) / 20)
    loaded.load_state_dict(other.state_dict())
    compare(answers(loaded, given), answers(other, given))


def test_a_chat_with_a_recurrent_model_goes_on_from_its_state():
    model, generator = compiled("causal", "lfm2")
    chat = torch.tensor([[5, 6, 7]])
    for _ in range(3):
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "attention_mask": torch.ones_like(chat)}
        got = generator.generate(chat, **options)
        assert torch.equal(got, model.generate(chat, **options))
        chat = torch.cat([got, torch.tensor([[9, 8, 9]])], 1)


def test_layers_that_share_keys_share_their_cache():
    sizes = {"vocab_size": 97, "hidden_size": 16, "intermediate_size": 16, "global_head_dim": 8}
    layers = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    model = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**sizes, **layers, **heads)).eval()
    generator = Generator.compile(model, max_length=32, batch_size=2)
    compare(answers(generator, calls(model)), answers(model, calls(model)))
    assert generator._facts["cache_tensors"] == 1


def test_a_lora_model_generates_and_takes_its_own_state_dict():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_model("causal", "llama"), config).eval()
    generator = Generator.compile(model, max_length=32, batch_size=2)
    compare(answers(generator, calls(model)), answers(model, calls(model)))
    with torch.no_grad():
        for each in model.parameters():
            each.mul_(2 if each.requires_grad else 1)
    generator.load_state_dict(model.state_dict())
    compare(answers(generator, calls(model)), answers(model, calls(model)))


def test_an_adapter_that_adds_to_the_prompt_is_refused():
    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(FusewrightError, match="PromptTuningConfig adds to the prompt"):
        Generator.compile(peft.get_peft_model(tiny_model("causal", "llama"), config))


def test_weights_that_torchao_has_rounded_give_its_tokens():
    model = tiny_model("causal", "llama")
    quantize_(model, Int8WeightOnlyConfig())
    generator = Generator.compile(model, max_length=32, batch_size=2)
    compare(answers(generator, calls(model)), answers(model, calls(model)))
    assert generator._facts["layout"] == "packed"


@pytest.mark.slow
def test_an_eager_attention_that_does_more_than_its_arguments_say_is_left_to_the_model(monkeypatch):
    llama = transformers.models.llama.modeling_llama

    def capped(module, query, key, value, attention_mask, scaling, **_):
        # Far above the scores of a short trial.
        scores = (query @ key.mT * scaling).clamp(max=30)
        return ((scores + attention_mask).softmax(-1) @ value).transpose(1, 2), None

    monkeypatch.setattr(llama, "eager_attention_forward", capped)
    model = tiny_model("causal", "llama")
    model.set_attn_implementation("eager")
    assert Generator.compile(model, max_length=32)._facts["layout"] == "single"


@pytest.mark.parametrize("size", [1, 2, 5, 64])
def test_the_inverse_that_stands_in_for_a_solver_gives_its_answers(size):
    matrix, right = torch.randn(2, 3, size, size, dtype=torch.float64) / 3
    wanted = torch.linalg.solve_triangular(matrix, right, upper=False, unitriangular=True)
    torch.testing.assert_close(unit_lower_inverse(matrix) @ right, wanted)
