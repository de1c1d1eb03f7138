import errno
import os
import random
import resource
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import platformdirs
import pytest

from fusewright.support import disk_cache
from fusewright.support.disk_cache import cached

BLOCK = 4096


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 64 * BLOCK)
    return tmp_path / "cache"


def is_hit(number, size=4000):
    key, content = str(number).encode(), random.Random(number).randbytes(size)
    result, from_disk = cached(key, lambda: content)
    assert result == content
    return from_disk


def entries(root):
    return sorted(root.glob("*.fwkernel"))


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("content", [b"", b"code"])
def test_the_second_use_comes_from_disk(content):
    assert cached(b"key", lambda: content) == (content, False)
    assert cached(b"key", pytest.fail) == (content, True)
    assert cached(b"other key", lambda: b"other") == (b"other", False)


def test_an_error_of_the_producer_is_the_callers(root):
    with pytest.raises(OSError, match="Input/output"):
        cached(b"key", failing(errno.EIO))
    assert not entries(root)


def test_the_folder_is_chosen_at_each_use(tmp_path, monkeypatch):
    assert not is_hit(0)
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", "")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, appauthor: tmp_path / "platform" / name)
    assert not is_hit(0)
    assert len(entries(tmp_path / "platform" / "fusewright")) == 1


def test_a_user_with_no_home_has_no_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FUSEWRIGHT_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, appauthor: type(tmp_path)("~/.cache"))
    assert not is_hit(0)
    assert not list(tmp_path.iterdir())


def test_files_are_private(root):
    is_hit(0)
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in root.iterdir()} == {0o600}


def test_another_users_entry_is_not_believed(root, monkeypatch):
    is_hit(0)
    if os.geteuid() == 0:
        os.chown(entries(root)[0], 12345, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert not is_hit(0)


def test_every_cut_and_changed_byte_is_noticed_and_repaired(root):
    is_hit(0, size=20)
    [entry] = entries(root)
    whole = entry.read_bytes()
    cut = [whole[:end] for end in range(len(whole))]
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*cut, *changed, whole + b"\0"]:
        entry.write_bytes(damaged)
        assert not is_hit(0, size=20)
        assert entry.read_bytes() == whole


def test_an_entry_under_another_name_is_a_miss(root):
    assert not is_hit(0) and not is_hit(1)
    first, second = entries(root)
    swapped = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(swapped)
    assert not is_hit(0) and not is_hit(1)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("../precious", path)])
def test_other_things_in_the_place_of_its_files(root, make):
    precious = root.parent / "precious"
    precious.write_text("kept")
    is_hit(0)
    for file in list(root.iterdir()):
        file.unlink()
        make(file)
    assert not any(is_hit(number) for number in range(80))
    assert is_hit(79)
    assert len(entries(root)) <= 64
    assert precious.read_text() == "kept"


@pytest.mark.parametrize("below", ["", "below"])
def test_the_path_is_a_file(root, below, monkeypatch):
    root.write_text("kept")
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(root / below))
    assert not is_hit(0) and not is_hit(0)
    assert root.read_text() == "kept"


def test_a_read_only_cache_still_serves(root, monkeypatch):
    is_hit(0)
    real_open, refuse = os.open, failing(errno.EROFS)
    writes = os.O_WRONLY | os.O_RDWR
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda path, flags, mode: refuse() if flags & writes else real_open(path, flags))
        patch.setattr(os, "utime", refuse)
        assert is_hit(0)
        assert not is_hit(1) and not is_hit(1)


def test_a_full_disk_leaves_nothing_behind(root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert not is_hit(0) and not is_hit(1, size=50_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(root.iterdir())


def test_the_size_is_bounded_and_what_is_used_stays(root):
    sizes = random.Random(0)
    is_hit(0)
    for number in range(1, 150):
        assert not is_hit(number, size=sizes.randrange(5 * BLOCK))
        assert is_hit(0)
        assert sum(file.stat().st_size for file in root.iterdir()) <= disk_cache.LIMIT_BYTES
    kept = entries(root)
    assert len(kept) > 10
    assert not is_hit(1000, size=disk_cache.LIMIT_BYTES)
    assert entries(root) == kept


def test_few_writes_list_the_folder(monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    for number in range(90):
        is_hit(number)
    assert len(listings) == 10


def test_a_sweep_removes_only_its_own(root):
    root.mkdir()
    name = "0" * 64
    foreign = [root / each for each in ("notes.txt", name, "model.fwkernel", f"{name}.fwkernel.bak", "a.tmp")]
    abandoned, in_progress = root / f"{name}.fwkernel.old.tmp", root / f"{name}.fwkernel.new.tmp"
    for file in [*foreign, abandoned]:
        file.write_bytes(bytes(BLOCK))
        os.utime(file, (0, 0))
    in_progress.touch()
    for number in range(100):
        is_hit(number)
    assert all(file.exists() for file in [*foreign, in_progress])
    assert not abandoned.exists()


def test_threads_race_with_eviction():
    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(is_hit, random.Random(0).choices(range(100), k=600))))


# Run by path, so that the workers need not import PyTorch.
WORKER = """
import random, runpy, sys
cached = runpy.run_path(sys.argv[1])["cached"]
cached.__globals__["LIMIT_BYTES"] = 64 * 4096
sys.stdin.read()
hits = 0
for number in random.Random(sys.argv[2]).choices(range(100), k=400):
    content = random.Random(number).randbytes(4000)
    result, from_disk = cached(str(number).encode(), lambda: content)
    assert result == content
    hits += from_disk
assert hits
"""


def test_processes_race_with_eviction(root):
    command = [sys.executable, "-c", WORKER, disk_cache.__file__]
    workers = [subprocess.Popen([*command, str(seed)], stdin=subprocess.PIPE) for seed in range(3)]
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(timeout=120) for worker in workers] == [0, 0, 0]
    assert not list(root.glob("*.tmp"))
    # A write that races with the last sweep may go uncounted.
    assert len(entries(root)) <= 64 + len(workers)
