"""A Program as the source of `compile`, and as a stand-in for its model."""

import inspect
import pickle

import pytest
import torch
import transformers
from served_models import assert_same
from torch import nn

import fusewright
from fusewright.serving.program import instance_of
from fusewright.support.errors import ArgumentError, OptionError, WeightError

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]


class Filtered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(128, 128)
        self.second = nn.Linear(128, 128)
        self.register_buffer("table", torch.randn(128, 128))

    def forward(self, x, scale=2.0, *, shift=None):
        return self.second(self.first(x).relu()) @ self.table * scale


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, x = Filtered().eval().requires_grad_(False), torch.randn(8, 128)
    path = tmp_path_factory.mktemp("again") / "m.fw"
    fusewright.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows", max=99)},), threads=1).save(path)
    return model, x, path


@pytest.mark.parametrize("has_example", [False, True])
def test_an_archive_is_quantised_as_its_model_would_be(saved, has_example):
    model, x, path = saved
    source = fusewright.load(path)
    small = fusewright.compile(source, (x,) if has_example else (), quantize="int8")
    assert [each.format for each in small.report.weights] == ["int8", "int8", "float32"]
    assert_same(small(x), fusewright.compile(model, (x,), quantize="int8")(x))
    assert (small(x[:1]) - model(x[:1])).norm() < 0.04 * model(x[:1]).norm()
    assert instance_of(small).threads == 1
    assert not source.report.weights
    for each in (source, pickle.loads(pickle.dumps(source)), fusewright.compile(source, threads=2, tune=True)):
        assert_same(each(x), model(x))


def test_rounded_weights_are_not_rounded_again(saved):
    model, x, path = saved
    half = fusewright.compile(
        fusewright.load(path), quantize=lambda name: "int8" if "first" in name else None, calibration=[x, x[:3]]
    )
    with pytest.raises(WeightError, match=r"first\.weight, which is already int8"):
        fusewright.compile(half, quantize="int4")
    assert torch.equal(fusewright.compile(half)(x), half(x))
    whole = fusewright.compile(half, quantize=lambda name: None if "first" in name else "bfloat16")
    assert [each.format for each in whole.report.weights] == ["int8", "bfloat16", "float32"]
    assert (whole(x) - model(x)).norm() < 0.04 * model(x).norm()


def test_what_a_program_has_fixed_is_refused(saved):
    _, x, path = saved
    with pytest.raises(OptionError, match="already has its dynamic shapes"):
        fusewright.compile(fusewright.load(path), (x,), dynamic_shapes=(None,))
    with pytest.raises(ArgumentError, match="must be 128"):
        fusewright.compile(fusewright.load(path), (x[:, :64],), quantize="int8")


def test_a_foreign_archive_stays_foreign(saved, tmp_path, monkeypatch):
    model, x, path = saved
    with monkeypatch.context() as patch:
        patch.setattr("fusewright.program.archive.seal.is_sealed", lambda manifest: False)
        source = fusewright.load(path)
    fusewright.compile(source, quantize="int8").save(tmp_path / "small.fw")
    small = fusewright.load(tmp_path / "small.fw", recompile=True)
    assert not instance_of(small).model.is_trusted
    assert (small(x) - model(x)).norm() < 0.04 * model(x).norm()
    new = Filtered().requires_grad_(False)
    small.load_state_dict(new.state_dict())
    assert (small(x) - new(x)).norm() < 0.04 * new(x).norm()


def test_the_signature_is_the_models(saved):
    model, x, path = saved
    loaded = fusewright.load(path)
    for program in (fusewright.compile(model, (x,)), loaded, pickle.loads(pickle.dumps(loaded))):
        assert inspect.signature(program) == inspect.signature(model.forward)
    assert list(inspect.signature(fusewright.Program).parameters) == ["instance"]


def test_a_program_stands_in_for_forward_in_a_pipeline():
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    classify = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    texts = ["a b c", "c a b a b"]
    wanted = [each["score"] for each in classify(texts)]
    example = dict(tokenizer("a b", return_tensors="pt"))
    shapes = {name: {1: torch.export.Dim.DYNAMIC} for name in example}
    model.forward = fusewright.compile(model, kwargs=example, dynamic_shapes=shapes)
    assert [each["score"] for each in classify(texts)] == pytest.approx(wanted, abs=1e-5)
