"""Chat, completion and summaries against transformers' `generate`, on tiny random models."""

import json
import queue
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from helpers import decoded
from text_models import CHATML, CONTEXT, chat_model, only_choice, summariser, tokenizer, tool_template
from typer.testing import CliRunner

from fusewright.cli.chat import Conversation
from fusewright.cli.main import app
from fusewright.cli.messages import inert
from fusewright.generation.generator import engine_in
from fusewright.hub.errors import RequestError, TooLargeError
from fusewright.hub.tasks import load
from fusewright.hub.tasks.task import model_of
from fusewright.hub.tasks.text_generation import TextGeneration
from fusewright.hub.text.choosing import Chooser
from fusewright.hub.text.events import Delta, Finished, choices_of
from fusewright.hub.text.requests import ChatRequest, CompletionRequest, Message, NamedTool, Sampling, Tool

HELLO = [Message("user", "the cat sat")]
END = tokenizer().eos_token_id
NO_END = {END: -100, 2: -100}
PROMPT = tokenizer().apply_chat_template(
    [{"role": "user", "content": "the cat sat"}], chat_template=CHATML, add_generation_prompt=True
)["input_ids"]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "pet": {"enum": ["cat", "東京"]}},
    "required": ["name", "pet"],
    "additionalProperties": False,
}
TOOLS = [Tool("find", "Finds a person.", PERSON), Tool("find_all")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def task(folder):
    compiled = load(folder)
    yield compiled
    compiled.close()


@pytest.fixture(scope="module")
def archive(task, tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "chat.fw"
    task.save(path)
    return str(path)


def generated(model, prompt=PROMPT, **arguments):
    tokens = torch.tensor([prompt])
    result = model.generate(tokens, attention_mask=torch.ones_like(tokens), eos_token_id=[2, END], **arguments)
    return result[0, len(prompt) :].tolist()


def text_of(tokens):
    return decoded(tokenizer(), tokens)


def chat(task, *, messages=HELLO, **sampling):
    return task.chat(ChatRequest(messages, Sampling(**sampling)))


def with_template(task, source):
    stored = model_of(task.compiled)
    files = stored.files
    stored.files = {name: each for name, each in files.items() if name != "chat_template.jinja"}
    stored.files |= {} if source is None else {"chat_template.jinja": source.encode()}
    try:
        return TextGeneration(task.compiled)
    finally:
        stored.files = files


@pytest.fixture
def script(monkeypatch, task):
    """Has the model prefer the tokens that spell a text, and then its end token. A grammar still has the last word."""
    choose = Chooser.choose
    pieces = [task.vocabulary.piece(each, None) for each in range(task.facts["vocabulary"])]

    def follow(text, *, by_letter=False):
        rest = text.encode()

        def preferring(self, logits):
            nonlocal rest
            scores = [
                1e4 + (-99 if by_letter else 99) * len(each) if each and rest.startswith(each) else 0 for each in pieces
            ]
            scores[END] = 5e3
            token = choose(self, np.array(scores, np.float32))
            rest = rest.removeprefix(pieces[token])
            return token

        monkeypatch.setattr(Chooser, "choose", preferring)

    return follow


def test_greedy_chat_is_that_of_transformers(task, model):
    expected = generated(model, max_new_tokens=40)
    events = list(chat(task, max_tokens=40, temperature=0))
    assert only_choice(events).text == text_of(expected)
    assert events[-1] == Finished(len(PROMPT), len(expected))
    assert [each.finish_reason for each in events[:-1]] == [None] * (len(events) - 2) + ["length"]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_p": 0.8}, {"top_k": 5, "repetition_penalty": 1.5}])
def test_a_seed_samples_as_in_transformers(task, model, settings):
    torch.manual_seed(7)
    expected = generated(model, max_new_tokens=30, do_sample=True, **{"top_k": 0, **settings})
    assert only_choice(chat(task, max_tokens=30, seed=7, **settings)).text == text_of(expected)


def test_samples_differ_and_repeat_with_their_seed(task):
    def texts(seed):
        events = list(chat(task, max_tokens=30, n=4, seed=seed, stop=["e"]))
        assert events[-1].prompt_tokens == len(PROMPT)
        return [each.text for each in choices_of(events)]

    assert len(set(texts(-1))) == 4
    assert texts(-1) == texts(-1)
    assert texts(None) != texts(None)


def test_penalties_and_biases_follow_the_protocols_formula(task, model):
    bias = {70: 6.0, 71: 5.0, **NO_END}

    def adjust(tokens, scores):
        counts = torch.bincount(tokens[0, len(PROMPT) :], minlength=scores.shape[1])
        scores = scores - 0.4 * counts + 1.5 * (counts > 0)
        scores[0, list(bias)] += torch.tensor(list(bias.values()))
        return scores

    expected = generated(model, max_new_tokens=40, logits_processor=[adjust])
    answer = chat(task, max_tokens=40, temperature=0, logit_bias=bias, frequency_penalty=0.4, presence_penalty=-1.5)
    assert only_choice(answer).text == text_of(expected) != text_of(generated(model, max_new_tokens=40))


def test_log_probabilities_are_the_models_own(task, model):
    tokens = [*PROMPT, *generated(model, max_new_tokens=8)] * 2
    request = CompletionRequest([tokens], Sampling(max_tokens=0, logprobs=3), echo=True)
    first, *entries = only_choice(task.complete(request)).logprobs
    expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1).detach()
    assert first.logprob is None
    chosen = expected.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    torch.testing.assert_close(torch.tensor([each.logprob for each in entries]), chosen, atol=1e-4, rtol=0)
    top = torch.tensor([[each.logprob for each in entry.top] for entry in entries])
    torch.testing.assert_close(top, expected.topk(3).values, atol=1e-4, rtol=0)
    (entry,) = only_choice(chat(task, max_tokens=1, temperature=0.5, logit_bias={70: 100}, logprobs=0)).logprobs
    assert entry.logprob == pytest.approx(float(expected[len(PROMPT) - 1, 70]), abs=1e-4)


def test_a_character_is_told_whole_and_its_bytes_add_up(task, script):
    script("a 🌍 b")
    events = list(chat(task, logprobs=0))
    assert "🌍" in [each.text for each in events[:-1]]
    answer = only_choice(events)
    assert (answer.text, answer.finish_reason) == ("a 🌍 b", "stop")
    assert b"".join(each.bytes for each in answer.logprobs) == "a 🌍 b".encode()


@pytest.mark.parametrize(
    ("stop", "text", "reason"), [("t sa", "the ca", "stop"), ("the", "", "stop"), ("sat!", "the cat sat", "length")]
)
def test_stop_strings_are_left_out_with_their_tokens(task, script, stop, text, reason):
    script("the cat sat", by_letter=True)
    answer = only_choice(chat(task, max_tokens=11, stop=[stop], logprobs=0))
    assert (answer.text, answer.finish_reason) == (text, reason)
    assert "".join(each.token for each in answer.logprobs) == text


def test_the_stop_strings_of_the_config_hold_where_a_request_has_none(task, script, monkeypatch):
    monkeypatch.setitem(task.facts["config"], "stop_strings", ["at s"])
    stopping = with_template(task, CHATML)
    for stop, text in [((), "the c"), (["sat"], "the cat ")]:
        script("the cat sat")
        assert only_choice(chat(stopping, stop=stop)).text == text


@pytest.mark.parametrize("message", [{"role": "user", "content": "a"}, Message("user", 1), Message("user", ["a"])])
def test_a_message_of_the_wrong_type_is_refused(task, message):
    with pytest.raises(RequestError, match="messages must"):
        task.chat(ChatRequest([message]))


@pytest.mark.parametrize("prompts", ["the cat", [5, 6]])
def test_a_prompt_that_is_not_in_a_list_is_refused(task, prompts):
    with pytest.raises(RequestError, match="prompts must be a list"):
        task.complete(CompletionRequest(prompts))


def test_several_prompts_have_their_choices_in_order(task, model):
    prompts = [tokenizer()("the dog")["input_ids"], PROMPT]
    events = list(task.complete(CompletionRequest(["the dog", PROMPT], Sampling(9, 0, n=2))))
    expected = [text_of(generated(model, each, max_new_tokens=9)) for each in prompts for _ in range(2)]
    assert [each.text for each in choices_of(events)] == expected
    assert events[-1] == Finished(sum(map(len, prompts)), 36)


def test_an_echo_has_nothing_that_the_tokenizer_added(task):
    answers = choices_of(task.complete(CompletionRequest(["", "a</s>b", [1, 2]], Sampling(0), echo=True)))
    assert [each.text for each in answers] == ["", "a</s>b", "<s></s>"]


def test_an_answer_ends_with_the_context(task):
    events = list(task.complete(CompletionRequest([[70] * (CONTEXT - 5)], Sampling(logit_bias=NO_END))))
    assert (events[-2].finish_reason, events[-1].completion_tokens) == ("length", 5)


def test_requests_that_overlap_or_leave_do_not_disturb_each_other(task, model):
    def answer(seed):
        return only_choice(chat(task, max_tokens=20, seed=seed, logit_bias=NO_END)).text

    def disturbed(seed):
        leaving = chat(task, logit_bias=NO_END, n=2)
        leaving.start(lambda event: None)
        if seed % 2:
            leaving.cancel()
        tokens = task.compiled.generate(torch.tensor([PROMPT]), max_new_tokens=5)[0, len(PROMPT) :]
        assert tokens.tolist() == generated(model, max_new_tokens=5)
        text = answer(seed)
        leaving.cancel()
        return text

    alone = [answer(each) for each in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(disturbed, range(12))) == alone


@pytest.mark.parametrize("raises", [False, True])
def test_a_cancelled_stream_leaves_the_batch_within_a_step(task, raises):
    stream = chat(task, logit_bias={70: 100}, n=2)
    heard = []
    has_cancelled = threading.Event()

    def listen(event):
        heard.append(event)
        has_cancelled.set()
        if raises:
            raise ConnectionError
        stream.cancel()

    stream.start(listen)
    assert has_cancelled.wait(60)
    texts = queue.SimpleQueue()
    scheduler = engine_in(task.compiled)._batch._scheduler
    chat(task, max_tokens=1).start(lambda event: texts.put(len(scheduler._texts)))
    assert texts.get(timeout=60) == 1
    assert len(heard) == 1


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (ChatRequest([]), "messages"),
        (ChatRequest([Message("root", "a")]), "messages"),
        (ChatRequest([Message("user", "0 1 " * CONTEXT)]), "messages"),
        (ChatRequest([Message("user", " " * 10**7)]), "messages"),
        (ChatRequest(HELLO, Sampling(max_tokens=CONTEXT)), "max_tokens"),
        (ChatRequest(HELLO, Sampling(max_tokens=0)), "max_tokens"),
        (ChatRequest(HELLO, Sampling(temperature=float("nan"))), "temperature"),
        (ChatRequest(HELLO, Sampling(n=129)), "n"),
        (ChatRequest(HELLO, Sampling(stop=[""])), "stop"),
        (ChatRequest(HELLO, Sampling(logit_bias={10**6: 1})), "logit_bias"),
        (ChatRequest(HELLO, tool_choice="required"), "tool_choice"),
        (ChatRequest(HELLO, tools=TOOLS, tool_choice=NamedTool("other")), "tool_choice"),
        (ChatRequest(HELLO, tools=[Tool('a"b')]), "tools"),
        (ChatRequest(HELLO, tools=[Tool("f", None, {"not": {}}, strict=True)]), "tools"),
        (ChatRequest(HELLO, schema={"type": "array", "uniqueItems": True}), "response_format"),
        (ChatRequest(HELLO, schema={"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (ChatRequest(HELLO, schema={"x-guidance": {"lenient": True}, "not": {}}), "response_format"),
        (ChatRequest(HELLO, schema=json.loads('{"items":' * 70 + "{}" + "}" * 70)), "response_format"),
        (CompletionRequest([]), "prompt"),
        (CompletionRequest([[]]), "prompt"),
        (CompletionRequest([[-1]]), "prompt"),
        (CompletionRequest([[70] * CONTEXT]), "prompt"),
    ],
)
def test_a_bad_request_is_refused_at_once_by_its_field(task, request_, param):
    with pytest.raises(RequestError) as refusal:
        (task.chat if isinstance(request_, ChatRequest) else task.complete)(request_)
    assert refusal.value.param == param


def test_a_large_schema_is_too_large(task):
    with pytest.raises(TooLargeError):
        task.chat(ChatRequest(HELLO, schema={"enum": list(range(50_000))}))


def test_a_schema_that_would_overflow_the_stack_is_refused(task):
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(2500)} | {"2500": {"type": "integer"}}
    schema = {"$defs": chain, "properties": {"a": {"$ref": "#/$defs/0"}}}
    with pytest.raises(RequestError, match="too complex"):
        task.chat(ChatRequest(HELLO, schema=schema))
    deep = json.loads('{"type": "array", "minItems": 1, "items":' * 60 + "{}" + "}" * 60)
    assert only_choice(task.chat(ChatRequest(HELLO, Sampling(max_tokens=4), schema=deep))).text == "[[[["


def test_a_model_with_no_template_cannot_chat(task):
    with pytest.raises(RequestError, match="no chat template"):
        with_template(task, None).chat(ChatRequest(HELLO))


def test_every_sample_keeps_to_its_schema(task):
    for answer in choices_of(task.chat(ChatRequest(HELLO, Sampling(n=16, seed=0), schema=PERSON))):
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), PERSON)


