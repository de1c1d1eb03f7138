"""A built Generator against transformers, from Python and from C."""

import collections

import numpy as np
import pytest
import torch
import transformers
from built import compile_c, module_in, run_example
from programs import under_valgrind
from typer.testing import CliRunner

from fusewright.cli.main import app
from fusewright.generation import Generator
from fusewright.generation.tracing import compiling

WORDS, ROOM = 97, 48


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=WORDS, initializer_range=0.3)
    model, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("chat")
    model.generation_config = transformers.GenerationConfig(
        repetition_penalty=1.1, eos_token_id=[2, 50], pad_token_id=0
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "CHUNK", 8)
        (generator := Generator.compile(model, max_length=ROOM)).save(folder / "model.fw")
    done = CliRunner().invoke(app, ["build", str(folder / "model.fw"), "-o", str(folder)])
    assert done.exit_code == 0, done.output
    return model, generator, folder, module_in(folder).load()


def prompt_of(length):
    return torch.randint(3, WORDS, (1, length))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 25, "eos_token_id": None, "repetition_penalty": 1.0},
        {"eos_token_id": list(range(10, 60)), "max_length": 30, "min_length": 24, "num_beams": 1, "pad_token_id": 0},
        {"eos_token_id": list(range(10, 60)), "min_new_tokens": 6, "repetition_penalty": 1.8},
    ],
)
def test_greedy_tokens_are_those_of_transformers_as_a_chat_goes_on_and_back(chat, settings):
    prompt = prompt_of(19)
    for length in (1, 8, 19, 19, 5):
        wanted, streamed = chat[0].generate(prompt[:, :length], **settings).numpy(), []
        assert np.array_equal(chat[3].generate(prompt[:, :length].numpy(), streamed.append, **settings), wanted)
        assert streamed == wanted[0, length:].tolist()


def test_sampling_has_the_distribution_of_transformers_and_follows_its_seed(chat):
    prompt, settings = (
        prompt_of(4),
        {"do_sample": True, "temperature": 2.0, "top_k": 9, "top_p": 0.7, "max_new_tokens": 1},
    )
    scores = chat[0].generate(prompt, **settings, return_dict_in_generate=True, output_scores=True).scores[0][0]
    draws = [int(chat[3].generate(prompt[0].numpy(), seed=seed % 2000, **settings)[-1]) for seed in range(2020)]
    counts, chances = collections.Counter(draws), scores.softmax(0)
    assert set(counts) == set(chances.nonzero().flatten().tolist()) and 2 < len(counts) < 9
    assert all(abs(count / len(draws) - chances[token]) < 0.04 for token, count in counts.items())
    assert draws[:20] == draws[2000:]


def test_sampling_differs_from_process_to_process_unless_the_model_or_the_call_is_seeded(chat, tmp_path):
    settings = {"do_sample": True, "temperature": 5.0, "max_new_tokens": 30, "eos_token_id": None}
    chat[1].build(tmp_path, **settings)
    example = compile_c(tmp_path)
    prompt = prompt_of(3)
    assert run_example(example, [prompt])[0].stdout != run_example(example, [prompt])[0].stdout

    model = module_in(tmp_path).load()

    def sample(**seed):
        return model.generate([5, 6], **seed).tolist()

    assert sample() != sample()
    for seed in (0, -1, 2**64 - 1):
        assert sample(seed=seed) == sample(seed=seed)
    model.seed(7)
    wanted = sample(), sample()
    model.seed(7)
    assert (sample(), sample()) == wanted and wanted[0] != wanted[1]


@pytest.mark.parametrize("is_compiled_anew", [True, False])
def test_the_library_generates_with_other_weights(chat, tmp_path, monkeypatch, is_compiled_anew):
    torch.manual_seed(1)
    other = transformers.LlamaForCausalLM(chat[0].config).eval()
    other.generation_config = chat[0].generation_config
    if is_compiled_anew:
        monkeypatch.setattr(compiling, "CHUNK", 8)
        generator = Generator.compile(other, max_length=ROOM)
    else:
        generator = Generator.load(chat[2] / "model.fw")
        generator.load_state_dict(other.state_dict())
    generator.build(tmp_path)
    prompt = prompt_of(11)
    wanted = other.generate(prompt, max_new_tokens=12).numpy()
    model = module_in(chat[2]).load(tmp_path / "model.weights")
    assert np.array_equal(model.generate(prompt.numpy(), max_new_tokens=12), wanted)
    assert not np.array_equal(chat[3].generate(prompt.numpy(), max_new_tokens=12), wanted)


def test_a_callback_can_stop_generation_or_raise(chat):
    assert len(chat[3].generate([5, 6], lambda _: True)) == len(chat[3].generate([5, 6], lambda _: np.True_)) == 3
    with pytest.raises(ZeroDivisionError):
        chat[3].generate([5, 6], lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([5] * 40, {"max_new_tokens": 9}, "needs room for 49, but the Generator's max_length is 48"),
        ([5] * 60, {}, "needs room for 61"),
        ([], {}, "at least one token"),
        ([WORDS], {}, "the vocabulary has only 97"),
        ([5], {"top_p": 1.5}, "top_p must be a number of at least 0 and at most 1, but got 1.5"),
        ([5], {"num_beams": 2}, "does not support num_beams"),
    ],
)
def test_bad_input_is_refused_by_name(chat, prompt, settings, message):
    with pytest.raises(RuntimeError, match=message):
        chat[3].generate(prompt, **settings)


def test_a_setting_that_the_library_cannot_follow_stops_the_build(chat, tmp_path):
    for setting in ({"num_beams": 2}, {"max_time": 1.0}):
        with pytest.raises(ValueError, match=f"does not support {next(iter(setting))}"):
            chat[1].build(tmp_path, **setting)


def test_the_c_example_prints_each_token_and_leaks_nothing(chat):
    prompt = prompt_of(11)
    done, (whole,) = run_example(compile_c(chat[2]), [prompt], under_valgrind(), ["12"])
    wanted = chat[0].generate(prompt, max_new_tokens=12).numpy()
    assert (done.returncode, done.stderr) == (0, "") and np.array_equal(whole, wanted)
    assert list(map(int, done.stdout.split())) == wanted[0, 11:].tolist()
