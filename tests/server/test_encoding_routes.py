"""Embeddings and reranking, against sentence-transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from hub import pretrained_models
from sentence_transformers import CrossEncoder, SentenceTransformer
from server.harness import MODEL, PATIENCE, reply_on, running, wait_until

from fusewright.hub import tasks
from fusewright.server import create_app

TEXTS = ["Penguins cannot fly.", "東京", "a", "A much longer sentence, which makes padding of all the others."]
EMBEDDINGS = "/v1/embeddings"


@pytest.fixture(scope="module")
def embedding_folder(tmp_path_factory):
    return pretrained_models.saved(tmp_path_factory.mktemp("embedding"))


@pytest.fixture(scope="module")
def embedding_task(embedding_folder):
    return tasks.load(embedding_folder)


@pytest.fixture(scope="module")
def site(embedding_task):
    with running(embedding_task) as site:
        yield site


@pytest.fixture(scope="module")
def eager(embedding_folder):
    return SentenceTransformer(embedding_folder)


def vectors(site, **fields):
    site.client._strict_response_validation = "encoding_format" in fields  # its type has no base64, its own default
    answer = site.client.embeddings.create(model=MODEL, **fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data])


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}])
def test_embeddings_are_eagers_in_every_form(site, eager, fields):
    expected = eager.encode(TEXTS)
    tokens = eager.tokenizer(TEXTS, truncation=True).input_ids
    for given, wanted in [(TEXTS, expected), (tokens, expected), (TEXTS[0], expected[:1]), (tokens[0], expected[:1])]:
        np.testing.assert_allclose(vectors(site, input=given, **fields), wanted, atol=1e-4)
    np.testing.assert_allclose(vectors(site, input=TEXTS, dimensions=5, **fields), expected[:, :5], atol=1e-4)
    count = sum(map(len, tokens))
    assert site.call(EMBEDDINGS, {"input": TEXTS}).json["usage"] == {"prompt_tokens": count, "total_tokens": count}


def test_clients_at_once_each_get_their_own(site, eager):
    texts = pretrained_models.texts(64)
    with ThreadPoolExecutor(16) as pool:
        got = np.concatenate(list(pool.map(lambda text: vectors(site, input=text), texts)))
    np.testing.assert_allclose(got, eager.encode(texts), atol=1e-4)


def test_those_who_wait_share_a_batch_without_the_one_who_left(site, embedding_task, monkeypatch):
    merger = embedding_task._merger
    run = merger._run
    batches = []
    released = threading.Event()

    def held(inputs):
        batches.append(sorted(each.text for each in inputs))
        assert released.wait(PATIENCE)
        return run(inputs)

    monkeypatch.setattr(merger, "_run", held)
    first = site.begin(EMBEDDINGS, {"input": "first"})
    wait_until(lambda: batches)
    leaving, *others = (site.begin(EMBEDDINGS, {"input": each}) for each in ("leaving", "a", "b"))
    wait_until(lambda: len(merger._requests) == 4)
    leaving.close()
    wait_until(lambda: len(merger._requests) == 3)
    released.set()
    for each in (first, *others):
        with each:
            assert reply_on(each).status == 200
    assert batches == [["first"], ["a", "b"]]


@pytest.mark.parametrize(
    ("status", "param", "fields"),
    [
        (400, "input", {"input": []}),
        (400, "input", {"input": [258]}),
        (400, "input[1]", {"input": ["a", 1]}),
        (400, "input[0]", {"input": [[]]}),
        (400, "dimensions", {"dimensions": 65}),
        (400, "encoding_format", {"encoding_format": "hex"}),
        (400, "prompt_name", {"prompt_name": "none"}),
        (404, "model", {"model": "text-embedding-3-small"}),
        (413, "input", {"input": ["a"] * 2049}),
    ],
)
def test_what_cannot_be_honoured_is_named(site, status, param, fields):
    with pytest.raises(openai.APIStatusError) as raised:
        site.client.embeddings.create(model=MODEL, input="a", extra_body=fields)
    assert (raised.value.status_code, raised.value.param) == (status, param)


def test_documents_are_ranked_as_by_eager(tmp_path):
    folder = pretrained_models.saved(tmp_path, "BertForSequenceClassification", num_labels=1)
    expected = CrossEncoder(folder).rank("birds", TEXTS)
    with running(create_app(folder).state.served.task) as site:
        results = site.call("/v1/rerank", {"model": MODEL, "query": "birds", "documents": TEXTS}).json["results"]
        assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
        assert [each["relevance_score"] for each in results] == pytest.approx([e["score"] for e in expected], abs=1e-4)
        documents = [{"text": each} for each in TEXTS]
        body = {"query": "birds", "documents": documents, "top_n": 2, "return_documents": True}
        best = [each | {"document": documents[each["index"]]} for each in results[:2]]
        assert site.call("/v1/rerank", body).json["results"] == best
        assert site.call("/v1/rerank", {"query": "birds", "documents": []}).error["param"] == "documents"
