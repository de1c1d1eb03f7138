"""Detokenising and stop strings, on random texts that are cut at random."""

import random

import pytest
from text_models import tokenizer

from fusewright.hub.errors import RequestError
from fusewright.hub.text.stops import Scanner
from fusewright.hub.text.vocabulary import Detokeniser, Vocabulary
from fusewright.hub.tokenizer import tokenizer_files

WORDS = ["the", " ", "  ", " cat", "é", "東京", "😀", "👩‍🚀", "\n", "<|im_end|>", "<think>", "\ufffd", "Z"]


def detokenised(vocabulary, tokens):
    detokeniser = Detokeniser(vocabulary)
    return [*map(detokeniser.add, tokens), detokeniser.finish()]


@pytest.mark.parametrize("kind", ["bytes", "fallback", "unigram"])
def test_parts_join_to_the_whole_and_cut_no_character(kind):
    words = tokenizer(kind)
    vocabulary = Vocabulary(tokenizer_files(words))
    draw = random.Random(0)
    for _ in range(300):
        tokens = words("".join(draw.choices(WORDS, k=draw.randint(0, 12))))["input_ids"]
        assert "".join(detokenised(vocabulary, tokens)) == words.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
def test_any_tokens_give_what_decoding_does(kind):
    words = tokenizer(kind)
    vocabulary = Vocabulary(tokenizer_files(words))
    draw = random.Random(0)
    for _ in range(300):
        tokens = draw.choices(range(len(words) + 2), k=draw.randint(0, 12))
        assert "".join(detokenised(vocabulary, tokens)) == vocabulary.tokenizer.decode(tokens)


def test_a_long_text_is_refused_before_it_is_all_read():
    vocabulary = Vocabulary(tokenizer_files(tokenizer()))
    read = []
    inner = vocabulary.tokenizer

    class Counting:
        def encode_batch(self, texts, **options):
            read.extend(map(len, texts))
            return inner.encode_batch(texts, **options)

    vocabulary.tokenizer = Counting()
    with pytest.raises(RequestError, match="at most 100 tokens") as refusal:
        vocabulary.encode("the cat " * 100_000, 100, "prompt")
    assert refusal.value.code == "context_length_exceeded"
    assert sum(read) < 5000


def test_a_stop_string_is_found_however_the_text_is_cut():
    draw = random.Random(0)
    for _ in range(3000):
        stops = ["".join(draw.choices("abc", k=draw.randint(1, 4))) for _ in range(draw.randint(1, 3))]
        parts = ["".join(draw.choices("abcd", k=draw.randint(0, 3))) for _ in range(6)]
        text = "".join(parts)
        ends = (text[:end] for end in range(len(text) + 1))
        ended = next((each for each in ends if each.endswith(tuple(stops))), None)
        expected = text if ended is None else min((ended.removesuffix(each) for each in stops), key=len)
        scanner = Scanner(stops)
        told = ""
        for at, part in enumerate(parts):
            free, rest = scanner.feed(part)
            told += free
            if rest is not None:
                break
            held = "".join(parts[: at + 1])[len(told) :]
            assert any(each.startswith(held) for each in stops)
        assert told + scanner.flush() == expected
        assert (rest is None) == (ended is None)
