"""Saving and loading, and the kernel cache on disk."""

import json
import os
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from edited_archives import members, rewritten
from helpers import run_python, settled_stats
from served_models import Decoder, Encoder, assert_same, sentences
from torch import nn

import fusewright
from fusewright.serving import files as archive

VERSION_1 = Path(__file__).parents[2] / "serving" / "version1.fw"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Encoder(), tmp_path_factory.mktemp("archive") / "encoder.fw"
    fusewright.compile(model, sentences(3, 9), dynamic_shapes=Encoder.SHAPES, threads=3).save(path)
    return model, path


def counting_builds(monkeypatch):
    builds, build = [], archive.build
    monkeypatch.setattr(archive, "build", lambda *args: builds.append(None) or build(*args))
    return builds


@pytest.mark.parametrize("recompile", [False, True])
def test_a_loaded_program_is_the_same_program(saved, recompile, monkeypatch, tmp_path):
    (model, path), builds = saved, counting_builds(monkeypatch)
    program = fusewright.load(path, recompile=recompile)
    assert len(builds) == recompile
    for inputs in (sentences(1, 30), sentences(7, 2)):
        assert_same(program(*inputs), model(*inputs))
    assert any("served_models.py" in row.source for row in program.profile(*inputs))
    assert {Path(each.file).name for kernel in program.report.kernels for each in kernel.origins} == {
        "served_models.py"
    }
    program.save(tmp_path / "again.fw")
    again, first = members(tmp_path / "again.fw"), members(path)
    assert [name for name in first if first[name] != again[name] and "weights" in name] == []
    assert json.loads(again["graph.json"]) == json.loads(first["graph.json"])
    assert json.loads(again["manifest.json"])["threads"] == 3


def test_weights_are_safetensors_with_tied_ones_once(saved):
    model, path = saved
    shards = [safetensors.torch.load(content) for name, content in members(path).items() if "weights/" in name]
    stored = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert len(stored) == len(list(model.parameters()))
    assert torch.equal(stored["qkv.weight"], model.qkv.weight)


def test_stored_code_needs_neither_the_model_nor_dynamo_nor_export(saved, tmp_path):
    (model, path), inputs = saved, sentences(2, 11)
    torch.save((inputs, model(*inputs).hidden), tmp_path / "call.pt")
    run_python(f"""
import sys, torch
before = set(sys.modules)
import fusewright
inputs, expected = torch.load({str(tmp_path / "call.pt")!r})
found = fusewright.load({str(path)!r})(*inputs)
assert (list(found), list(found["extremes"])) == (["hidden", "extremes", "note"], ["low", "high"])
assert (found["hidden"] - expected).abs().max() < 1e-3
heavy = ("torch._dynamo", "torch._export", "torch.export", "torch._inductor", "sympy")
assert not (imported := [name for name in sys.modules.keys() - before if name.startswith(heavy)]), imported
assert fusewright.stats()["kernels_compiled"] == 0
""")


@pytest.mark.parametrize("change", [{"features": ["sse"]}, {"compiler": "later"}, {"triple": "aarch64"}], ids=str)
def test_code_for_another_machine_or_version_is_never_read(saved, change, tmp_path):
    model, path = saved
    tag = json.loads(members(path)["manifest.json"])["code"] | change
    junk = {"code/kernels.o": b"\xcc" * 99, "code/plan.json": b"?"}
    inputs = sentences(2, 5)
    assert_same(fusewright.load(rewritten(path, tmp_path / "other.fw", {"code": tag}, junk))(*inputs), model(*inputs))


