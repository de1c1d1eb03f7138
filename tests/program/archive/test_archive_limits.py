"""Absurd archives get a FusewrightError, under a cap on memory and time, and `save` writes none of them."""

import json
import pickle

import pytest
import torch
from edited_archives import EDITS, adding, call, edited, nested
from helpers import run_python
from test_archive import Everything
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app
from fusewright.program import limits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("limits")


@pytest.fixture(scope="module")
def outcomes(folder):
    finished = run_python(f"from program.archive.edited_archives import main; main({str(folder)!r}, 120)")
    return json.loads(finished.stdout) | {"printed": finished.stderr}


def test_each_edit_of_the_graph_is_refused_for_its_own_reason(outcomes):
    wrong = {name: found for name, found in outcomes["edits"].items() if not all(EDITS[name][1] in x for x in found)}
    assert (wrong, len(outcomes["edits"])) == ({}, len(EDITS))


def test_manifests_and_members(outcomes):
    assert [(message, found) for message, found in outcomes["containers"] if message not in found] == []


def test_random_edits_run_or_are_refused(outcomes):
    assert 0 < outcomes["mutations"].count("ran") < len(outcomes["mutations"]) / 2


def test_nothing_is_printed_or_left_behind(outcomes):
    assert (outcomes["printed"], outcomes["afterwards"], outcomes["vmap"]) == ("", "ran", 0)


@pytest.mark.parametrize("name", ["inspect", "bench"])
@pytest.mark.parametrize("edit", ["huge example", "other size", "many inputs"])
def test_commands_say_one_line(outcomes, folder, name, edit):
    result = CliRunner().invoke(app, [name, str(edited(folder / "good.fw", folder / "bad.fw", EDITS[edit][0]))])
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert EDITS[edit][1] in result.stderr


def test_limits_hold_after_every_kind_of_node(tmp_path):
    """A trial run gives up silently at a node that it cannot run."""
    fusewright.compile(Everything(), (torch.randn(2, 3, 6, 6),)).save(path := tmp_path / "all.fw")
    edited(path, path, adding(lambda _: [call("operator.pow", 9, 9999)]))
    with pytest.raises(fusewright.FusewrightError, match="bits in an integer"):
        fusewright.load(path)


@pytest.mark.parametrize(
    ("model", "lowered", "message"),
    [
        (lambda x: nested(lambda inner: [inner], 130, x + 1), {}, "depth of nesting"),
        (lambda x: {"k" * 10**5: x + 1}, {}, "length of a key"),
        (lambda x: x.expand(10**12, 2)[0] + 1, {}, "bytes in a tensor"),
        (lambda x: x.sin().cos() + 1, {"NODES": 3}, "inputs and nodes"),
    ],
    ids=["deep", "key", "tensor", "nodes"],
)
def test_save_refuses_a_model_past_the_limits(model, lowered, message, tmp_path, monkeypatch):
    program = fusewright.compile(model, (torch.ones(2),))
    for name, value in lowered.items():
        monkeypatch.setattr(limits, name, value)
    for store in (lambda: program.save(tmp_path / "model.fw"), lambda: pickle.dumps(program)):
        with pytest.raises(fusewright.FusewrightError, match=f"cannot save.*{message}"):
            store()
    assert list(tmp_path.iterdir()) == []
