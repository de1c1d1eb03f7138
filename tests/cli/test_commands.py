"""`fusewright compile`, `inspect` and `bench`, and the serving example."""

import json
import os
import re
import zipfile

import pytest
import torch
from served_models import Decoder
from torch import nn
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "200"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    model = nn.Sequential(nn.Embedding(1, 8), nn.Linear(8, 4), nn.ReLU())
    shapes = ({0: torch.export.Dim("rows", max=99)},)
    torch.export.save(torch.export.export(model, (torch.zeros(5).long(),), dynamic_shapes=shapes), folder / "model.pt2")
    torch.save(model(torch.zeros(1).long()), folder / "expected.pt")
    (folder / "text").write_text("not a model")
    assert command("compile", folder / "model.pt2", "-o", folder / "model.fw").exit_code == 0
    return folder


def test_compile_inspect_and_bench(folder):
    torch.testing.assert_close(
        fusewright.load(folder / "model.fw")(torch.zeros(1).long()), torch.load(folder / "expected.pt")
    )
    shown = command("inspect", folder / "model.fw", "--html", folder / "page.html").stdout
    assert all(text in shown for text in ("version 3", "it is used here", "input: int64[s", "3 tensors", "aten.addmm"))
    assert "aten.addmm" in (folder / "page.html").read_text()
    symbol = shown.partition("int64[")[2].partition("]")[0]
    timed = command("bench", folder / "model.fw", "--seconds", 0, "--size", f"{symbol}=42", "--profile").stdout
    assert all(text in timed for text in (f"{symbol} = 42", "Median", "GFLOP/s"))


def test_compile_with_tuning(folder):
    assert command("compile", folder / "model.pt2", "-o", folder / "tuned.fw", "--tune").exit_code == 0
    with zipfile.ZipFile(folder / "tuned.fw") as zipped:
        assert json.loads(zipped.read("manifest.json"))["schedules"]
    torch.testing.assert_close(
        fusewright.load(folder / "tuned.fw")(torch.zeros(1).long()), torch.load(folder / "expected.pt")
    )


def test_compile_with_quantize(tmp_path):
    torch.export.save(torch.export.export(nn.Linear(128, 64), (torch.zeros(2, 128),)), path := tmp_path / "model.pt2")
    refused = command("compile", path, "--quantize", "int3")
    assert refused.exit_code == 1 and "unknown format 'int3'" in refused.output
    assert command("compile", path, "--quantize", "int4").exit_code == 0
    shown = command("inspect", tmp_path / "model.fw", "--html", tmp_path / "page.html").stdout
    assert re.search(r"weight +int4 +4\.\d KiB +\d\.\d\d%", shown)
    assert "<td>int4</td>" in (tmp_path / "page.html").read_text()


def test_sizes_go_by_the_names_of_their_dims(tmp_path):
    rows, half, path = torch.export.Dim("max", min=1), torch.export.Dim("half", min=1, max=50), tmp_path / "named.fw"
    shapes = ({0: rows, 1: 2 * half},)
    fusewright.compile(lambda x: x.softmax(1) + x.sum(0), (torch.ones(3, 8),), dynamic_shapes=shapes).save(path)
    shown = command("inspect", path).stdout
    assert all(text in shown for text in ("x: float32[max, 2*half]", "max: at least 1", "half: from 1 to 50"))
    assert not re.search(r"\bs\d+\b", shown)
    assert "max = 7, half = 9" in command("bench", path, "--seconds", 0, "--size", "max=7", "--size", "half=9").stdout
    with zipfile.ZipFile(path) as zipped:
        symbol = json.loads(zipped.read("graph.json"))["leaves"][0]["sizes"][0]
    assert re.fullmatch(r"s\d+", symbol)
    assert f"{symbol} = 7, half = 4" in command("bench", path, "--seconds", 0, "--size", f"{symbol}=7").stdout
    assert "its symbols are max, half" in command("bench", path, "--size", "columns=7").stderr
    assert "do not fit in this machine's" in command("bench", path, "--size", f"max={10**15}").stderr


def test_a_file_name_that_is_not_text(folder):
    result = command("compile", folder / "model.pt2", "-o", path := folder / os.fsdecode(b"\xff.fw"))
    assert (result.exit_code, path.exists()) == (0, True)
    assert "Wrote" in result.stdout


def test_bench_never_fills_a_cache(tmp_path):
    fusewright.compile(Decoder(), (torch.ones(1, 8),)).save(tmp_path / "decoder.fw")
    assert command("bench", tmp_path / "decoder.fw", "--seconds", 0.1).exit_code == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compile missing.pt2", "missing.pt2: No such file"),
        ("compile text", "not a whole file from torch.export.save"),
        ("compile expected.pt", "PyTorch cannot read expected.pt"),
        ("compile model.pt2 -o nowhere/model.fw", "no such folder"),
        ("compile model.pt2 -o model.pt2", "it is the input"),
        ("compile model.pt2 -o other.fw --threads 0", "threads must be a positive integer"),
        ("inspect model.pt2", "`fusewright compile` makes one from it"),
        ("inspect .", "Is a directory"),
        ("inspect model.fw --html .", "it is a folder"),
        ("bench text", "not a Fusewright archive"),
        ("bench model.fw --size rows", "--size takes SYMBOL=N"),
    ],
)
def test_bad_input_is_one_line(folder, words, message, monkeypatch):
    monkeypatch.chdir(folder)
    result = command(*words.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_an_archive_is_compiled_again(tmp_path):
    x, model = torch.randn(4, 128), nn.Linear(128, 128)
    fusewright.compile(model, (x,)).save(tmp_path / "m.fw")
    assert command("compile", tmp_path / "m.fw", "--quantize", "int8", "--trust").exit_code == 0
    small = fusewright.load(tmp_path / "m.int8.fw")
    assert 0 < (small(x) - model(x)).norm() < 0.03 * model(x).norm()
    again = command("compile", tmp_path / "m.int8.fw", "--quantize", "int4")
    assert again.exit_code == 1 and "already int8" in again.output
