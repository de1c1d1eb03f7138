"""A stored tokenizer gives the tokens that transformers gives."""

from unittest.mock import Mock

import pretrained_models
import pytest
import transformers
from pretrained_models import texts

from fusewright import FusewrightError
from fusewright.hub.tasks.rows import RowMaker
from fusewright.hub.tokenizer import tokenizer_files


def byte_level(**options):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", "Ġc", "at", *map(chr, range(33, 256))]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    return transformers.RobertaTokenizer(vocab=vocabulary, merges=[("Ġ", "c"), ("a", "t")], **options)


def assert_same_rows(tokenizer, max_length):
    maker = RowMaker(tokenizer_files(tokenizer), max_length, tokenizer.truncation_side)
    first, second = texts(200, 1), texts(200, 2)
    options = {"truncation": True, "max_length": max_length, "return_token_type_ids": True}
    for given, expected in [
        (first, tokenizer(first, **options)),
        (list(zip(first, second, strict=True)), tokenizer(first, second, **options)),
    ]:
        rows = maker.rows(given)
        assert [each.ids for each in rows] == expected["input_ids"]
        assert [each.type_ids for each in rows] == expected["token_type_ids"]


@pytest.mark.parametrize("make", [pretrained_models.tokenizer, byte_level])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("max_length", [8, 23, 24])
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(make, side, max_length):
    assert_same_rows(make(truncation_side=side), max_length)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small", "distilbert/distilgpt2"]
)
def test_tokenizers_on_the_hub(name):
    assert_same_rows(transformers.AutoTokenizer.from_pretrained(name), 23)


def test_a_long_pair_does_not_make_every_combination_of_what_is_cut():
    maker = RowMaker(tokenizer_files(pretrained_models.tokenizer()), 24, "right")
    parts = maker.tokenizer.encode_batch(["cat " * 1000] * 2, add_special_tokens=False)
    assert len(maker._joined(parts).overflowing) <= 3


def test_a_tokenizer_that_is_only_python_is_refused():
    with pytest.raises(FusewrightError, match="ByT5Tokenizer is written in Python"):
        tokenizer_files(transformers.ByT5Tokenizer())


def test_long_texts_are_not_all_tokenised_before_any_is_cut(monkeypatch):
    maker = RowMaker(tokenizer_files(pretrained_models.tokenizer()), 24, "right")
    pairs = [("cat " * 100, each) for each in texts(30)]
    expected = maker.rows(pairs)
    monkeypatch.setattr("fusewright.hub.tasks.rows._CHARACTERS_AT_ONCE", 1000)
    maker.tokenizer = Mock(wraps=maker.tokenizer)
    assert maker.rows(pairs) == expected
    assert max(len("".join(each.args[0])) for each in maker.tokenizer.encode_batch_fast.call_args_list) < 1400
