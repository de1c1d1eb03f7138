"""`Generator` against transformers' own `generate`, on small models with random weights."""

import copy
import functools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generation.tiny_models import tiny_model
from helpers import run_python
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app
from fusewright.cpu.gemm.microkernels import multiplies_bfloat16
from fusewright.generation import Generator
from fusewright.generation.engine.runner import Runner
from fusewright.generation.tracing import compiling
from fusewright.llvm.target import host_target

WORDS = 97
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GROUPED,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 48},
    "qwen3": {**GROUPED, "head_dim": 24},
    "gemma2": {**GROUPED, "head_dim": 16, "sliding_window": 5},
    "gemma3_text": {
        **GROUPED,
        "head_dim": 16,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mixtral": {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2},
}
# Batches take twice as long to compile.
BATCHED = ("llama", "gpt2", "gemma3_text")


def make_model(kind, **changes):
    torch.manual_seed(0)
    tokens = {"vocab_size": WORDS, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    # Tied to a random embedding, the output layer would only repeat the last token.
    options = {"initializer_range": 0.2, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | tokens | options | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@functools.cache
def compiled(kind):
    model = make_model(kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "CHUNK", 8)
        return model, Generator.compile(model, max_length=64, batch_size=3 if kind in BATCHED else 1)


def prompt_of(length, rows=1):
    return torch.randint(1, WORDS, (rows, length))


def padded_batch():
    mask = torch.arange(11) >= torch.tensor([[0], [10], [4]])
    return prompt_of(11, 3) * mask, mask.long()


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=pytest.mark.slow) if each in ("qwen3", "gemma2") else each for each in CONFIGS]
)
def test_greedy_tokens_are_those_of_transformers(kind):
    model, generator = compiled(kind)
    padded = [each[-generator.batch_size :] for each in padded_batch()]
    for tokens, mask in [padded, *((prompt_of(length), None) for length in (1, 2, 8, 17, 28))]:
        options = {"attention_mask": mask, "max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
        got, wanted = generator.generate(tokens, **options), model.generate(tokens, **options)
        assert torch.equal(got.sequences, wanted.sequences) and len(got.sequences[0, -20:].unique()) > 3
        torch.testing.assert_close(got["logits"], wanted.logits, atol=2e-4, rtol=1e-4)
    assert not generator.report.fallbacks


class Stream:
    def __init__(self):
        self.parts = []

    def put(self, tokens):
        self.parts.append(tokens.tolist())
        tokens.zero_()

    def end(self):
        self.parts.append("end")


SETTINGS = [
    {},
    {"max_length": 19},
    {"eos_token_id": list(range(10, 30)), "max_new_tokens": 30},
    {"eos_token_id": list(range(10, 60)), "min_new_tokens": 6, "pad_token_id": 5},
    {"eos_token_id": torch.arange(10, 60), "min_length": 14, "pad_token_id": None},
    {"repetition_penalty": 1.7},
    {"do_sample": True},
    {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": list(range(10, 20)), "length_penalty": 0.5},
    {"do_sample": True, "min_p": 0.1, "no_repeat_ngram_size": 2, "num_return_sequences": 2},
    {"prefix_allowed_tokens_fn": lambda row, _: [9 + row, 20, 30], "bad_words_ids": [[20, 30]]},
    {"do_sample": True, "temperature": 3.0, "top_k": 7, "top_p": 0.8, "repetition_penalty": 1.2},
    {"do_sample": True, "top_k": 0, "top_p": 0.6, "temperature": 2.0},
    {"do_sample": True, "top_k": None, "temperature": 5.0, "num_beams": 1, "use_cache": True},
    {"generation_config": transformers.GenerationConfig(max_new_tokens=4, do_sample=True, top_k=3), "top_k": 9},
    {"logits_processor": [transformers.NoRepeatNGramLogitsProcessor(1)]},
    {"repetition_penalty": 1.7, "logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(0.8)]},
    {"stopping_criteria": [lambda tokens, _: tokens[:, -1] % 5 == 0], "eos_token_id": 3},
    {"stopping_criteria": [transformers.MaxLengthCriteria(40)]},
    {"stopping_criteria": [transformers.MaxLengthCriteria(each) for each in (20, 17)], "max_new_tokens": 2},
    {"stopping_criteria": [transformers.MaxLengthCriteria(3)], "max_new_tokens": 500},
    {"stopping_criteria": [transformers.MaxTimeCriteria(1e9)], "max_time": 0.0},
    {"stopping_criteria": [transformers.EosTokenCriteria(list(range(70, 85)))], "eos_token_id": list(range(10, 60))},
    {"stopping_criteria": [transformers.EosTokenCriteria(list(range(70, 85)))], "pad_token_id": 5},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: "-".join(each))
def test_each_setting_gives_the_same_tokens_from_the_same_seed(settings):
    (tokens, mask), found = padded_batch(), []
    for each in compiled("llama"):
        torch.manual_seed(3)
        found.append(each.generate(tokens, attention_mask=mask, **copy.deepcopy(settings)))
    assert torch.equal(*found) and found[1].is_contiguous()


class OwnPenalty(transformers.RepetitionPenaltyLogitsProcessor):
    """A subclass replaces nothing."""


class Reversal:
    """Where it stands in the order shows in the scores, even beside a processor that only forbids tokens."""

    def __call__(self, input_ids, scores):
        return scores.flip(1) + 1


def test_given_processors_replace_built_ins_and_keep_the_order_of_transformers():
    (model, generator), (tokens, mask), draw = compiled("llama"), padded_batch(), random.Random(0)
    processors = [
        *(transformers.RepetitionPenaltyLogitsProcessor(each) for each in (1.05, 3.0)),
        *(transformers.MinLengthLogitsProcessor(13, [4, 5]), transformers.MinNewTokensLengthLogitsProcessor(11, 1, 6)),
        *(transformers.TemperatureLogitsWarper(2.0), transformers.TopKLogitsWarper(60)),
        *(transformers.TopPLogitsWarper(0.97), OwnPenalty(1.4), Reversal()),
    ]
    choices = {
        "repetition_penalty": [1.0, 1.6],
        "eos_token_id": [None, [7, 8], [7, 8]],
        "min_length": [0, 14],
        "min_new_tokens": [None, 0, 3],
        "do_sample": [False, True],
        "temperature": [1.0, 0.7],
        "top_k": [0, 40],
        "top_p": [1.0, 0.9],
    }
    for seed in range(150):
        settings = {name: draw.choice(values) for name, values in choices.items()}
        settings |= {"logits_processor": draw.choices(processors, k=draw.randint(1, 5)), "max_new_tokens": 4}
        found = []
        for each in (generator, model):
            torch.manual_seed(seed)
            options = {"attention_mask": mask, "return_dict_in_generate": True, "output_scores": True}
            found.append(each.generate(tokens, **options, **settings))
        assert torch.equal(found[0].sequences, found[1].sequences), settings
        torch.testing.assert_close(found[0].scores, found[1].scores, atol=2e-3, rtol=1e-3)


def test_a_streamer_hears_the_prompt_each_token_and_the_end():
    (model, generator), prompt, stream = compiled("llama"), prompt_of(3), Stream()
    whole = generator.generate(prompt, max_new_tokens=4, streamer=stream)
    assert torch.equal(whole, model.generate(prompt, max_new_tokens=4))
    assert stream.parts == [prompt.tolist(), *whole[0, 3:, None].tolist(), "end"]


@pytest.fixture
def reads(monkeypatch):
    """How many tokens each step takes in."""
    counts, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, step: counts.append(step.tokens) or run(self, step))
    return counts


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_chats_that_take_turns_each_read_only_what_is_new(kind, reads):
    (model, generator), instructions = compiled(kind), torch.arange(90, 96)[None]
    chats = [instructions] * 6
    plain = {"max_new_tokens": 4, "prompt_lookup_num_tokens": 0}
    for turn in range(3):
        for number, chat in enumerate(chats):
            prompt = torch.cat([chat, torch.full((1, 5), 1 + number + 6 * turn)], 1)
            reads.clear()
            chats[number] = generator.generate(prompt, **plain)
            assert torch.equal(chats[number], model.generate(prompt, max_new_tokens=4))
            assert reads == ([6] if turn else [5] if number else [8, 3]) + [1, 1, 1]
    assert torch.equal(generator.generate(prompt, **plain), chats[-1]) and reads[-4:] == [1] * 4


def test_the_same_tokens_under_another_mask_are_another_conversation():
    (model, generator), prompt = compiled("llama"), prompt_of(9)
    for hidden in (None, 0, 4, 8):
        mask = torch.ones_like(prompt)
        mask[0, [] if hidden is None else [hidden]] = 0
        assert torch.equal(
            *(each.generate(prompt, attention_mask=mask, max_new_tokens=6) for each in (model, generator))
        )


def test_a_call_that_is_interrupted_leaves_a_true_cache():
    (model, generator), prompt = compiled("llama"), prompt_of(12)

    def interrupt(tokens, _):
        if tokens.shape[1] == 15:
            raise KeyboardInterrupt
        return False

    with pytest.raises(KeyboardInterrupt):
        generator.generate(prompt, stopping_criteria=[interrupt])
    assert torch.equal(generator.generate(prompt), model.generate(prompt))


@pytest.mark.parametrize("is_tight", [False, True])
def test_threads_share_steps_and_each_gets_the_answer_that_it_would_alone(is_tight, reads):
    (model, generator), draw = compiled("llama"), random.Random(0)
    if is_tight:
        generator = Generator(generator._program, generator._facts | {"cache_bytes": 40960})
    kinds = [{}, {"do_sample": True}, {"num_beams": 3}, {"logits_processor": [Reversal()]}]
    calls = [
        (
            torch.cat([torch.ones(1, draw.choice([5, 20]), dtype=torch.int64), prompt_of(at % 7 + 1)], 1),
            kinds[at % 4],
            at,
        )
        for at in range(24)
    ]

    def answer(prompt, settings, seed):
        return generator.generate(prompt, **settings, seed=seed, prompt_lookup_num_tokens=0)

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(answer, *zip(*calls, strict=True)))
    assert len(reads) < len(calls) * 20 or is_tight
    for got, (prompt, settings, seed) in zip(answers, calls, strict=True):
        torch.manual_seed(seed)
        assert torch.equal(got, model.generate(prompt, **settings))


def test_an_answer_that_repeats_its_prompt_takes_few_steps(reads):
    (model, generator), prompt = compiled("llama"), torch.arange(10, 40)[None]
    quote = {"prefix_allowed_tokens_fn": lambda _, seen: [10 + len(seen) - 30], "max_new_tokens": 28}
    options = {"return_dict_in_generate": True, "output_logits": True}
    got, wanted = (each.generate(prompt, **quote, **options) for each in (generator, model))
    torch.testing.assert_close(got.logits, wanted.logits, atol=2e-4, rtol=1e-4)
    assert len(reads) < 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"max_new_tokens": 61}, "needs room for 65, but the Generator's max_length is 64"),
        ({"input_ids": torch.ones(1, 64, dtype=torch.int64)}, "needs room for 65"),
        ({"stopping_criteria": [transformers.MaxLengthCriteria(65)]}, r"MaxLengthCriteria\(65\) needs room for 65"),
        ({"max_length": 4}, "leaves room for none"),
        ({"num_beam_groups": 2}, "does not support num_beam_groups=2"),
        ({"max_new_token": 3}, "does not support max_new_token=3"),
        ({"generation_config": transformers.GenerationConfig(guidance_scale=3.0)}, "pass guidance_scale=None"),
        ({"top_p": 1.5}, "top_p must be a number of at least 0 and at most 1"),
        ({"max_new_tokens": 0}, "max_new_tokens must be an integer of at least 1"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"do_sample": True, "temperature": 0}, "pass do_sample=False"),
        ({"input_ids": torch.ones(4, 2, dtype=torch.int64)}, "4 rows, but the Generator's batch_size is 3"),
        ({"input_ids": torch.tensor([[1, WORDS]])}, f"the token {WORDS}"),
        ({"input_ids": torch.ones(1, 3)}, "tensor of integers"),
        ({"input_ids": torch.ones(1, 0, dtype=torch.int64)}, "must hold a token"),
        ({"attention_mask": torch.ones(1, 5)}, r"shape \[1, 4\]"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(arguments, cause, reads):
    with pytest.raises(fusewright.FusewrightError, match=cause):
        compiled("llama")[1].generate(**{"input_ids": prompt_of(4)} | arguments)
    assert not reads


def test_learnt_positions_limit_the_length_and_the_whole_of_it_can_be_used():
    (model, generator), prompt = compiled("gpt2"), prompt_of(40)
    assert generator.max_length == 48
    assert torch.equal(generator.generate(prompt), model.generate(prompt))


def test_models_that_do_not_fit_are_refused_by_their_cause():
    with pytest.raises(TypeError, match="transformers model that can generate, not Linear"):
        Generator.compile(torch.nn.Linear(2, 2))
    with pytest.raises(fusewright.FusewrightError, match="keeps its past in a Cache, but RwkvForCausalLM takes none"):
        Generator.compile(tiny_model("causal", "rwkv"))
    with pytest.raises(
        fusewright.FusewrightError, match=r"cache_bytes is 1,000, but one text of 64 tokens needs 40,960"
    ):
        Generator.compile(make_model("llama"), max_length=64, cache_bytes=1000)
    model = make_model("llama")
    model.model.norm.register_forward_hook(lambda _, inputs, result: result + inputs[0].sum(1, keepdim=True))
    with pytest.raises(fusewright.FusewrightError, match="other logits"):
        Generator.compile(model)


def test_an_old_transformers_is_refused_by_its_version(monkeypatch):
    model = make_model("llama")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(fusewright.FusewrightError, match=r"needs transformers 5 or later.* 4\.57\.1"):
        Generator.compile(model)


def test_an_archive_needs_no_transformers_and_keeps_the_generation_config(tmp_path):
    model, prompt = make_model("mixtral", num_hidden_layers=1), prompt_of(5)
    model.generation_config.update(repetition_penalty=2.0, max_new_tokens=7)
    generator, wanted = Generator.compile(model, max_length=16), model.generate(prompt)
    generator.save(tmp_path / "chat.fw")
    source = f"""
import sys, torch
sys.modules["transformers"] = None
from fusewright.generation import Generator
for recompile in (False, True):
    print(Generator.load({str(tmp_path / "chat.fw")!r}, recompile).generate(torch.tensor({prompt.tolist()})).tolist())
"""
    assert run_python(source).stdout == f"{wanted.tolist()}\n" * 2
    assert torch.equal(pickle.loads(pickle.dumps(generator)).generate(prompt), wanted)
    fusewright.compile(torch.sin, torch.ones(1)).save(tmp_path / "other.fw")
    with pytest.raises(fusewright.FusewrightError, match="holds a Program and no Generator"):
        Generator.load(tmp_path / "other.fw")


@pytest.mark.parametrize(
    ("kind", "name", "most"),
    [
        ("llama", "int8", 0.1),
        pytest.param("mixtral", "int4", 0.6, marks=pytest.mark.slow),
        pytest.param("gpt2", "bfloat16", 0.05, marks=pytest.mark.slow),
    ],
)
def test_prompt_and_decoding_share_one_copy_of_the_rounded_weights(kind, name, most, monkeypatch):
    if name == "bfloat16" and multiplies_bfloat16(host := host_target()):
        # With those instructions a prompt reads the weights in pairs, and so from a second layout.
        monkeypatch.setenv("FUSEWRIGHT_TARGET", "avx512" if host.is_x86 else "neon")
    model, prompt = make_model(kind, initializer_range=0.05), prompt_of(9)
    generator = Generator.compile(model, max_length=32, quantize=name)
    got = generator.generate(prompt, max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        wanted = model(got.sequences).logits[0, 8:-1]
    assert 0 < (torch.cat(got.logits) - wanted).norm() / wanted.norm() < most
    decoding, reading = (
        {each.data_ptr() for each in version._bound if each is not None and each.nbytes > 2048}
        for version in generator._instance.executables.versions[:2]
    )
    assert len(decoding & reading) > 6 and len(decoding - reading) <= 1
    assert "lm_head.weight" in [each.name for each in generator.report.weights]


@pytest.mark.parametrize(
    "repository", ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)]
)
def test_pretrained_models_write_the_same_text(repository):
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(repository)("The sky is blue because", return_tensors="pt")
    generator = Generator.compile(model)
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=24) for each in (model, generator)))


