"""Plain decoding, beams and prompt lookup against transformers' `generate`, over random settings."""

import random

import pytest
import torch
import transformers
from eager_engine import WORDS, Stream, drawn_from, tiny

import fusewright
from fusewright.generation.reads import Prompt
from fusewright.generation.search.beams.shortlist import Shortlist
from fusewright.generation.search.call import prepare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:transformers")

KINDS = ("gpt2", "t5")
SHARED = {
    "max_new_tokens": [1, 5, 9, 9],
    "eos_token_id": [None, 7, [3, 4], list(range(20, 26))],
    "pad_token_id": [0, 0, 5],
    "min_new_tokens": [None, None, None, 3],
    "repetition_penalty": [None, None, None, 1.5],
    "no_repeat_ngram_size": [None, None, None, 2],
    "stopping_criteria": [None, None, None, [lambda tokens, _: tokens[:, -2:].sum(1) % 7 == 0]],
    "prefix_allowed_tokens_fn": [None] * 5 + [lambda row, text: list(range((row + int(text[-1])) % 2, WORDS, 2))],
    "return_dict_in_generate": [False, True],
    "output_scores": [False, False, True],
    "output_logits": [False, False, True],
}


def random_inputs(kind, draw):
    rows, length = draw.randint(1, 3), draw.randint(1, 7)
    tokens = torch.tensor([[draw.randrange(1, WORDS) for _ in range(length)] for _ in range(rows)])
    mask = torch.arange(length) >= torch.tensor([[draw.randrange(length)] for _ in range(rows)])
    mask = mask.flip(1) if kind == "t5" and draw.random() < 0.7 else mask
    inputs = {draw.choice(["inputs", "input_ids"]): tokens * mask, "attention_mask": mask.long()}
    if kind == "t5" and draw.random() < 0.3:
        inputs["decoder_input_ids"] = torch.tensor([[draw.choice([0, 9]), draw.randrange(WORDS)] for _ in range(rows)])
        inputs["decoder_attention_mask"] = torch.ones(rows, 2, dtype=torch.int64)
    return inputs


def assert_same(kind, seed, arguments):
    found = []
    for each in tiny(kind):
        torch.manual_seed(seed)
        found.append(each.generate(**arguments))
    wanted, got = found
    if isinstance(wanted, torch.Tensor):
        wanted, got = {"sequences": wanted}, {"sequences": got}
    names = ("sequences", "scores", "logits", "sequences_scores", "beam_indices")
    wanted = {name: wanted[name] for name in names if name in wanted}
    torch.testing.assert_close(dict(got), wanted, atol=2e-3, rtol=1e-3, msg=lambda text: f"{text}\n{seed} {arguments}")


