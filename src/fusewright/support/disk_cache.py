"""Compiled code on disk, shared by processes. Whatever goes wrong here costs a compile and nothing else.

There are no locks: an entry appears by rename, whole, and a reader believes only one whose key and checksum match.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

LIMIT_BYTES = 512 << 20
_SPARE_FRACTION = 8  # A sweep leaves an eighth of the limit free, and the next comes when that has been written.
_BLOCK_BYTES = 4096  # Small files take whole blocks.
_ABANDONED_SECONDS = 3600
_MAGIC = b"fusewright kernel cache 1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size
_HEADER_BYTES = len(_MAGIC) + 2 * _DIGEST_BYTES
_TALLY = "fusewright.tally"
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.fwkernel(?P<unfinished>\.\w+\.tmp)?")
# A pipe in a file's place must not block, nor a link lead elsewhere. No platform has all of these.
_PLAIN_FILE = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)


def cached(key: bytes, produce: Callable[[], bytes]) -> tuple[bytes, bool]:
    """What `produce` returns, and whether it came from disk. `key` covers everything that the bytes depend on."""
    if (stored := find(key)) is not None:
        return stored, True
    content = produce()
    store(key, content)
    return content, False


def find(key: bytes) -> bytes | None:
    """The bytes stored under a key, or None if there are none that can be trusted."""
    if (root := folder()) is not None:
        key_digest = hashlib.sha256(key).digest()
        path = _path(root, key_digest)
        with contextlib.suppress(OSError):
            if (stored := _read(path, key_digest)) is not None:
                _mark_used(path)
                return stored
    return None


def store(key: bytes, content: bytes) -> None:
    if (root := folder()) is not None:
        key_digest = hashlib.sha256(key).digest()
        with contextlib.suppress(OSError):
            _store(_path(root, key_digest), _header(key_digest, content) + content)


def _path(root: Path, key_digest: bytes) -> Path:
    return root / f"{key_digest.hex()}.fwkernel"


def folder() -> Path | None:
    """Where entries go, or None for a user who has no home and names no other place."""
    if chosen := os.environ.get("FUSEWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    try:
        default = platformdirs.user_cache_path("fusewright", appauthor=False)
    except RuntimeError:
        return None
    return default if default.is_absolute() else None


def _header(key_digest: bytes, content: bytes) -> bytes:
    return _MAGIC + key_digest + hashlib.sha256(content).digest()


def _open_plain(path: str, flags: int) -> int:
    return os.open(path, flags | _PLAIN_FILE, 0o600)


def _read(path: Path, key_digest: bytes) -> bytes | None:
    with open(path, "rb", opener=_open_plain) as file:
        status = os.fstat(file.fileno())
        # An entry is code that this process will run, so another user's is not believed.
        trusted = not hasattr(os, "geteuid") or status.st_uid in (0, os.geteuid())
        if not trusted or not stat.S_ISREG(status.st_mode) or status.st_size > LIMIT_BYTES:
            return None
        header = file.read(_HEADER_BYTES)
        content = file.read()
    return content if header == _header(key_digest, content) else None


def _mark_used(path: Path) -> None:
    # The file system's own clock is too coarse to order entries, and many mounts keep no access times.
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _blocks(nbytes: int) -> int:
    return max(1, -(-nbytes // _BLOCK_BYTES))


def _store(path: Path, entry: bytes) -> None:
    spare = _blocks(LIMIT_BYTES) // _SPARE_FRACTION
    keep = _blocks(LIMIT_BYTES) - spare
    if _blocks(len(entry)) > keep:
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(unfinished, path)
    except BaseException:
        _remove(unfinished)
        raise
    _mark_used(path)
    if _sweep_is_due(path.parent / _TALLY, _blocks(len(entry)), spare):
        _sweep(path.parent, keep)


def _sweep_is_due(tally: Path, written: int, spare: int) -> bool:
    """Counts the blocks just written, and says whether those since the last sweep have used up the `spare`.

    The count is the length of a file, a byte per block, which all processes can add to at once.
    """
    try:
        with open(tally, "ab", buffering=0, opener=_open_plain) as file:
            file.write(b"." * written)
            if os.fstat(file.fileno()).st_size <= spare:
                return False
            file.truncate(0)
    except OSError:
        pass  # With no count, only a sweep can keep the bound.
    return True


def _sweep(root: Path, keep: int) -> None:
    """Removes all but the `keep` blocks used last, and what killed writers left."""
    entries = []
    with os.scandir(root) as listing:
        for file in listing:
            with contextlib.suppress(OSError):  # Another process may be sweeping too.
                if (name := _OWN_NAME.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                    status = file.stat(follow_symlinks=False)
                    if not name["unfinished"]:
                        entries.append((status.st_mtime_ns, _blocks(status.st_size), file.path))
                    elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        _remove(file.path)
    for _, blocks, path in sorted(entries, reverse=True):
        keep -= blocks
        if keep < 0:
            _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
