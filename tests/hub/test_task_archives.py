"""The archive of a task, through the commands, and as a stranger's."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from edited_archives import rewritten
from helpers import run_python
from numpy.testing import assert_allclose
from pretrained_models import saved, texts
from sentence_transformers import SentenceTransformer
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app
from fusewright.hub.tasks import embedding, images, load
from fusewright.hub.tasks.task import model_of

TEXTS = texts(9)
FILES = {"task.json", "tokenizer.json", "tokenizer_config.json"}


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "200"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(saved(tmp_path_factory.mktemp("hub") / "tiny-v1.5"))


@pytest.fixture(scope="module")
def expected(folder):
    return SentenceTransformer(str(folder)).encode(TEXTS)


@pytest.fixture(scope="module")
def archive(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder.parent)
        result = command("compile", folder)
    assert "Compiled for embedding" in result.stdout, result.stderr
    assert "Checking against eager" in result.stderr
    return folder.parent / "tiny-v1.5.fw"


def test_it_is_a_task_and_a_program(archive, folder, expected):
    task = load(archive)
    assert (task.kind, task.name) == ("embedding", "tiny-v1.5")
    assert_allclose(task.embed(TEXTS), expected, atol=1e-5)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    assert_allclose(fusewright.load(archive)(**inputs), expected, atol=1e-5)
    assert str(folder).encode() not in b"".join(task.files.values())


def test_loading_imports_neither_transformers_nor_the_tracer(archive):
    source = f"""
import sys
import fusewright.cli.main
from fusewright.hub.tasks import load
print(load({str(archive)!r}).submit(["cat"]).result().values.shape)
print([each for each in ("transformers", "sentence_transformers", "torch._dynamo") if each in sys.modules])
"""
    assert run_python(source).stdout == "(1, 64)\n[]\n"


def test_the_files_stay_with_the_program(archive, expected, tmp_path):
    assert command("compile", archive, "--quantize", "int8", "-o", tmp_path / "small.fw").exit_code == 0
    small = load(tmp_path / "small.fw")
    assert small.files == load(archive).files and small.files.keys() == FILES
    assert 1e-4 < np.linalg.norm(small.embed(TEXTS) - expected) / np.linalg.norm(expected) < 0.2
    program = pickle.loads(pickle.dumps(fusewright.load(archive)))
    program.load_state_dict({}, strict=False)
    assert model_of(program.clone()).files == small.files


def test_inspect_shows_the_task_and_its_files(archive):
    shown = command("inspect", archive).stdout
    assert all(each in shown for each in ("embedding", "tiny-v1.5", *FILES))


@pytest.mark.slow
def test_build_writes_the_files_beside_the_library(archive, folder, tmp_path):
    assert command("build", archive, "-o", tmp_path, "--name", "first").exit_code == 0
    assert {name: (tmp_path / name).read_bytes() for name in FILES} == load(archive).files
    built, original = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, folder))
    assert built(TEXTS) == original(TEXTS)
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "may belong to first" in command("build", archive, "-o", tmp_path, "--name", "second").stderr


def test_nothing_is_written_if_the_check_fails(folder, tmp_path, monkeypatch):
    right = embedding.Embedding.embed
    monkeypatch.setattr(embedding.Embedding, "embed", lambda *args, **kwargs: right(*args, **kwargs) * 1.01)
    result = command("compile", folder, "-o", tmp_path / "model.fw")
    assert "differ from eager's by 1.00%" in result.stderr
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])


def test_the_command_names_what_is_wrong(archive, folder, tmp_path):
    for words, cause in [
        ((folder, "--task", "dancing"), "unknown task 'dancing'; the known ones are text-generation"),
        ((folder, "-o", tmp_path / "nowhere/m.fw"), "no such folder"),
        ((tmp_path, "-o", tmp_path / "m.fw"), "has no config.json"),
        ((archive, "--task", "reranking"), "was compiled for embedding, not for reranking"),
        ((tmp_path / "absent",), "No such file"),
    ]:
        result = command("compile", *words)
        assert (result.exit_code, result.stderr.count("fusewright: ")) == (1, 1)
        assert cause in result.stderr


def test_a_program_alone_is_no_task(tmp_path):
    fusewright.compile(torch.relu, torch.ones(2)).save(tmp_path / "plain.fw")
    with pytest.raises(fusewright.FusewrightError, match="no task or tokenizer"):
        load(tmp_path / "plain.fw")


def test_a_strangers_archive_gives_the_same_answers(archive, expected, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_SEAL_KEY", "the key of someone else")
    task = load(archive)
    assert not model_of(task.compiled).is_trusted
    assert_allclose(task.embed(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "keeps_checksums", "message"),
    [
        ("tokenizer.json", b"{}", True, "checksum does not match"),
        ("../task.json", b"{}", False, "is none of"),
        ("/tmp/task.json", b"{}", False, "is none of"),
        ("numpy.py", b"", False, "is none of"),
        ("chat_template.jinja", b" " * (1 << 20 | 1), False, "past the limits"),
    ],
    ids=["changed", "above", "absolute", "code", "large"],
)
def test_only_files_of_known_names_and_sizes_are_read(archive, tmp_path, name, content, keeps_checksums, message):
    bad = rewritten(archive, tmp_path / "bad.fw", contents={f"files/{name}": content}, keeps_checksums=keeps_checksums)
    with pytest.raises(fusewright.FusewrightError, match=message):
        fusewright.load(bad)


def test_files_that_do_not_fit_are_the_archives_fault(archive, tmp_path):
    program = fusewright.load(archive)
    files = model_of(program).files
    facts = json.loads(files["task.json"])
    settings = [{"max_length": 10**9}, {"max_length": 1}, {"padding": 10**6}, {"prompts": {"a": 1}}, {"batches": "no"}]
    edits = [{"task": "os.system"}, {"task": "reranking"}, {"task": "text-generation"}, {"task": []}, {"settings": 3}]
    edits += [{"settings": facts["settings"] | each} for each in settings]
    panics = json.loads(files["tokenizer.json"]) | {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}
    changes = [{"task.json": b"["}, {"tokenizer.json": b"{}"}, {"tokenizer.json": json.dumps(panics).encode()}]
    for changed in [*changes, *({"task.json": json.dumps(facts | each).encode()} for each in edits)]:
        model_of(program).files = files | changed
        program.save(tmp_path / "bad.fw")
        with pytest.raises(fusewright.FusewrightError, match=r"bad\.fw has .* that do not fit"):
            load(tmp_path / "bad.fw")


@pytest.mark.parametrize(
    "entries",
    [
        {"image_processor_type": "os.system"},
        {"image_processor_type": "OneFormerImageProcessor"},
        {"size": {"height": 10**6, "width": 8}},
        {"size": 10**6},
        {"crop_pct": 1e-9},
    ],
)
def test_a_processors_config_names_no_class_and_no_huge_picture(entries):
    with pytest.raises(ValueError, match=r"has no|is over|is under"):
        images._processor_of({"image_processor_type": "ConvNextImageProcessor"} | entries)