@pytest.mark.parametrize("kind", KINDS)
def test_plain_decoding_gives_what_transformers_does(kind):
    for seed in range(100):
        draw = random.Random(seed)
        arguments = random_inputs(kind, draw) | drawn_from(SHARED, draw)
        if draw.random() < 0.5:
            sampling = {"top_k": [0, 8], "top_p": [None, 0.9], "num_return_sequences": [1, 1, 3]}
            arguments |= {"do_sample": True} | drawn_from(sampling, draw)
        assert_same(kind, seed, arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_beams_give_what_transformers_does(kind):
    choices = {
        "num_beams": [2, 3, 4],
        "num_return_sequences": [1, 2],
        "length_penalty": [None, -1.0, 0.0, 0.6, 2.0],
        "early_stopping": [False, True, "never"],
        "do_sample": [False, False, True],
    }
    for seed in range(100):
        draw = random.Random(seed)
        assert_same(kind, seed, random_inputs(kind, draw) | drawn_from(SHARED | choices, draw))


def test_beams_go_through_forced_tokens_and_narrow_constraints():
    inputs = {"input_ids": torch.tensor([[4, 8, 9], [6, 2, 3]]), "num_beams": 3, "eos_token_id": 1, "max_length": 7}
    assert_same("t5", 0, inputs | {"forced_bos_token_id": 5, "forced_eos_token_id": 1, "num_return_sequences": 3})
    titles = [[0, 5, 6, 1], [0, 5, 7, 8, 1]]

    def allowed(_, text):
        return [each[len(text)] for each in titles if each[:-1][: len(text)] == text.tolist()] or [1]

    assert_same("t5", 0, inputs | {"prefix_allowed_tokens_fn": allowed, "num_return_sequences": 2})


@pytest.mark.parametrize("settings", [{"num_return_sequences": 2}, {"num_beams": 2}, {}])
def test_a_seed_stands_for_manual_seed_and_leaves_the_default_generator_alone(settings):
    model, engine = tiny("gpt2")
    prompt = torch.tensor([[4, 8, 9]])
    torch.manual_seed(7)
    wanted = model.generate(prompt, do_sample=True, **settings)
    state = torch.get_rng_state()
    assert torch.equal(engine.generate(prompt, do_sample=True, seed=7, **settings), wanted)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("settings", [{"do_sample": True, "num_return_sequences": 3}, {"num_beams": 3}])
def test_a_prompt_is_read_once_and_rows_that_have_ended_leave(settings):
    _, engine = tiny("t5")
    prompts = torch.tensor([[4, 8, 9], [6, 2, 3], [30, 31, 12]])
    engine.generate(prompts, eos_token_id=list(range(5, 15)), seed=1, max_new_tokens=30, **settings)
    first, *later = engine.rounds
    assert len(first) == engine.encoded == 3
    assert not any(isinstance(each, Prompt) for reads in later for each in reads)
    assert len(later[-1]) < len(later[0])


def test_with_no_input_a_text_starts_from_the_first_token():
    assert_same("gpt2", 0, {})


@pytest.mark.parametrize("kind", KINDS)
def test_lookup_changes_nothing_but_the_number_of_rounds(kind):
    _, engine = tiny(kind)
    saved = 0
    for seed in range(20):
        draw = random.Random(seed)
        prompt = torch.tensor([[draw.randrange(1, 5) for _ in range(draw.randint(1, 12))]])
        settings = drawn_from({"do_sample": [False, True], "eos_token_id": [None, 4], "max_length": [20, 64]}, draw)
        most = draw.choice([None, 2])
        runs = []
        for cap in (0, most):
            calls = []

            def few_words(tokens, scores, calls=calls):
                calls.append(tokens.tolist())
                return scores.masked_fill(torch.arange(WORDS) > 4, -torch.inf)

            stream = Stream()
            torch.manual_seed(seed)
            tokens = engine.generate(
                prompt, logits_processor=[few_words], streamer=stream, prompt_lookup_num_tokens=cap, **settings
            )
            runs.append((tokens.tolist(), calls, stream.parts, torch.rand(1).item()))
            longest = max((len(reads[0].draft) for reads in engine.rounds[1:]), default=0)
            assert cap is None or longest <= cap
            saved += len(calls) - len(engine.rounds)
        assert runs[0] == runs[1]
    assert saved > 100


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "num_return_sequences": 2}])
@pytest.mark.parametrize("kind", KINDS)
def test_a_streamer_hears_what_it_does_from_transformers(kind, settings):
    streams = Stream(), Stream()
    for each, stream in zip(tiny(kind), streams, strict=True):
        torch.manual_seed(0)
        each.generate(torch.tensor([[4, 8], [6, 2]]), streamer=stream, eos_token_id=list(range(9, 19)), **settings)
    assert streams[0].parts == streams[1].parts


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 2}, {"num_beams": 2, "do_sample": True}])
def test_default_dtypes_and_devices_do_not_matter(settings):
    _, engine = tiny("t5")
    logits = torch.randn(1, WORDS).numpy()
    prompt = torch.tensor([[4, 8]])
    arguments = {"seed": 0, "return_dict_in_generate": True, "output_scores": True, **settings}

    def result():
        search = prepare(engine.facts, prompt, None, arguments).search(None)
        reads = next(search)
        try:
            while True:
                reads = search.send([logits] * len(reads))
        except StopIteration as stop:
            return dict(stop.value)

    wanted = result()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = result()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "runs_user_code"),
    [
        ({"num_beams": 2, "repetition_penalty": 1.2}, False),
        ({"streamer": Stream(), "logits_processor": transformers.LogitsProcessorList()}, False),
        ({"logits_processor": [max]}, True),
        ({"stopping_criteria": [max]}, True),
        ({"prefix_allowed_tokens_fn": max}, True),
    ],
)
def test_a_call_says_whether_it_runs_the_code_of_its_caller(arguments, runs_user_code):
    assert prepare(tiny("gpt2")[1].facts, torch.tensor([[1]]), None, arguments).runs_user_code is runs_user_code


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        ("gpt2", {"input_ids": torch.tensor([[1]])}, "both inputs and input_ids"),
        ("gpt2", {"inputs": None, "bos_token_id": None}, "needs input_ids"),
        ("gpt2", {"decoder_input_ids": torch.tensor([[1]])}, "does not support decoder_input_ids"),
        ("gpt2", {"language": "en"}, "does not support language"),
        ("gpt2", {"num_beams": 2, "streamer": Stream()}, "cannot follow beam search"),
        ("gpt2", {"num_beams": 10**9}, "at most 4096"),
        ("gpt2", {"streamer": print}, "must have `put` and `end`"),
        ("gpt2", {"logits_processor": max}, "must be a list of functions"),
        ("gpt2", {"stop_strings": "a"}, "needs the model's tokenizer"),
        ("gpt2", {"max_new_tokens": 63}, "needs room for 65"),
        ("t5", {"max_new_tokens": 64}, "needs room for 65"),
        ("t5", {"inputs": torch.ones(1, 65, dtype=torch.int64)}, "encoder takes only 64"),
        ("t5", {"inputs": torch.ones(4, 1, dtype=torch.int64)}, "batch_size is 3"),
        ("t5", {"inputs": torch.tensor([[WORDS]])}, f"the token {WORDS}"),
        ("t5", {"attention_mask": torch.zeros(1, 2)}, "hides the whole of a row"),
        ("t5", {"decoder_start_token_id": None}, "needs decoder_start_token_id"),
        ("t5", {"decoder_start_token_id": -1}, "decoder_start_token_id holds the token"),
        ("t5", {"decoder_input_ids": torch.ones(2, 1, dtype=torch.int64)}, "has 2 rows"),
        ("t5", {"decoder_attention_mask": torch.ones(1, 3)}, r"shape \[1, 1\]"),
    ],
)
def test_a_bad_call_is_refused_when_it_is_prepared(kind, arguments, cause):
    arguments = {"inputs": torch.tensor([[4, 8]]), "attention_mask": None} | arguments
    with pytest.raises(fusewright.FusewrightError, match=cause):
        prepare(tiny(kind)[1].facts, arguments.pop("inputs"), arguments.pop("attention_mask"), arguments)


@pytest.mark.parametrize("words", [1, 15, 16, 50, 32128])
def test_the_shortlist_of_beams_is_a_top_k_of_a_log_softmax(words):
    torch.manual_seed(words)
    count = min(8, 2 * words)
    shortlist = Shortlist(count, words)
    for order in (torch.clone, lambda rows: rows.sort().values):
        logits = order(torch.randn(4, words) * 5 + 100)
        logits[:, 1::7] = -torch.inf
        scores = -torch.rand(4) * torch.tensor([1, 1, 30, 1])
        wanted = (logits.log_softmax(1) + scores[:, None]).flatten().topk(count)
        normalised = torch.empty(4, words).numpy()
        for row, out in zip(logits.numpy(), normalised, strict=True):
            shortlist.log_softmax(row, out)
        for rows, are_logits in ((logits.numpy(), True), (normalised, False)):
            for origin, row in enumerate(rows):
                shortlist.offer(origin, scores.numpy()[origin], row, are_logits)
            sums, places = shortlist.take()
            assert places == wanted.indices.tolist()
            torch.testing.assert_close(torch.tensor(sums), wanted.values)