# How a template writes calls, and two calls as its model would.
ARGUMENTS = '{"name": "}\\"{", "pet": "東京"}'
FORMATS = {
    "told": (
        None,
        f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "find_all", "arguments": {}}\n</tool_call>',
    ),
    "tags": (
        "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}",
        f'<call>{{"name": "find", "arguments": {ARGUMENTS}}}</call>'
        '<call>{"name": "find_all", "arguments": {}}</call>',
    ),
    "special tokens": (
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
        "{% endfor %}",
        f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}[TOOL_CALLS]find_all[ARGS]{{}}",
    ),
    "list with ids": (
        "[TOOL_CALLS][{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}{% endfor %}]',
        f'[TOOL_CALLS][{{"name": "find", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}, '
        '{"name": "find_all", "arguments": {}, "id": "123456789"}]',
    ),
    "one bare call": (
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}"
        "{% set f = m.tool_calls[0].function %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        f'{{"name": "find", "parameters": {ARGUMENTS}}}',
    ),
}


@pytest.fixture(scope="module", params=FORMATS)
def caller(request, task):
    """A task with a template, and the text of its calls."""
    calls, text = FORMATS[request.param]
    own = with_template(task, CHATML if calls is None else tool_template(calls))
    yield own, text
    own.close()


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_read_as_they_stream(caller, script, choice):
    task, text = caller
    is_bare = text.startswith("{")
    before = "a < b [x] " if choice == "auto" and not is_bare else ""
    script(before + text, by_letter=choice == "auto")
    events = list(task.chat(ChatRequest(HELLO, Sampling(temperature=0, stop=["name", "] !"]), TOOLS, choice)))
    answer = only_choice(events)
    assert (answer.text, answer.finish_reason) == (before, "tool_calls")
    expected = [("find", ARGUMENTS), ("find_all", "{}")]
    assert [(each.name, each.arguments) for each in answer.tool_calls] == expected[: 1 if is_bare else 2]
    assert sum(isinstance(each, Delta) and bool(each.tool_calls) for each in events) > 5
    again = [*HELLO, Message("assistant", None, tool_calls=answer.tool_calls)]
    again += [Message("tool", "21", tool_call_id=each.id) for each in answer.tool_calls]
    assert task.chat(ChatRequest(again, tools=TOOLS)).prompt_tokens > events[-1].prompt_tokens


