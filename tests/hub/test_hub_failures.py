"""A file that the hub fails to give is never taken for one that the model lacks."""

import hashlib
import re
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from pretrained_models import sentence_model
from sentence_transformers.sentence_transformer.modules import Pooling

from fusewright import FusewrightError
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks.embedding import Embedding

NAME = "someone/model"
COMMIT = "0" * 40


class Hub:
    """Serves a folder as a model, with no network. Requests whose path matches `failing` get an error."""

    def __init__(self, folder):
        paths = [each for each in Path(folder).rglob("*") if each.is_file()]
        self.files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in paths}
        self.failing = "(?!)"

    def __call__(self, request):
        path = request.url.path
        if re.search(self.failing, path):
            return httpx2.Response(503)
        if path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            listed = [{"type": "file", "path": name, "size": len(each), "oid": ""} for name, each in self.files.items()]
            return httpx2.Response(200, json=listed)
        if "/api/" in path and "/tree/" not in path:
            return httpx2.Response(200, json={"id": NAME, "sha": COMMIT})
        if (content := self.files.get(re.sub(r".*/resolve/\w+/", "", path))) is None:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
        return httpx2.Response(200, headers=headers, content=content)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return sentence_model(tmp_path_factory.mktemp("model"), Pooling(64, "cls"))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    hub = Hub(folder)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def pooling():
    return Embedding.load_eager(Pretrained(NAME))[1].pooling_mode


@pytest.mark.parametrize("file", ["modules.json", "1_Pooling/config.json", "tokenizer_config.json"])
def test_a_failure_is_an_error_until_the_hub_is_back(hub, file):
    hub.failing = file
    with pytest.raises(FusewrightError, match="the hub did not give its files"):
        pooling()
    hub.failing = "(?!)"
    assert pooling() == "cls"


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json"])
def test_so_is_one_on_a_file_of_a_chat_model(hub, file):
    hub.files[file] = b"{}"
    hub.failing = file
    with pytest.raises(FusewrightError, match="the hub did not give its files"):
        Pretrained(NAME).read_json("config.json")


def test_a_cached_model_needs_no_hub(hub, monkeypatch):
    pooling()
    hub.failing = "."
    assert pooling() == "cls"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pooling() == "cls"


def test_a_cache_that_may_lack_files_is_used_only_when_asked(hub, monkeypatch):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.failing = "."
    with pytest.raises(FusewrightError, match="HF_HUB_OFFLINE=1"):
        Pretrained(NAME).read_json("modules.json", list)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Pretrained(NAME).config.model_type == "bert"