class Everything(nn.Module):
    """Weights of odd kinds, and arguments of each kind that a graph can hold."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.norm, self.narrow = nn.BatchNorm2d(5).eval(), nn.Linear(4, 19).bfloat16().float()
        self.register_buffer("turn", torch.randn(19, dtype=torch.complex128))
        self.register_buffer("nothing", torch.zeros(0, 19))
        self.flag = torch.tensor(True)

    def forward(self, x):
        x = self.narrow(self.norm(self.convolution(x))).clamp(max=float("inf")).masked_fill(x[..., :1].sum() > 99, -0.0)
        with torch.autocast("cpu"):
            low = x @ x.mT
        chosen = torch.cond(self.flag, lambda x: x + 1, lambda x: x * 2, (x,))
        turned = torch.vmap(torch.sum)(x) + torch.tensor([1.5], device="cpu").to(torch.float64)
        return low, chosen, turned, x * self.turn * 2j, torch.cat([x[0, 0], self.nothing]), x[x > 0].sum()


@pytest.mark.parametrize("recompile", [False, True])
def test_every_kind_of_value_survives(tmp_path, recompile):
    model, x = Everything(), torch.randn(2, 3, 6, 6)
    (program := fusewright.compile(model, (x,))).save(tmp_path / "all.fw")
    found = fusewright.load(tmp_path / "all.fw", recompile)(x)
    torch.testing.assert_close(found, program(x), rtol=0, atol=0)
    torch.testing.assert_close(found, model(x), rtol=0.02, atol=0.02)


def test_state_is_saved_as_it_started(tmp_path):
    x = torch.randn(1, 8)
    first = (program := fusewright.compile(Decoder(), (x,)))(x)
    program.save(tmp_path / "decoder.fw")
    loaded = fusewright.load(tmp_path / "decoder.fw")
    assert_same([loaded(x), loaded(x)], [first, program(x)])


def test_the_version_1_fixture_still_opens():
    """It holds `total += relu(x @ weight.T + bias).sum(0)` for any number of rows, and no machine code."""
    assert json.loads(members(VERSION_1)["manifest.json"])["code"] is None
    program, total = fusewright.load(VERSION_1), torch.ones(3)
    weight, bias = torch.arange(12.0).view(3, 4) / 4 - 1, torch.tensor([0.5, -0.5, 0.0])
    for rows in (5, 1):
        x = torch.randn(rows, 4)
        hidden = (x @ weight.T + bias).relu()
        total += hidden.sum(0)
        found = program(x, options={"scale": 2})
        torch.testing.assert_close(found, {"hidden": hidden * 2, "totals": (total, rows)})


def test_a_cut_or_changed_file_is_an_error_or_harmless(saved, tmp_path):
    (model, path), damaged, rng = saved, tmp_path / "damaged.fw", random.Random(0)
    content, inputs, refused = path.read_bytes(), sentences(2, 5), 0
    for length in (0, 3, 100, len(content) // 2, len(content) - 1):
        damaged.write_bytes(content[:length])
        with pytest.raises(fusewright.FusewrightError, match=r"damaged.fw is (not a Fusewright|corrupt or cut short)"):
            fusewright.load(damaged)
    for at in [*rng.sample(range(len(content)), 60), *rng.sample(range(len(content) - 400, len(content)), 60)]:
        damaged.write_bytes(content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :])
        try:
            assert_same(fusewright.load(damaged)(*inputs), model(*inputs))
        except fusewright.FusewrightError as error:
            assert "damaged.fw" in str(error)
            refused += 1
    assert refused >= 60


def test_foreign_newer_and_tampered_files(saved, tmp_path):
    path, bad = saved[1], tmp_path / "bad.fw"

    def refused(message, **options):
        with pytest.raises(fusewright.FusewrightError, match=message):
            fusewright.load(bad, **options)

    torch.save({}, bad)
    refused("not a Fusewright archive")
    rewritten(path, bad, {"version": 4, "weights": None})
    refused("format version 4.*upgrade")
    rewritten(path, bad, contents={"code/kernels.o": b""}, keeps_checksums=True)
    refused("code/kernels.o.*checksum")
    graph = members(path)["graph.json"]
    rewritten(path, bad, contents={"graph.json": graph.replace(b'{"op":"aten.amin.default"}', b'{"function":"eval"}')})
    refused("graph.json.*eval", recompile=True)
    rewritten(path, bad, contents={"graph.json": graph.replace(b"aten.amin.default", b"mine.amin.default")})
    refused("operator mine.amin.default; import whatever defines it", recompile=True)
    rewritten(path, bad, contents={"graph.json": graph.replace(b'"conditions":[', b'"conditions":["open(1)"')})
    refused("not arithmetic")
    with pytest.raises(FileNotFoundError):
        fusewright.load(tmp_path / "missing.fw")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, tmp_path, monkeypatch):
    program, path = fusewright.load(saved[1]), tmp_path / "model.fw"
    path.write_bytes(b"old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.fw"):
        program.save(path)
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]


def test_both_entry_points_use_the_disk_cache(tmp_path, monkeypatch):
    def counts():
        torch.compiler.reset()
        before, x = settled_stats(), torch.randn(5, 7)
        assert torch.equal(fusewright.compile(lambda x: x * 1.25, (x,))(x), x * 1.25)
        assert torch.equal(torch.compile(lambda x: x * 1.75, backend="fusewright")(x), x * 1.75)
        return [fusewright.stats()[key] - before[key] for key in ("kernels_compiled", "disk_cache_hits")]

    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    assert [counts(), counts()] == [[2, 0], [0, 2]]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert counts() == [2, 0]