@pytest.mark.parametrize("text", ['{"name": "Bob"}', "the <tool_ca", '{"name": "fi', 'see {"name": "find"'])
def test_text_that_is_no_call_stays_text(caller, script, text):
    script(text)
    answer = only_choice(caller[0].chat(ChatRequest(HELLO, tools=TOOLS)))
    assert (answer.text, answer.tool_calls, answer.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize(("choice", "parallel"), [(NamedTool("find"), True), ("required", False)])
def test_a_demanded_call_is_one_valid_call(caller, choice, parallel):
    for answer in choices_of(caller[0].chat(ChatRequest(HELLO, Sampling(n=8, seed=0), TOOLS, choice, parallel))):
        (call,) = answer.tool_calls
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        assert call.name == "find" or choice == "required"
        jsonschema.validate(json.loads(call.arguments), PERSON if call.name == "find" else {"const": {}})


def test_with_no_tool_choice_the_model_is_not_told_of_tools(task):
    assert task.chat(ChatRequest(HELLO, tools=TOOLS, tool_choice="none")).prompt_tokens == len(PROMPT)


@pytest.mark.parametrize("calls", [False, True])
def test_with_tools_and_a_schema_an_answer_is_either(task, script, calls):
    text = FORMATS["told"][1] if calls else '{"said": "<tool_call>"}'
    script(text)
    answer = only_choice(task.chat(ChatRequest(HELLO, tools=TOOLS, schema={"type": "object"})))
    assert (answer.text, len(answer.tool_calls)) == (("", 2) if calls else (text, 0))


def test_a_summariser_follows_its_config_unless_asked_to_sample(tmp_path):
    task = load(summariser(tmp_path))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    words = tokenizer("unigram")
    draw = random.Random(0)
    for _ in range(5):
        text = " ".join(draw.choices(["the", "cat", "sat", "on", "a", "log"], k=6))
        source = torch.tensor([words(text)["input_ids"]])
        beams, greedy = (words.decode(model.generate(source, num_beams=each)[0], True) for each in (3, 1))
        assert only_choice(task.complete(CompletionRequest([text]))).text == beams
        assert only_choice(task.chat(ChatRequest([Message("user", text)]))).text == beams
        assert only_choice(task.complete(CompletionRequest([text], Sampling(temperature=0)))).text == greedy
    for request, param in [(CompletionRequest(["a"], echo=True), "echo"), (CompletionRequest(["a " * 48]), "prompt")]:
        with pytest.raises(RequestError) as refusal:
            task.complete(request)
        assert refusal.value.param == param


def test_the_command_chats_from_an_archive_without_transformers(archive, model):
    program = (
        "import sys; from fusewright.cli.main import app; app(sys.argv[1:], standalone_mode=False);"
        "assert not {'transformers', 'llguidance', 'av'} & sys.modules.keys()"
    )
    command = [sys.executable, "-X", "utf8", "-c", program, "chat", archive, "--max-tokens", "2"]
    lines = "the cat sat\n/clear\n\nthe cat sat\n/exit\nthe dog\n"
    result = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", check=True)
    assert result.stdout == f"{inert(text_of(generated(model, max_new_tokens=2)))}\n" * 2


@pytest.mark.parametrize("options", [[], ["--task", "reranking"]])
def test_a_model_that_cannot_chat_is_refused_before_it_is_loaded(tmp_path, options):
    transformers.BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["chat", str(tmp_path), *options])
    assert result.exit_code == 1 and "cannot chat" in result.stderr


