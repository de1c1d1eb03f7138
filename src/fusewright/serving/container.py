"""The outside of a `.fw` file: an uncompressed zip whose manifest gives a version and a checksum for each member."""

import contextlib
import hashlib
import json
import os
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fusewright.errors import ArchiveError

FORMAT, VERSION = "fusewright", 1
_MANIFEST = "manifest.json"
_ZIP_START = b"PK\x03\x04"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole, or else leaves no trace."""
    path = Path(os.path.realpath(path))
    unfinished = path.with_name(f".{path.name[:100]}.{secrets.token_hex(6)}.tmp")
    try:
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            unfinished.chmod(path.stat().st_mode)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class Writer:
    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped, self._checksums = zipped, dict[str, str]()
        self.facts: dict[str, Any] = {}  # for the manifest

    def add(self, name: str, content: bytes) -> None:
        # With no date, equal programs give equal files.
        self._zipped.writestr(zipfile.ZipInfo(name), content)
        self._checksums[name] = hashlib.sha256(content).hexdigest()

    def add_json(self, name: str, data: object) -> None:
        self.add(name, json.dumps(data, separators=(",", ":"), allow_nan=False).encode())

    def finish(self, facts: dict[str, Any]) -> None:
        self.add_json(
            _MANIFEST, {"format": FORMAT, "version": VERSION, **self.facts, **facts, "sha256": self._checksums}
        )


class Reader:
    def __init__(self, file: IO[bytes], label: str) -> None:
        self._label = label
        if file.read(len(_ZIP_START)) != _ZIP_START:
            raise ArchiveError(f"{label} is not a Fusewright archive" + ("" if file.tell() else ": it is empty"))
        with self.decoding("its table of contents"):
            self._zipped = zipfile.ZipFile(file)
        names = self._zipped.namelist()
        if _MANIFEST not in names and not any(name == "graph.json" for name in names):
            is_exported = any(name.endswith("archive_format") for name in names)
            advice = "; it comes from torch.export, and `fusewright compile` makes one from it" if is_exported else ""
            raise ArchiveError(f"{label} is not a Fusewright archive{advice}")
        with self.decoding(_MANIFEST):
            self.manifest = json.loads(self._member(_MANIFEST))
            if not isinstance(self.manifest, dict) or self.manifest.get("format") != FORMAT:
                raise ArchiveError(f"{label} is not a Fusewright archive")
            if (version := self.manifest["version"]) > VERSION:
                raise ArchiveError(
                    f"{label} has format version {version}, which is newer than this Fusewright can read "
                    f"(up to {VERSION}); upgrade Fusewright"
                )
            if version != VERSION:
                raise ValueError(f"there is no format version {version}")

    @contextlib.contextmanager
    def decoding(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ArchiveError, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise ArchiveError(f"{self._label} is corrupt or cut short: cannot read {what} ({cause})") from error

    def _member(self, name: str) -> bytes:
        if self._zipped.getinfo(name).flag_bits & 1:
            raise ValueError("it is encrypted")
        return self._zipped.read(name)

    def read(self, name: str) -> bytes:
        with self.decoding(name):
            content = self._member(name)
            if hashlib.sha256(content).hexdigest() != self.manifest["sha256"][name]:
                raise ValueError("its checksum does not match")
        return content

    def read_json(self, name: str) -> Any:
        with self.decoding(name):
            return json.loads(self.read(name))
