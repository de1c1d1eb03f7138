"""Embeddings, reranking and classification give what sentence-transformers and the pipelines give."""

import io

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from pretrained_models import MAX_LENGTH, SIZES, edit_json, saved, sentence_model, texts, tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from fusewright import FusewrightError
from fusewright.hub.errors import RequestError, TooLargeError
from fusewright.hub.tasks import load
from fusewright.hub.tasks.agreement import check_agreement

TEXTS = ["", *texts(40)]
BART_SIZES = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def assert_skips_padding(task):
    report = task.compiled.report
    assert report.skipped and not report.not_skipped and not report.fallbacks


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    """With every way to pool that can leave a prompt out."""
    pooling = Pooling(64, ("cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"), include_prompt=False)
    prompts = {"prompts": {"query": "query: ", "document": "the passage: "}, "default_prompt_name": "document"}
    layers = pooling, Dense(320, 16), Normalize()
    folder = sentence_model(tmp_path_factory.mktemp("embedder"), *layers, max_seq_length=20, **prompts)
    yield (task := load(folder)), SentenceTransformer(folder)
    task.close()


@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}, {"prompt": "cat sat "}, {"prompt": ""}])
def test_embeddings_have_the_models_own_layers_prompts_and_length(embedders, options):
    task, eager = embedders
    assert_allclose(task.embed(TEXTS, **options), eager.encode(TEXTS, **options), **CLOSE)


def test_one_text_none_and_very_many(embedders):
    task, eager = embedders
    assert (task.kind, task.dimensions, task.max_length) == ("embedding", 16, 20)
    assert_allclose(task.embed("the cat"), eager.encode("the cat"), **CLOSE)
    assert task.embed([]).shape == (0, 16)
    assert_allclose(task.embed(many := texts(700)), eager.encode(many), **CLOSE)
    assert_skips_padding(task)


def test_fewer_dimensions_are_normalised_again(embedders):
    task, eager = embedders
    expected = eager.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    assert_allclose(task.embed(TEXTS, dimensions=5), expected, **CLOSE)
    assert_allclose(task.submit(TEXTS, dimensions=5).result().values, expected, **CLOSE)


def test_merged_requests_keep_their_own_prompts_and_counts(embedders):
    task, eager = embedders
    requests = [(texts(1 + seed % 3, seed), ["query", "document"][seed % 2]) for seed in range(20)]
    futures = [task.submit(own, prompt_name=name) for own, name in requests]
    for (own, name), future in zip(requests, futures, strict=True):
        assert_allclose(future.result().values, eager.encode(own, prompt_name=name), **CLOSE)
        assert future.result().tokens == eager.preprocess(own, prompt=eager.prompts[name])["attention_mask"].sum()


def test_token_ids_are_read_as_they_are(embedders):
    task, eager = embedders
    answer = task.submit([eager.tokenizer("the cat")["input_ids"], "the cat"], prompt="").result()
    assert_allclose(answer.values, eager.encode(["the cat"] * 2, prompt=""), **CLOSE)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "param"),
    [
        ([], {}, RequestError, "input"),
        ([None], {}, RequestError, "input"),
        (3, {}, RequestError, "input"),
        (["\ud800"], {}, RequestError, "input"),
        ([[]], {}, RequestError, "input"),
        ([[-1]], {}, RequestError, "input"),
        ([[10**6]], {}, RequestError, "input"),
        ([[1] * 21], {}, RequestError, "input"),
        (["a" * 200_001], {}, TooLargeError, "input"),
        (["a"] * 2049, {}, TooLargeError, "input"),
        (["a"], {"dimensions": 17}, RequestError, "dimensions"),
        (["a"], {"prompt_name": "other"}, RequestError, "prompt_name"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_queued(embedders, inputs, options, error, param):
    with pytest.raises(error) as refusal:
        embedders[0].submit(inputs, **options)
    assert refusal.value.param == param


def test_a_text_with_no_tokens_fails_alone(tmp_path):
    folder = saved(tmp_path, "GPT2LMHeadModel")
    vocabulary = {chr(33 + at): at for at in range(80)} | {"<|endoftext|>": 80}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>").save_pretrained(folder)
    task = load(folder, "embedding")
    before, empty, after = (task.submit([each]) for each in ("cab", "", "a"))
    task.close()
    assert isinstance(empty.exception(), RequestError)
    got = [before.result().values[0], after.result().values[0]]
    assert_allclose(got, SentenceTransformer(folder).encode(["cab", "a"], batch_size=1), **CLOSE)


def test_a_weighted_mean_in_the_models_own_dimensions(tmp_path):
    folder = sentence_model(tmp_path, Pooling(64, "weightedmean"), truncate_dim=10)
    task, eager = load(folder), SentenceTransformer(folder)
    assert_allclose(task.embed(TEXTS), eager.encode(TEXTS), **CLOSE)
    assert_allclose(task.embed(TEXTS, dimensions=3), eager.encode(TEXTS, truncate_dim=3), **CLOSE)


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_reranking_has_the_models_own_activation(tmp_path, activation):
    folder = saved(tmp_path, "BertForSequenceClassification", num_labels=1)
    edit_json(tmp_path / "config.json", lambda config: config.update(sbert_ce_default_activation_function=activation))
    task, eager = load(folder), CrossEncoder(folder)
    for query in ("the cat", "cat " * 30):
        expected = eager.predict([(query, each) for each in TEXTS])
        assert_allclose(task.score(query, TEXTS), expected, **CLOSE)
        assert_allclose(task.submit(query, TEXTS).result().values, expected, **CLOSE)
        ranked = task.rank(query, TEXTS)
        assert_allclose([expected[each.document] for each in ranked], sorted(expected, reverse=True), **CLOSE)
    assert_skips_padding(task)
    task.close()


def assert_same_labels(got, expected):
    for own, theirs in zip(got, expected, strict=True):
        assert [each.label for each in own] == [each["label"] for each in theirs]
        assert_allclose([each.score for each in own], [each["score"] for each in theirs], **CLOSE)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForSequenceClassification", {}),
        # It takes only batches whose rows have equally many separators.
        ("BartForSequenceClassification", {"eos_token_id": 3, "pad_token_id": 0, **BART_SIZES}),
        # Padding changes what the first gives, and the second cannot tell where a padded text ends.
        ("ConvBertForSequenceClassification", {"embedding_size": 64, "problem_type": "multi_label_classification"}),
        ("GPT2ForSequenceClassification", {"problem_type": "regression"}),
    ],
)
def test_each_text_is_classified_as_if_alone(tmp_path, name, settings):
    folder = saved(tmp_path, name, num_labels=3, **settings)
    task, eager = load(folder), transformers.pipeline("text-classification", folder)
    assert_same_labels(task.classify(TEXTS), eager(TEXTS, top_k=None, truncation=True))
    assert_same_labels([task.classify("", top_k=2)], eager([""], top_k=2))
    assert_same_labels(task.classify([("a cat", "sat")]), eager([{"text": "a cat", "text_pair": "sat"}], top_k=None))
    assert task.settings["batches"] == name.startswith("B")


