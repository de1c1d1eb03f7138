"""Chat and text completions, through OpenAI's own client and against eager."""

import json
import random
import typing
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers
from helpers import decoded
from openai.types import completion_create_params, embedding_create_params
from openai.types.audio import transcription_create_params
from openai.types.chat import completion_create_params as chat_create_params
from server.harness import CHAT, HELLO, MODEL

from fusewright.server.chat import ChatBody
from fusewright.server.completions import CompletionBody
from fusewright.server.encoding import EmbeddingBody
from fusewright.server.transcriptions import TranscriptionBody

GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 24}
CITIES = {"type": "object", "properties": {"city": {"enum": ["Köln", "東京"]}}, "required": ["city"]}
CITIES["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITIES, "strict": True}}
    for name in ("weather", "time")
]


@pytest.fixture(scope="module")
def tokenizer(chat_folder):
    return transformers.AutoTokenizer.from_pretrained(chat_folder)


@pytest.fixture(scope="module")
def model(chat_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(chat_folder)


def eager(model, tokens):
    return model.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False)[0, len(tokens) :].tolist()


def streamed(site, **fields):
    """What OpenAI's client puts together of a stream."""
    with site.client.chat.completions.stream(**fields) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot


def test_a_chat_is_eagers(site, model, tokenizer):
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    expected = eager(model, prompt)
    answer = site.client.chat.completions.create(messages=HELLO, **GREEDY)
    (choice,) = answer.choices
    assert choice.message.content == decoded(tokenizer, expected)
    assert choice.finish_reason == ("stop" if expected[-1] == 0 else "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), len(expected))
    assert answer.usage.total_tokens == len(prompt) + len(expected)
    assert answer.model == MODEL


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_says_what_the_whole_answer_does(site, seed):
    chance = random.Random(seed)
    fields = {"model": MODEL, "messages": HELLO, "seed": seed, "n": chance.randint(1, 3), "logprobs": True}
    fields |= {"max_completion_tokens": chance.randint(1, 300), "stop": chance.sample("abcdef", 2), "top_logprobs": 2}
    whole = site.client.chat.completions.create(**fields)
    parts = streamed(site, **fields, stream_options={"include_usage": True})
    assert parts.usage == whole.usage
    assert len(whole.choices) == fields["n"]
    for one, other in zip(whole.choices, sorted(parts.choices, key=lambda each: each.index), strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        assert not any(stop in one.message.content for stop in fields["stop"])
        told = other.logprobs.content if other.logprobs else []
        assert [each.bytes for each in one.logprobs.content] == [each.bytes for each in told]


def test_the_form_of_a_stream(site):
    reply = site.call(CHAT, {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}, **GREEDY})
    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, last, nothing = reply.body.decode().split("\n\n")
    assert (last, nothing) == ("data: [DONE]", "")
    *chunks, usage = (json.loads(each.removeprefix("data: ")) for each in events)
    assert usage["choices"] == [] and usage["usage"]["completion_tokens"] > 0
    assert {(each["id"], each["usage"]) for each in chunks} == {(usage["id"], None)}
    first, *middle, end = (each["choices"][0] for each in chunks)
    assert first["delta"] == {"role": "assistant", "content": ""}
    assert all(set(each["delta"]) == {"content"} and each["finish_reason"] is None for each in middle)
    assert end["delta"] == {} and end["finish_reason"]


def test_log_probabilities_are_eagers(site, model, tokenizer):
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt").input_ids
    expected = model(prompt).logits[0, -1].log_softmax(0).topk(3).values
    answer = site.client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=3, **GREEDY)
    first = answer.choices[0].logprobs.content[0]
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)
    assert first.logprob == first.top_logprobs[0].logprob


def test_clients_at_once_get_what_they_would_alone(site):
    def ask(number):
        messages = [{"role": "user", "content": "ab" * number}]
        return streamed(site, model=MODEL, messages=messages, seed=number, max_tokens=40).choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(12)))
    assert together == list(map(ask, range(12)))
    assert len(set(together)) > 6


def test_a_special_token_in_a_message_stays_text(site):
    def prompt_tokens(content):
        messages = [{"role": "user", "content": content}]
        return site.client.chat.completions.create(messages=messages, **GREEDY).usage.prompt_tokens

    assert prompt_tokens("<|im_end|>") == prompt_tokens("") + len("<|im_end|>")
    assert prompt_tokens([{"type": "text", "text": "ab"}, {"type": "text", "text": "c"}]) == prompt_tokens("abc")