def test_new_weights_drop_the_conversations_and_spare_a_call_in_flight():
    old, generator = compiled("llama")
    generator, new, prompt = pickle.loads(pickle.dumps(generator)), copy.deepcopy(old), prompt_of(12)
    with torch.no_grad():
        for each in new.parameters():
            each.add_(torch.randn_like(each) / 8)
    wanted_old, wanted_new = (each.generate(prompt, max_new_tokens=8) for each in (old, new))
    assert not torch.equal(wanted_old, wanted_new)

    def load_midway(tokens, scores):
        if tokens.shape[1] == 14:
            generator.load_state_dict(new.state_dict())
        return scores

    assert torch.equal(generator.generate(prompt, max_new_tokens=8, logits_processor=[load_midway]), wanted_old)
    assert torch.equal(generator.generate(prompt, max_new_tokens=8), wanted_new)
    with pytest.raises(ValueError, match="lacks"):
        generator.load_state_dict({})
    assert torch.equal(pickle.loads(pickle.dumps(generator)).generate(prompt, max_new_tokens=8), wanted_new)


def test_an_archive_is_quantised_by_the_command_and_takes_new_weights(tmp_path):
    model, generator = compiled("qwen3")
    generator.save(tmp_path / "m.fw")
    assert CliRunner().invoke(app, ["compile", str(tmp_path / "m.fw"), "--quantize", "int8"]).exit_code == 0
    small, prompt = Generator.load(tmp_path / "m.int8.fw"), prompt_of(9)

    def logits(generator):
        return generator.generate(prompt, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits[0]

    assert 1e-3 < (logits(small) - logits(model)).norm() / logits(model).norm() < 0.1
    new = make_model("qwen3", initializer_range=0.1)
    small.load_state_dict(new.state_dict())
    wanted = logits(Generator.compile(new, max_length=64, quantize="int8"))
    assert (logits(small) - logits(new)).norm() < 1.5 * (wanted - logits(new)).norm()
