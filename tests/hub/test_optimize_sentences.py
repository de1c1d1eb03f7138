"""`optimize` on models of sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from optimised import assert_same, compiled, reported, with_twin
from pretrained_models import saved, sentence_model, texts
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from fusewright.hub import optimize

PROMPTS = {"query": "query: ", "document": "the passage on: "}


def loaded(folder, *layers):
    return SentenceTransformer(sentence_model(folder, *layers, prompts=PROMPTS), device="cpu")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    layers = modules.Pooling(64), modules.Dense(64, 32), modules.Normalize()
    return with_twin(loaded(tmp_path_factory.mktemp("mean"), *layers))


def check(pair, method, *args, **kwargs):
    assert_same(*(getattr(each, method)(*args, **kwargs) for each in pair))


def skips_padding(model):
    reports = [each.program.report for each in model.forward.code.values()]
    return all(each.skipped and not each.not_skipped for each in reports)


def test_encode_needs_no_further_compile(pair):
    with compiled():
        for seed in range(10):
            check(pair, "encode", texts(1 + 3 * seed, seed), batch_size=1 + seed)
        check(pair, "encode", "")
        check(pair, "encode", [])
        check(pair, "encode", texts(9), truncate_dim=8, normalize_embeddings=True, convert_to_tensor=True)
        check(pair, "encode", texts(9), prompt="a cat sat ")
        check(pair, "encode_query", texts(9))
        check(pair, "encode_document", texts(9))
        for each in pair:
            each.max_seq_length = 12
            each.default_prompt_name = "query"
        check(pair, "encode", texts(9))
    assert skips_padding(pair[0])


def test_each_output_value_and_direct_calls(pair):
    with compiled(compiles=1):
        check(pair, "encode", texts(9), output_value="token_embeddings", truncate_dim=8)
        check(pair, "encode", texts(9), None, None, 4, False, "token_embeddings")
    assert skips_padding(pair[0])
    # These show padded positions.
    with compiled(compiles=1):
        check(pair, "encode", texts(9), output_value=None, prompt_name="query")
        assert_same(*(dict(each(each.preprocess(texts(5)))) for each in pair))
        seen = []
        with pair[0].register_forward_hook(lambda *call: seen.append(dict(call[2]))):
            pair[0].encode(texts(1))
        assert_same(seen[0]["token_embeddings"][0], pair[1].encode(texts(1)[0], output_value="token_embeddings"))


def test_encode_still_ends_training_mode_and_sees_new_weights(pair):
    with compiled():
        for inputs in ([], [], texts(3), texts(3)):
            pair[0].train()
            check(pair, "encode", inputs)
            assert not pair[0].training
        for _ in range(2):
            for each in pair:
                each[2].linear.weight.data.neg_()
            check(pair, "encode", texts(3))


def test_threads(pair):
    groups = [texts(1 + seed % 5, seed) for seed in range(20)]
    expected = list(map(pair[1].encode, groups))
    with compiled(), ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(pair[0].encode, groups)), expected)


def test_training_is_reported_once_and_a_saved_model_is_plain(pair, tmp_path):
    model, eager = pair
    with reported("SentenceTransformer.forward"):
        assert model(model.preprocess(texts(3)))["sentence_embedding"].grad_fn is not None
    model.save_pretrained(str(tmp_path), create_model_card=False)
    with compiled():
        check((model, SentenceTransformer(str(tmp_path))), "encode", texts(5))
        check((model, eager), "encode", texts(5))


@pytest.mark.parametrize("side", [pytest.param("right", marks=pytest.mark.slow), "left"])
def test_every_pooling_leaves_out_any_prompt_with_one_compile(tmp_path, side):
    model = loaded(tmp_path, modules.Pooling(64, modules.Pooling.POOLING_MODES, include_prompt=False))
    model.tokenizer.padding_side = side
    pair = with_twin(model)
    with compiled():
        for prompt in (None, "a ", "the cat sat on the mat "):
            check(pair, "encode", texts(9), prompt=prompt)


@pytest.mark.slow
def test_routes(tmp_path):
    shared = loaded(tmp_path, modules.Pooling(64))[0]
    router = modules.Router.for_query_document(
        [modules.Pooling(64, "cls")], [modules.Pooling(64, include_prompt=False), modules.Normalize()]
    )
    pair = with_twin(SentenceTransformer(modules=[shared, router], prompts=PROMPTS, device="cpu"))
    with compiled(compiles=2):
        for method in ("encode", "encode_query", "encode_document"):
            check(pair, method, texts(5))


class Branching(torch.nn.Module):
    def forward(self, features):
        sign = 1 if features["sentence_embedding"][0, 0] > 0 else -1
        features["sentence_embedding"] = sign * features["sentence_embedding"]
        return features


@pytest.mark.slow
def test_a_module_that_cannot_be_captured_leaves_the_transformer_compiled(tmp_path):
    pair = [loaded(tmp_path, modules.Pooling(64)).append(Branching()) for _ in range(2)]
    with reported("compiling it failed"):
        optimize(pair[0])
        check(pair, "encode", texts(9))
    assert pair[0][0].model.forward.code


def test_a_subclass_may_read_any_feature(tmp_path):
    class Padded(SentenceTransformer):
        def encode(self, inputs):
            return self.eval()(self.preprocess(inputs))["token_embeddings"]

    pair = with_twin(Padded(sentence_model(tmp_path, modules.Pooling(64))))
    with compiled(compiles=1):
        check(pair, "encode", texts(5))


def test_cross_encoder(tmp_path):
    pair = with_twin(CrossEncoder(saved(tmp_path, "BertForSequenceClassification", num_labels=1)))
    with compiled():
        check(pair, "predict", list(zip(texts(9), texts(9, 1), strict=True)), batch_size=4)
        check(pair, "predict", ("cat", "mat"), activation_fn=torch.nn.Tanh())
        check(pair, "rank", "the cat", ["the mat", "berlin sat on", "dog"])
    assert skips_padding(pair[0])


@pytest.mark.slow
def test_a_model_of_the_hub():
    pair = with_twin(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"))
    with compiled():
        check(pair, "encode", texts(40, longest=400))
    assert skips_padding(pair[0])