def test_the_model_cannot_command_the_terminal(archive, script):
    script("a\x1b[2J\x9b\r\x07b")
    result = CliRunner().invoke(app, ["chat", archive], input="hello\n")
    assert (result.exit_code, result.stdout) == (0, "a\ufffd[2J\ufffd\ufffd\ufffdb\n")


def test_ctrl_c_stops_only_the_answer(task, monkeypatch, capsys):
    def interrupted(text):
        if text == "Stopped.":
            return text
        raise KeyboardInterrupt

    monkeypatch.setattr("fusewright.cli.chat.inert", interrupted)
    conversation = Conversation(task, None, Sampling(logit_bias={70: 100}))
    conversation.answer("hello")
    assert conversation.turns == [(Message("user", "hello"), Message("assistant", text_of([70])))]
    assert "Stopped." in capsys.readouterr().err


def test_a_full_context_drops_the_earliest_turns(task, capsys):
    conversation = Conversation(task, "be a cat", Sampling(max_tokens=3))
    lines = [f"{each} " + "0 1 " * 50 for each in range(8)]
    for line in lines:
        conversation.answer(line)
    kept = [question.content for question, _ in conversation.turns]
    assert 1 < len(kept) < len(lines) and kept == lines[-len(kept) :]
    assert "The context is full" in capsys.readouterr().err
    conversation.answer("0 1 " * CONTEXT)
    assert "at most" in capsys.readouterr().err
    assert len(conversation.turns) == len(kept)


