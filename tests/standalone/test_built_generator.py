"""A built Generator against transformers, from Python and from C."""

import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from built import compile_c, module_in, run_example
from programs import on_arm, under_valgrind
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


def random_settings(rng):
    def tokens(most):
        return [rng.randrange(3, WORDS) for _ in range(rng.randint(1, most))]

    choices = {
        "repetition_penalty": rng.choice([0.6, 1.0, 1.4]),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "bad_words_ids": [tokens(2) for _ in range(40)],
        "eos_token_id": tokens(9),
        "min_new_tokens": rng.randint(0, 5),
        "forced_bos_token_id": 1,
        "forced_eos_token_id": rng.choice([2, [0, 2]]),
        "suppress_tokens": tokens(30),
        "begin_suppress_tokens": tokens(50),
    }
    if rng.random() < 0.6:
        cuts = {"temperature": rng.choice([0.7, 3.0]), "top_k": rng.choice([0, 4, 20]), "top_p": 0.8, "min_p": 0.1}
        choices |= cuts
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.4}
    return {**chosen, "do_sample": "top_k" in choices, "max_new_tokens": rng.randint(5, 16)}


def test_random_settings_give_the_tokens_of_transformers_from_the_same_seed(chat):
    for seed in range(60):
        rng = random.Random(seed)
        settings = random_settings(rng)
        prompt = torch.tensor([rng.choices(range(3, WORDS), k=rng.choice([1, 3, 12]))])
        torch.manual_seed(seed)
        wanted = chat[0].generate(prompt, **settings).tolist()
        assert chat[3].generate(prompt.numpy(), seed=seed, **settings).tolist() == wanted, (seed, settings)
    assert chat[1].generate(prompt, seed=seed, **settings).tolist() == wanted


def test_none_keeps_a_number_as_it_was_built_and_turns_off_what_names_tokens(chat):
    prompt = prompt_of(9)
    got = chat[3].generate(prompt.numpy(), repetition_penalty=None, eos_token_id=None, stop_strings=None)
    assert np.array_equal(got, chat[0].generate(prompt, eos_token_id=None))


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
        ([5], {"num_beams": 2}, "does not support num_beams other than 1 .pass num_beams=1"),
        ([5], {"stop_strings": ["a"]}, "does not support stop_strings.*stop from on_token"),
        ([5], {"max_new_token": 2}, "does not support max_new_token"),
        ([5], {"max_new_tokens": 0}, "max_new_tokens must be an integer of at least 1, but got 0"),
        ([5], {"max_new_tokens": 2**63}, "but the Generator's max_length is 48"),
        ([5, 6], {"max_length": 2}, "max_length=2 leaves room for none"),
        ([5], {"top_k": 1.5}, "top_k must be an integer of at least 0, but got 1.5"),
        ([5], {"top_k": [1, 2]}, "top_k must be an integer of at least 0, but got 2 values"),
        ([5], {"min_p": float("nan")}, "min_p must be a number"),
        ([5], {"repetition_penalty": 0}, "repetition_penalty must be a number above 0"),
        ([5], {"do_sample": True, "temperature": 0}, "above 0 for sampling"),
        ([5], {"suppress_tokens": [3, -1]}, "suppress_tokens must be an integer of at least 0, but got -1"),
        ([5], {"bad_words_ids": [3, 4]}, "bad_words_ids must be a list of lists"),
        ([5], {"bad_words_ids": [[3], []]}, "none of them empty"),
        ([5], {"forced_bos_token_id": 2**62}, "forced_bos_token_id has a token that is not in the model's vocabulary"),
        ([5], {"do_sample": True, "suppress_tokens": range(WORDS)}, "no token to sample"),
        ([5], {"decoder_input_ids": [5]}, "has no encoder"),
    ],
)
def test_bad_input_is_refused_by_name(chat, prompt, settings, message):
    with pytest.raises(RuntimeError, match=message):
        chat[3].generate(prompt, **settings)


def test_a_setting_that_the_library_cannot_follow_stops_the_build(chat, tmp_path):
    for setting in ({"num_beams": 2}, {"max_time": 1.0}, {"stop_strings": "."}, {"prefix_allowed_tokens_fn": max}):
        with pytest.raises(ValueError, match=f"does not support {next(iter(setting))}"):
            chat[1].build(tmp_path, **setting)


def test_the_c_example_prints_each_token_and_leaks_nothing(chat):
    prompt = prompt_of(11)
    done, (whole,) = run_example(compile_c(chat[2]), [prompt], under_valgrind(), ["12"])
    wanted = chat[0].generate(prompt, max_new_tokens=12).numpy()
    assert (done.returncode, done.stderr) == (0, "") and np.array_equal(whole, wanted)
    assert list(map(int, done.stdout.split())) == wanted[0, 11:].tolist()


def test_a_program_with_the_first_released_declarations_still_generates(chat):
    source = Path(__file__).with_name("released_generation.c")
    done = subprocess.run(
        [*under_valgrind(), compile_c(chat[2], source, output="released")], capture_output=True, text=True, timeout=300
    )
    settings = {"max_new_tokens": 12, "min_new_tokens": 9, "eos_token_id": [7, 8], "repetition_penalty": 1.5}
    torch.manual_seed(3)
    wanted = chat[0].generate(
        torch.tensor([[5, 9, 4]]), do_sample=True, top_k=9, top_p=0.9, temperature=2.0, **settings
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert list(map(int, done.stdout.split())) == wanted[0, 3:].tolist()


@pytest.mark.parametrize("target", [None, pytest.param("linux-aarch64", marks=pytest.mark.slow)])
def test_c_makes_requests_and_has_bad_ones_refused(chat, tmp_path, target):
    before = on_arm("cortex-a53") if target else under_valgrind()
    chat[1].build(tmp_path, target)
    program = compile_c(tmp_path, Path(__file__).with_name("request_check.c"), target=target)
    done = subprocess.run([*before, program], capture_output=True, text=True, timeout=300)
    torch.manual_seed(8)
    settings = {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "min_p": 0.1, "bad_words_ids": [[4, 7]]}
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        list(map(int, done.stdout.split())) == chat[0].generate(torch.tensor([[5, 9, 4]]), **settings)[0, 3:].tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize(("target", "file"), [("windows-x86_64", "libmodel.dll"), ("macos-aarch64", "libmodel.dylib")])
def test_it_links_for_other_systems(chat, tmp_path, target, file):
    chat[1].build(tmp_path, target)
    assert b"model_generate_from" in (tmp_path / file).read_bytes()


def test_a_generator_from_an_archive_of_version_2_builds(tmp_path):
    Generator.load(Path(__file__).parents[1] / "generation" / "version2.fw").build(tmp_path)
    assert module_in(tmp_path).load().generate([5, 9, 2]).tolist() == [5, 9, 2, 21, 6, 13, 0, 6, 18, 7, 4]
