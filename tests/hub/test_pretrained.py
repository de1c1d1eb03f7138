"""A pretrained model's task is inferred, and its files are only ever data."""

import os
import shutil
import sys

import pytest
import torch
import transformers
from pretrained_models import edit_json, saved, sentence_model
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from fusewright import FusewrightError
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks import load
from fusewright.hub.tasks.inferring import infer_kind
from fusewright.hub.tasks.registry import task_class


@pytest.mark.parametrize(
    ("config", "architecture", "kind"),
    [
        (transformers.LlamaConfig(), "LlamaForCausalLM", "text-generation"),
        (transformers.GPT2Config(), "GPT2LMHeadModel", "text-generation"),
        (transformers.T5Config(), "T5ForConditionalGeneration", "seq2seq"),
        (transformers.BartConfig(), "BartForConditionalGeneration", "seq2seq"),
        (transformers.WhisperConfig(), "WhisperForConditionalGeneration", "speech-to-text"),
        (transformers.T5Config(), "T5EncoderModel", "embedding"),
        (transformers.BertConfig(), "BertModel", "embedding"),
        (transformers.BertConfig(), "BertForMaskedLM", "embedding"),
        (transformers.BertConfig(num_labels=1), "BertForSequenceClassification", "reranking"),
        (transformers.BartConfig(), "BartForSequenceClassification", "text-classification"),
        (transformers.BertConfig(), "BertForTokenClassification", "token-classification"),
        (transformers.ResNetConfig(), "ResNetForImageClassification", "image-classification"),
        (transformers.BertConfig(), "BertForQuestionAnswering", None),
        (transformers.Dinov2Config(), "Dinov2Model", None),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_task_is_inferred(tmp_path, config, architecture, kind):
    config.architectures = [architecture]
    config.save_pretrained(tmp_path)
    if kind is None:
        with pytest.raises(FusewrightError, match=f"{architecture}.*--task"):
            infer_kind(Pretrained(tmp_path))
    else:
        assert infer_kind(Pretrained(tmp_path)) == kind


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return sentence_model(tmp_path_factory.mktemp("original"), Pooling(64), Dense(64, 8))


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    """A model with code in it that leaves a mark, which no test may find."""
    folder = tmp_path / "model"
    shutil.copytree(original, folder)
    (folder / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(folder)
    yield folder
    assert not (tmp_path / "ran").exists()


AUTO_MAP = {"AutoConfig": "theirs.Thing", "AutoModel": "theirs.Thing"}


@pytest.mark.parametrize(
    ("file", "entries", "message"),
    [
        ("config.json", {"model_type": "theirs", "auto_map": AUTO_MAP}, "never runs"),
        ("config.json", {"pretrained_cfg": {}}, "a model of timm"),
        ("config.json", {"quantization_config": {"quant_method": "mxfp4"}}, "already quantised"),
        ("config.json", {"sbert_ce_default_activation_function": "torch.utils.collect_env.main"}, "activation"),
        ("config.json", {"sentence_transformers": {"activation_fn": "theirs.Thing"}}, "activation"),
        ("config_sentence_transformers.json", {"activation_fn": "torch.hub.get_dir"}, "activation"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("2_Dense/config.json", {"activation_function": "theirs.Thing"}, "activation"),
        ("sentence_bert_config.json", {"model_args": {"use_kernels": True}}, "use_kernels"),
        ("sentence_bert_config.json", {"query_length": 4}, "query_length"),
        ("modules.json", {"type": "theirs.Thing"}, "never runs"),
        ("modules.json", {"type": "sentence_transformers.models.Router"}, "Router"),
        ("modules.json", {"path": "../elsewhere"}, "no folder of its own"),
    ],
)
def test_what_names_code_is_refused(folder, file, entries, message):
    edit_json(folder / file, lambda data: (data[1] if isinstance(data, list) else data).update(entries))
    with pytest.raises(FusewrightError, match=message):
        load(folder)


def test_code_that_is_not_needed_is_passed_over(folder):
    kernels = {"attn_implementation": "theirs/kernels", "_attn_implementation": "theirs/kernels"}
    edit_json(folder / "config.json", lambda data: data.update(auto_map=AUTO_MAP, **kernels))
    edit_json(
        folder / "tokenizer_config.json", lambda data: data.update(auto_map={"AutoTokenizer": ["theirs.Thing"] * 2})
    )
    asked = {"trust_remote_code": True, "attn_implementation": "theirs/kernels"}
    edit_json(folder / "sentence_bert_config.json", lambda data: data.update(model_args=asked))
    source = Pretrained(folder)
    assert type(source.tokenizer()) is transformers.BertTokenizer
    for model in (source.model("AutoModel"), task_class("embedding").load_eager(source)[0].model):
        assert (type(model), model.config._attn_implementation) == (transformers.BertModel, "sdpa")


class Marks:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(("part", "task"), [(".", "embedding"), ("2_Dense", "embedding"), (".", "text-classification")])
def test_a_pickle_that_calls_a_function_is_refused(folder, part, task):
    (folder / part / "model.safetensors").unlink()
    torch.save({"weight": Marks(folder.parent / "ran")}, folder / part / "pytorch_model.bin")
    edit_json(folder / "sentence_bert_config.json", lambda data: data.update(model_args={"weights_only": False}))
    with pytest.raises(FusewrightError, match="pickle"):
        load(folder, task)


def test_a_pickle_of_tensors_alone_is_read(folder):
    weights = Pretrained(folder).model("AutoModel").state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(Pretrained(folder).model("AutoModel").state_dict(), weights)


@pytest.mark.parametrize("task", ["reranking", "text-classification", "token-classification"])
def test_a_task_that_would_get_a_random_head_is_refused(tmp_path, task):
    with pytest.raises(FusewrightError, match="was not trained for"):
        load(saved(tmp_path), task)


@pytest.mark.parametrize(("task", "missing"), [("embedding", "query.weight"), ("reranking", "classifier.weight")])
def test_a_sentence_model_that_lacks_a_weight_is_refused(tmp_path, task, missing):
    folder = saved(tmp_path, "BertForSequenceClassification", num_labels=1)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: each.clone() for name, each in weights.items() if not name.endswith(missing)}, path)
    with pytest.raises(FusewrightError, match=f"no weights for .*{missing}"):
        load(folder, task)


def test_a_model_needs_no_pooler_to_embed(tmp_path):
    assert task_class("embedding").load_eager(Pretrained(saved(tmp_path, "BertForMaskedLM"))).encode("cat").shape == (
        64,
    )


def test_an_adapter_is_refused(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(FusewrightError, match="is an adapter"):
        load(folder)


def test_a_missing_extra_is_named(original, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(FusewrightError, match=r"sentence_transformers.*pip install '\.\[hub\]'"):
        load(original)


@pytest.mark.parametrize("task", ["embedding", "text-classification"])
def test_a_model_that_was_saved_without_its_tokenizer_is_refused(tmp_path, task):
    saved(tmp_path, "BertForSequenceClassification")
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(FusewrightError, match="has no tokenizer"):
        load(tmp_path, task)


@pytest.mark.parametrize(
    ("file", "content", "task", "message"),
    [
        ("generation_config.json", '{"eos_token_id": [2,', "text-generation", "cannot read generation_config.json"),
        ("modules.json", "{}", None, "cannot read modules.json"),
        ("model.safetensors", "version https://git-lfs", "text-generation", "cannot load the weights of"),
        ("1_Pooling/config.json", "{}", None, "cannot load the modules of"),
    ],
)
def test_a_damaged_file_is_an_error(folder, file, content, task, message):
    (folder / file).write_text(content)
    with pytest.raises(FusewrightError, match=message):
        load(folder, task)