@pytest.mark.slow
def test_a_real_model_chats_as_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = transformers.AutoTokenizer.from_pretrained(name)
    question = {"role": "user", "content": "Is 1 < 2? Answer with an emoji."}
    prompt = words.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**prompt, max_new_tokens=16)[0, prompt["input_ids"].shape[1] :]
    answer = only_choice(chat(load(name), messages=[Message(**question)], max_tokens=16, temperature=0))
    assert answer.text == words.decode(expected, skip_special_tokens=True)


@pytest.mark.slow
def test_t5_on_the_hub_translates_as_in_transformers():
    name = "google-t5/t5-small"
    prompt = "translate English to German: The house is wonderful."
    words = transformers.AutoTokenizer.from_pretrained(name)
    (tokens,) = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(**words(prompt, return_tensors="pt"))
    expected = words.decode(tokens, skip_special_tokens=True)
    assert only_choice(load(name).complete(CompletionRequest([prompt]))).text == expected


def test_the_limit_of_tokens_does_not_cut_a_character(task):
    (opening,) = (each for each in range(len(tokenizer())) if task.vocabulary.piece(each, None) == b"\xe2")
    sampling = Sampling(max_tokens=1, temperature=0, logit_bias={opening: 100})
    choice = only_choice(task.chat(ChatRequest(HELLO, sampling)))
    assert (choice.text, choice.finish_reason) == ("", "length")


@pytest.mark.parametrize("prompt", ["", "<s>", "<s>the cat"])
def test_the_bytes_of_an_echo_are_those_of_its_text(task, prompt):
    choice = only_choice(task.complete(CompletionRequest([prompt], Sampling(max_tokens=0, logprobs=0), echo=True)))
    assert choice.logprobs[0].token == "<s>"
    assert b"".join(each.bytes for each in choice.logprobs).decode() == choice.text == prompt
