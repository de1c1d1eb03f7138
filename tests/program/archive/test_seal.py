"""Stored code runs only for the user who sealed it, or for one who says to trust it."""

import hashlib
import json
import os
import pickle
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from edited_archives import members, rewritten
from helpers import settled_stats
from torch import nn

import fusewright
from fusewright.program.archive import container, seal
from fusewright.serving import files as archive

X = torch.arange(4.0)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.shift = factor, nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.factor + self.shift


@pytest.fixture(scope="module")
def program():
    return fusewright.compile(Scaled(2.0), (X,))


@pytest.fixture
def become(monkeypatch, tmp_path):
    """Makes this process a user who has a home of that name, and no key from the environment."""
    monkeypatch.delenv(seal.KEY_VARIABLE, raising=False)
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)

    def become(name):
        monkeypatch.setenv("HOME", str(tmp_path / name))
        assert seal.key_file().is_relative_to(tmp_path / name)

    become("first")
    return become


@pytest.fixture
def uses_stored_code(monkeypatch):
    builds, build = [], archive.build
    monkeypatch.setattr(archive, "build", lambda *args: builds.append(None) or build(*args))

    def uses_stored_code(path, **options):
        builds.clear()
        assert torch.equal(fusewright.load(path, **options)(X), X * 2 + 1)
        return not builds

    return uses_stored_code


def test_only_the_user_who_saved_it_runs_its_code(program, become, uses_stored_code, tmp_path):
    program.save(path := tmp_path / "model.fw")
    assert uses_stored_code(path) and not uses_stored_code(path, recompile=True)
    become("second")
    assert not uses_stored_code(path)
    assert not (tmp_path / "second").exists(), "loading makes no key"
    program.save(tmp_path / "own.fw")
    assert not uses_stored_code(path)
    assert uses_stored_code(path, trust=True) and not uses_stored_code(path, trust=True, recompile=True)
    with pytest.raises(fusewright.FusewrightError, match="trust takes True or False"):
        fusewright.load(path, trust="false")


def test_someone_elses_archive_is_compiled_through_the_disk_cache(become, tmp_path):
    fusewright.compile(Scaled(2.75), (X,)).save(path := tmp_path / "model.fw")
    become("second")
    before = settled_stats()
    assert torch.equal(fusewright.load(path)(X), X * 2.75 + 1)
    assert [fusewright.stats()[key] - before[key] for key in ("kernels_compiled", "disk_cache_hits")] == [0, 1]


def test_swapped_code_with_every_public_digest_right_runs_only_with_trust(program, become, tmp_path):
    program.save(path := tmp_path / "double.fw")
    fusewright.compile(Scaled(3.0), (X,)).save(other := tmp_path / "triple.fw")
    code = {name: content for name, content in members(other).items() if name.startswith("code/")}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in (members(path) | code).items()}
    rewritten(path, path, {"pairing": container._pairing(checksums)}, code)
    assert torch.equal(fusewright.load(path)(X), X * 2 + 1)
    assert torch.equal(fusewright.load(path, trust=True)(X), X * 3 + 1)


def test_even_trust_runs_no_code_for_a_graph_that_was_edited(program, become, tmp_path):
    program.save(path := tmp_path / "model.fw")
    rewritten(path, path, contents={"graph.json": members(path)["graph.json"].replace(b"2.0", b"5.0")})
    assert torch.equal(fusewright.load(path, trust=True)(X), X * 5 + 1)


def test_the_seal_covers_every_entry_of_the_manifest_and_every_member(program, become, tmp_path):
    program.save(path := tmp_path / "model.fw")
    manifest = json.loads(members(path)["manifest.json"])
    assert seal.is_sealed(manifest) and manifest["sha256"].keys() == members(path).keys() - {"manifest.json"}
    changed = [manifest | {name: odd} for name in (*manifest, "new") for odd in (7, "é", [None])]
    changed += [{key: value for key, value in manifest.items() if key != name} for name in manifest]
    changed += [manifest | {"sha256": manifest["sha256"] | {name: "0" * 64}} for name in manifest["sha256"]]
    assert not any(map(seal.is_sealed, changed))
    # A member cannot change under a manifest that stays, nor hide behind a twin of the same name.
    weights = "weights/0000.safetensors", safetensors.torch.save({"shift": torch.zeros(4)})
    with zipfile.ZipFile(path, "a") as zipped, pytest.warns(UserWarning, match="Duplicate name"):
        zipped.writestr(*weights)
    with pytest.raises(fusewright.FusewrightError, match="checksum"):
        fusewright.load(path)


def test_a_variable_gives_a_fleet_one_key(program, become, uses_stored_code, tmp_path, monkeypatch):
    monkeypatch.setenv(seal.KEY_VARIABLE, secret := "the secret of one fleet")
    program.save(path := tmp_path / "model.fw")
    become("second")
    assert uses_stored_code(path) and secret.encode() not in path.read_bytes()
    assert os.listdir(tmp_path) == ["model.fw"]
    for other in ("the secret of another fleet", ""):
        monkeypatch.setenv(seal.KEY_VARIABLE, other)
        assert not uses_stored_code(path)
    monkeypatch.setenv(seal.KEY_VARIABLE, "guessable")
    with pytest.raises(fusewright.FusewrightError, match="at least 16 characters"):
        program.save(path)


def test_those_who_race_to_make_the_key_get_one_private_key(become):
    old_mask = os.umask(0)
    try:
        with ThreadPoolExecutor(8) as pool:
            seals = {each["seal"] for each in pool.map(seal.sealed, [{}] * 32)}
    finally:
        os.umask(old_mask)
    key = seal.key_file()
    assert (len(seals), os.listdir(key.parent)) == (1, [key.name])
    assert [stat.S_IMODE(each.stat().st_mode) for each in (key, key.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("spoil", [lambda key: key.chmod(0o644), lambda key: key.write_text("")], ids=["open", "empty"])
def test_a_key_that_is_no_secret_seals_nothing(program, become, uses_stored_code, tmp_path, spoil):
    program.save(path := tmp_path / "model.fw")
    spoil(seal.key_file())
    with pytest.warns(UserWarning, match="only you can read"):
        assert not uses_stored_code(path)
    with pytest.warns(UserWarning, match="only you can read"):
        program.save(path)
    assert "seal" not in json.loads(members(path)["manifest.json"])


def test_a_home_that_cannot_be_written_breaks_neither_save_nor_load(program, become, uses_stored_code, tmp_path):
    (tmp_path / "first").touch()  # permissions would not stop root
    program.save(path := tmp_path / "model.fw")
    assert not uses_stored_code(path) and uses_stored_code(path, trust=True)


def test_a_pickle_keeps_its_code_and_needs_no_key(program, become, monkeypatch, tmp_path):
    content = pickle.dumps(program)
    become("second")
    monkeypatch.delattr(archive, "build")
    assert torch.equal(pickle.loads(content)(X), X * 2 + 1)
    assert os.listdir(tmp_path) == []


def test_saving_someone_elses_archive_again_stores_code_of_ones_own(program, become, uses_stored_code, tmp_path):
    program.save(path := tmp_path / "model.fw")
    become("second")
    fusewright.load(path).save(path)
    assert uses_stored_code(path)
