"""The command reads what models really export, and a failure gives its cause and nothing else."""

import logging
import zipfile

import pytest
import torch
from helpers import run_python
from torch import nn
from transformers.models.bert.modeling_bert import BertForPreTrainingOutput
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app

X = torch.randn(8)


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


class Heads(nn.Module):
    def forward(self, x):
        return BertForPreTrainingOutput(prediction_logits=x * 2, hidden_states=(x + 1,))


@pytest.mark.slow
def test_a_fresh_process_compiles_a_result_of_transformers(tmp_path):
    torch.export.save(torch.export.export(Heads(), (X,)), path := tmp_path / "heads.pt2")
    assert "Wrote" in run_python(f"from fusewright.cli.main import app; app(['compile', {str(path)!r}])").stdout
    result = fusewright.load(tmp_path / "heads.fw")(X)
    assert type(result) is BertForPreTrainingOutput
    torch.testing.assert_close(dict(result), dict(Heads()(X)))


@pytest.mark.parametrize(
    ("old", "new", "causes"),
    [
        (b"transformers.models.bert", b"absent_package", ["absent_package.modeling_bert.Bert", "No module named"]),
        (b"torch.ops.aten.mul", b"torch.ops.absent.mul", ["absent.mul"]),
    ],
    ids=["class", "operator"],
)
def test_what_a_file_lacks_is_named(old, new, causes, tmp_path):
    torch.export.save(torch.export.export(Heads(), (X,)), tmp_path / "heads.pt2")
    with zipfile.ZipFile(tmp_path / "heads.pt2") as source, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new) if name.endswith(".json") else source.read(name))
    result = command("compile", tmp_path / "bad.pt2")
    assert result.exit_code == 1 and "warnings above" not in result.stderr and result.stderr.count("\n") < 5
    assert [cause for cause in causes if cause not in result.stderr] == []


@pytest.mark.parametrize(
    "words", ["compile", "compile -o nowhere/m.fw", "build --name m", "inspect --html nowhere/page.html", "bench"]
)
def test_a_missing_input_gets_the_blame(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command(*words.split(), "some-folder/model.fw")
    assert result.stderr == "fusewright: some-folder/model.fw: No such file; the input does not exist\n"
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])


def test_a_cause_is_shown_whether_it_is_chained_or_on_a_later_line(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise fusewright.FusewrightError("it failed\nfor this reason") from KeyError("deep down")

    monkeypatch.setattr(fusewright, "load", fail)
    (path := tmp_path / "model.fw").touch()
    assert command("bench", path).stderr == "fusewright: it failed\nfor this reason (KeyError: 'deep down')\n"


def long(x):
    for _ in range(30):
        x = x.sin()
    return x


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: x if long(x)[x > 0].numel() == 0 else -x, "data-dependent"),
        (lambda x: x if long(x).sum() > 0 else -x, "data-dependent"),
        (lambda x: long(x) @ torch.ones(5, 5), "reduction dim"),
        (lambda x: torch.cond(x[0] > 0, lambda x: long(x) if x[1] > 0 else x, torch.cos, (x,)), "cond|higher order"),
        (lambda x: torch.cond(x[0] > 0, lambda x: long(x).long(), torch.cos, (x,)), "dtype"),
    ],
    ids=["size", "value", "shapes", "inside a branch", "between branches"],
)
def test_a_failed_capture_prints_nothing_and_has_a_short_message(model, cause, capfd):
    # PyTorch's own handlers hold on to the standard error that there was when it was imported.
    logged, names = [], [name for name in logging.root.manager.loggerDict if name.startswith("torch")]
    handler = logging.Handler(logging.WARNING)
    handler.emit = logged.append
    for name in names:
        logging.getLogger(name).addHandler(handler)
    try:
        with pytest.raises(fusewright.FusewrightError, match=f"(?s)cannot capture the model at .*({cause})") as caught:
            fusewright.compile(model, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    finally:
        for name in names:
            logging.getLogger(name).removeHandler(handler)
    assert (capfd.readouterr(), logged) == (("", ""), [])
    assert str(caught.value).count("\n") <= 10 and "def forward" not in str(caught.value)