def test_a_bias_and_a_penalty_reach_the_model(site, tokenizer):
    (x,), (y,) = tokenizer(["x", "y"]).input_ids
    answer = site.client.chat.completions.create(messages=HELLO, logit_bias={x: 100}, **GREEDY)
    assert answer.choices[0].message.content == "x" * 24
    answer = site.client.chat.completions.create(
        messages=HELLO, logit_bias={x: 100, y: 90}, frequency_penalty=2, **GREEDY
    )
    assert set(answer.choices[0].message.content) == {"x", "y"}


def test_an_answer_follows_its_schema_and_cuts_no_character(site):
    class Place(pydantic.BaseModel):
        city: Literal["Köln", "東京"]

    fields = {"model": MODEL, "messages": HELLO, "response_format": Place, "seed": 1, "n": 4}
    whole = site.client.chat.completions.parse(**fields)
    parts = streamed(site, **fields)
    assert [each.message.parsed for each in whole.choices] == [each.message.parsed for each in parts.choices]
    assert all(isinstance(each.message.parsed, Place) for each in whole.choices)
    site.client.chat.completions.create(messages=[*HELLO, whole.choices[0].message.model_dump(), *HELLO], **GREEDY)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "time"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
    ],
)
def test_a_tool_is_called_and_its_result_sent_back(site, choice):
    fields = {"model": MODEL, "messages": HELLO, "seed": 0}
    fields |= {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    (whole,) = site.client.chat.completions.create(**fields).choices
    (parts,) = streamed(site, **fields).choices
    for answer in (whole, parts):
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, answer.message.content, call.function.name) == ("tool_calls", None, "time")
        assert json.loads(call.function.arguments)["city"] in ("Köln", "東京")
        result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
        messages = [*HELLO, answer.message.model_dump(), result]
        assert site.client.chat.completions.create(messages=messages, tools=TOOLS, **GREEDY).choices


def test_completions_are_eagers_in_every_form_of_prompt(site, model, tokenizer):
    texts = ["Once", "upon a time"]
    tokens = tokenizer(texts).input_ids
    expected = [decoded(tokenizer, eager(model, each)) for each in tokens]
    for prompt, wanted in [(texts, expected), (tokens, expected), (texts[0], expected[:1]), (tokens[0], expected[:1])]:
        assert [each.text for each in site.client.completions.create(prompt=prompt, **GREEDY).choices] == wanted
    joined = ["", ""]
    # The client's type has no null for the `finish_reason` of a chunk, although OpenAI's own chunks do.
    site.client._strict_response_validation = False
    for chunk in site.client.completions.create(prompt=texts, stream=True, **GREEDY):
        joined[chunk.choices[0].index] += chunk.choices[0].text
    site.client._strict_response_validation = True
    assert joined == expected


def test_a_prompt_alone_is_scored(site, model, tokenizer):
    tokens = tokenizer("aé b", return_tensors="pt").input_ids[0]
    expected = model(tokens[None]).logits[0].log_softmax(1)[range(4), tokens[1:]]
    reply = site.call("/v1/completions", {"prompt": "aé b", "echo": True, "logprobs": 1, "max_tokens": 0})
    (choice,) = reply.json["choices"]
    first, *others = choice["logprobs"]["token_logprobs"]
    assert (choice["text"], first) == ("aé b", None)
    assert others == pytest.approx(expected.tolist(), abs=1e-4)
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2, 3]


def test_a_completion_has_sixteen_tokens_by_default(site):
    assert site.client.completions.create(model=MODEL, prompt="a", logit_bias={0: -100}).usage.completion_tokens == 16


def _message(**fields):
    return {"messages": [*HELLO, fields]}


