"""The seal by which `load` knows an archive as this user's own: a digest of its manifest, under a secret key.

The manifest has a checksum for every other member, and each is checked as it is read. So the seal covers them all.
"""

import contextlib
import hmac
import json
import os
import secrets
import stat
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusewright.support.errors import OptionError

KEY_VARIABLE = "FUSEWRIGHT_SEAL_KEY"
# Whoever has one sealed archive can try keys against it at leisure.
_SHORTEST_KEY = 16
_NEW_KEY_BYTES = 32
_MEMBER = "seal"
# A fleet may use its secret for other things too, whose digests must not pass for seals.
_PURPOSE = b"fusewright archive\n"


def sealed(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest with this user's seal. It gets none if there is no key and nowhere to keep a new one."""
    key = _find_key(may_create=True)
    return dict(manifest) if key is None else {**manifest, _MEMBER: _digest(key, manifest)}


def is_sealed(manifest: Mapping[str, Any]) -> bool:
    """Whether the manifest is just as someone with this user's key wrote it."""
    seal = manifest.get(_MEMBER)
    if not isinstance(seal, str) or not seal.isascii():
        return False
    key = _find_key(may_create=False)
    return key is not None and hmac.compare_digest(seal, _digest(key, manifest))


def _digest(key: bytes, manifest: Mapping[str, Any]) -> str:
    """The keyed digest of a manifest's values as they were parsed, which are what `load` goes on to use."""
    covered = {name: value for name, value in manifest.items() if name != _MEMBER}
    return hmac.new(key, _PURPOSE + json.dumps(covered, sort_keys=True).encode(), "sha256").hexdigest()


def key_file() -> Path | None:
    """Where the user's key is kept, or None for a user with no home. A cache would be cleared, or shared."""
    import platformdirs

    try:
        folder = platformdirs.user_state_path("fusewright", appauthor=False)
    except RuntimeError:
        return None
    return folder / "seal.key" if folder.is_absolute() else None


def _find_key(*, may_create: bool) -> bytes | None:
    if given := os.environ.get(KEY_VARIABLE, "").strip():
        if len(given) < _SHORTEST_KEY:
            raise OptionError(
                f"{KEY_VARIABLE} must be a secret of at least {_SHORTEST_KEY} characters, "
                "such as `openssl rand -hex 32` prints"
            )
        return os.fsencode(given)
    if (path := key_file()) is None:
        return None
    # Without a key an archive is only slower to load, so a home that cannot be used is no error.
    with contextlib.suppress(OSError):
        if may_create and not path.exists():
            _create_key(path)
        return _read_key(path)
    return None


def _create_key(path: Path) -> None:
    """The file appears whole and private. Of processes that race to make it, the first wins and all use its key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            print(secrets.token_hex(_NEW_KEY_BYTES), file=file, flush=True)
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            os.link(unfinished, path)
    finally:
        os.unlink(unfinished)


def _read_key(path: Path) -> bytes | None:
    # A pipe in the file's place must not block.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file:
        key = file.read().strip() if _is_private(os.fstat(file.fileno())) else b""
    if len(key) >= _SHORTEST_KEY:
        return key
    warnings.warn(
        f"{path} is not a key that only you can read and write, so no archive counts as sealed. "
        "Delete it, and the next save makes a new one",
        stacklevel=2,
    )
    return None


def _is_private(status: os.stat_result) -> bool:
    """Windows has no such permissions. There the user's own folder keeps others out."""
    if not stat.S_ISREG(status.st_mode):
        return False
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)