def assert_same_entities(got, expected, key):
    assert [(each.label, each.start, each.end) for each in got] == [(e[key], e["start"], e["end"]) for e in expected]
    assert_allclose([each.score for each in got], [each["score"] for each in expected], **CLOSE)


def test_tokens_are_labelled_and_grouped(tmp_path):
    labels = dict(enumerate(["O", "B-CAT", "I-CAT", "MAT"]))
    folder = saved(tmp_path, "BertForTokenClassification", id2label=labels)
    task, eager = load(folder), transformers.pipeline("token-classification", folder)
    short = [each for each in TEXTS if len(eager.tokenizer(each)["input_ids"]) <= MAX_LENGTH]
    for text, groups, tokens in zip(short, task.classify(short), task.classify(short, grouped=False), strict=True):
        assert_same_entities(groups, eager(text, aggregation_strategy="simple"), "entity_group")
        assert_same_entities(tokens, eager(text, ignore_labels=[]), "entity")
    assert [each.text for each in task.classify("The cat " * 40, grouped=False)] == ["The", "cat"] * 40
    assert_skips_padding(task)


def pictures():
    rng = np.random.default_rng(0)
    shapes = [(40, 50, 3), (9, 31), (33, 20, 4)] * 4
    return [PIL.Image.fromarray(rng.integers(256, size=each, dtype=np.uint8)) for each in shapes]


def test_pictures_are_classified_from_an_archive(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=7, initializer_range=0.2, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(tmp_path)
    load(tmp_path).save(tmp_path / "model.fw")
    task, eager = load(tmp_path / "model.fw"), transformers.pipeline("image-classification", str(tmp_path))
    assert_same_labels(task.classify(pictures()), eager(pictures()))

    turned = PIL.Image.Exif()
    turned[PIL.ExifTags.Base.Orientation] = 6
    pictures()[0].save(path := tmp_path / "turned.jpg", exif=turned)
    assert_same_labels([task.classify(path), task.classify(path.read_bytes())], eager([str(path)] * 2))
    pictures()[0].save(postscript := io.BytesIO(), "EPS")
    for bad in (b"no picture", path.read_bytes()[:900], postscript.getvalue(), PIL.Image.new("L", (1, 5000)), 3):
        with pytest.raises(RequestError, match="picture"):
            task.classify(bad)


@pytest.mark.parametrize(
    ("error", "quantize", "agrees"),
    [(1e-5, None, True), (0.01, None, False), (0.05, "int8", True), (0.3, "int8", False), (1.0, "int4", False)],
)
def test_the_check_allows_for_rounding_and_no_more(error, quantize, agrees):
    pairs = [(torch.ones(3), torch.ones(3)), (torch.ones(2, 3) + error, torch.ones(2, 3))]
    if agrees:
        assert check_agreement(pairs, quantize) == pytest.approx(error, rel=0.01)
    else:
        with pytest.raises(FusewrightError, match="differ from eager's"):
            check_agreement(pairs, quantize)


def test_the_check_refuses_nan():
    with pytest.raises(FusewrightError, match="differ from eager's"):
        check_agreement([(torch.ones(1), torch.ones(1)), (torch.tensor([torch.nan]), torch.ones(1))], "int4")


REAL = ["Angela Merkel met Tim Cook in Paris.", "I loved it", "", "Ünïcödé 東京 🙂", "A long, dull day. " * 200]


@pytest.mark.slow
def test_embeddings_on_the_hub():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert_allclose(load(name).embed(REAL), SentenceTransformer(name).encode(REAL), **CLOSE)


@pytest.mark.slow
def test_reranking_on_the_hub():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = CrossEncoder(name).predict([("Who met?", each) for each in REAL])
    assert_allclose(load(name).score("Who met?", REAL), expected, **CLOSE)


def test_a_token_beyond_the_models_table_is_the_requests_fault(tmp_path):
    folder = saved(tmp_path)
    words = tokenizer()
    words.add_tokens(["zzyzx"])
    words.save_pretrained(folder)
    task = load(folder)
    bad, good = task.submit(["the zzyzx"]), task.submit(["the cat"])
    with pytest.raises(RequestError, match="no embedding"):
        bad.result()
    assert_allclose(good.result().values, task.embed(["the cat"]), **CLOSE)
    task.close()