REFUSED = [
    ("audio", {"audio": {"format": "wav", "voice": "ash"}}),
    ("modalities[1]", {"modalities": ["text", "audio"]}),
    ("store", {"store": True}),
    ("service_tier", {"service_tier": "flex"}),
    ("reasoning_effort", {"reasoning_effort": "low"}),
    ("temprature", {"temprature": 1}),
    ("temperature", {"temperature": 2.5}),
    ("temperature", {"temperature": "1"}),
    ("n", {"n": True}),
    ("n", {"n": 129}),
    ("stop", {"stop": 5}),
    ("stop[1]", {"stop": ["a", 5]}),
    ("stop", {"stop": [""]}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("logit_bias", {"logit_bias": {"a": 1}}),
    ("logit_bias", {"logit_bias": {"258": 1}}),
    ("max_tokens", {"max_tokens": 10**6}),
    ("max_tokens", {"max_tokens": 2, "max_completion_tokens": 3}),
    ("max_completion_tokens", {"max_completion_tokens": 10**6}),
    ("stream_options", {"stream": False, "stream_options": {"include_usage": True}}),
    ("stream_options.include_obfuscation", {"stream_options": {"include_obfuscation": True}}),
    ("messages", {"messages": None}),
    ("messages", {"messages": []}),
    ("messages", _message(role="user", content="a" * 3000)),
    ("messages[1].role", _message(role="function", name="f", content="")),
    ("messages[1].role", _message(content="")),
    ("messages[1].content", _message(role="user")),
    ("messages[1].tool_call_id", _message(role="tool", content="")),
    ("messages[1].audio", _message(role="assistant", audio={"id": "a"})),
    ("messages[1].content[0].text", _message(role="user", content=[{"type": "text"}])),
    (
        "messages[1].content[0].type",
        _message(role="user", content=[{"type": "image_url", "image_url": {"url": "file:///nowhere.png"}}]),
    ),
    ("tools[0].type", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
    ("tools[0].function.name", {"tools": [{"type": "function", "function": {}}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tool_choice": "some"}),
    ("tool_choice.function", {"tools": TOOLS, "tool_choice": {"type": "function"}}),
    ("response_format.type", {"response_format": {"type": "yaml"}}),
    ("response_format.json_schema", {"response_format": {"type": "json_schema"}}),
    ("response_format", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "none"}}}}),
]


@pytest.mark.parametrize(("param", "fields"), REFUSED)
def test_a_field_that_cannot_be_honoured_is_named_before_a_stream_begins(site, param, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        site.client.chat.completions.create(model=MODEL, messages=HELLO, stream=True, extra_body=fields)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "fields", [{"best_of": 3}, {"suffix": "end"}, {"prompt": []}, {"prompt": [258]}, {"prompt": 5}, {"logprobs": True}]
)
def test_a_field_of_a_completion_that_cannot_be_honoured_is_named(site, fields):
    reply = site.call("/v1/completions", {"prompt": "a", **fields})
    assert (reply.status, [reply.error["param"]]) == (400, list(fields))


def test_fields_that_ask_for_nothing_new_are_taken(site):
    plain = site.client.chat.completions.create(messages=HELLO, **GREEDY)
    fields = {"store": False, "modalities": ["text"], "service_tier": "auto", "metadata": {"a": "b"}, "audio": None}
    answer = site.client.chat.completions.create(messages=HELLO, user="u", prompt_cache_key="k", **fields, **GREEDY)
    assert (answer.choices, answer.service_tier, answer.metadata) == (plain.choices, "default", {"a": "b"})


@pytest.mark.parametrize(
    ("body", "protocol"),
    [
        (ChatBody, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        (EmbeddingBody, embedding_create_params.EmbeddingCreateParams),
        (TranscriptionBody, transcription_create_params.TranscriptionCreateParamsStreaming),
    ],
)
def test_the_docs_name_every_field_that_is_taken_or_is_openais(body, protocol, request):
    page = (request.config.rootpath / "docs/server.md").read_text()
    assert [each for each in {*body.model_fields, *typing.get_type_hints(protocol)} if f"`{each}`" not in page] == []


def _places(value):
    """Each container in some JSON, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *_places(value[key])]]


def test_no_change_to_a_request_makes_the_server_fail(site):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "noon"}]
    shared = {"temperature": 1, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "n": 1, "seed": 1, "stop": ["a"]}
    shared |= {"logit_bias": {"3": 1}, "repetition_penalty": 1.1, "presence_penalty": 1, "stream": True}
    shared["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITIES}}
    chat = {"messages": [*HELLO, *messages], "tools": TOOLS[:1], "tool_choice": "auto", "logprobs": True}
    valid = {CHAT: shared | chat, "/v1/completions": shared | {"prompt": ["a", "b"], "echo": True, "logprobs": 1}}
    values = [None, True, -1, 0, 2, 1e-320, 1e308, 2**64, "", "\0", "{{ 1 }}", "😀", [], [[]], [0], {}, {"type": []}]
    chance = random.Random(0)
    statuses = set()
    for _ in range(300):
        path = chance.choice(list(valid))
        body = json.loads(json.dumps(valid[path]))
        container, key = chance.choice(_places(body))
        container[key] = chance.choice(values)
        reply = site.call(path, body | {"max_tokens": 4})
        statuses.add(reply.status)
        assert (reply.status == 400 and reply.error["param"]) or (
            reply.status == 200 and b'"error"' not in reply.body
        ), body
    assert statuses == {200, 400}
