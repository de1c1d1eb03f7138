"""The outside of a `.fw` file: an uncompressed zip whose manifest gives a version and a checksum for each member."""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from fusewright.program import limits
from fusewright.program.archive import seal
from fusewright.program.archive.untrusted import NeedsTrustError
from fusewright.support.errors import ArchiveError

FORMAT = "fusewright"
VERSION = 3
GRAPH = "graph.json"
_MANIFEST = "manifest.json"
_ZIP_START = b"PK\x03\x04"
_LONGEST_CAUSE = 500
_READ_AHEAD = 2
# A string that never ends matches too, or else each quote in it would start another search to the end.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_CHANGES = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_NOT_BRACKETS = bytes(each for each in range(256) if each not in _DEPTH_CHANGES)


def json_bytes(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode()


def parse_json(content: bytes) -> Any:
    """The parser recurses in C, so depth is measured first."""
    limits.require(len(content), limits.JSON_BYTES, "the number of bytes of JSON")
    brackets = _STRING.sub(b"", content).translate(None, _NOT_BRACKETS)
    depths = itertools.accumulate(map(_DEPTH_CHANGES.__getitem__, brackets))
    limits.require(max(depths, default=0), limits.JSON_DEPTH, "the depth of nesting")
    return json.loads(content.decode())


def first_line(error: BaseException) -> str:
    kind = "" if isinstance(error, limits.LimitError) else f"{type(error).__name__}: "
    return f"{kind}{error}".partition("\n")[0][:_LONGEST_CAUSE]


def _pairing(checksums: Mapping[str, str]) -> str:
    """Machine code trusts the sizes and dtypes that it was made for, so it is tied to the graph that gave them."""
    paired = sorted(item for item in checksums.items() if item[0] == GRAPH or item[0].startswith("code/"))
    return hashlib.sha256(json_bytes(paired)).hexdigest()


def _check_threads(manifest: Mapping[str, Any]) -> None:
    if isinstance(threads := manifest["threads"], int):
        limits.require(threads, limits.THREADS, "the number of threads")


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Surrounds the checks that keep `save` from writing what `load` would not read."""
    try:
        yield
    except (ArchiveError, MemoryError):
        raise
    except Exception as error:
        raise ArchiveError(f"cannot save the program: an archive cannot hold it ({first_line(error)})") from error


class Writer:
    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped = zipped
        self._checksums = dict[str, str]()
        self.facts: dict[str, Any] = {}  # for the manifest

    def add(self, name: str, content: bytes) -> None:
        # With no date, equal programs give equal files.
        self._zipped.writestr(zipfile.ZipInfo(name), content)
        self._checksums[name] = hashlib.sha256(content).hexdigest()

    def add_json(self, name: str, data: object) -> None:
        with refusing():
            content = json_bytes(data)
            parse_json(content)
        self.add(name, content)

    def finish(self, facts: dict[str, Any], *, seals: bool) -> None:
        with refusing():
            _check_threads(facts)
        checks = {"sha256": self._checksums, "pairing": _pairing(self._checksums)}
        manifest = {"format": FORMAT, "version": VERSION, **self.facts, **facts, **checks}
        self.add_json(_MANIFEST, seal.sealed(manifest) if seals else manifest)


class Reader:
    def __init__(self, file: IO[bytes], label: str) -> None:
        self.label = label
        if file.read(len(_ZIP_START)) != _ZIP_START:
            raise ArchiveError(f"{label} is not a Fusewright archive" + ("" if file.tell() else ": it is empty"))
        with self.decoding("its table of contents"):
            self._zipped = zipfile.ZipFile(file)
            # Members that are compressed, or that overlap, could make a small file fill any memory.
            most = limits.UNPACKED_FACTOR * file.seek(0, os.SEEK_END) + limits.UNPACKED_SLACK_BYTES
            self.unpacked_bytes = sum(each.file_size for each in self._zipped.infolist())
            limits.require(self.unpacked_bytes, most, "its unpacked size in bytes")
        names = self._zipped.namelist()
        if _MANIFEST not in names and GRAPH not in names:
            is_exported = any(name.endswith("archive_format") for name in names)
            advice = "; it comes from torch.export, and `fusewright compile` makes one from it" if is_exported else ""
            raise ArchiveError(f"{label} is not a Fusewright archive{advice}")
        with self.decoding(_MANIFEST):
            self.manifest = parse_json(self._member(_MANIFEST))
            if not isinstance(self.manifest, dict) or self.manifest.get("format") != FORMAT:
                raise ArchiveError(f"{label} is not a Fusewright archive")
            if (version := self.manifest["version"]) > VERSION:
                raise ArchiveError(
                    f"{label} has format version {version}, which is newer than this Fusewright can read "
                    f"(up to {VERSION}); upgrade Fusewright"
                )
            if version not in range(1, VERSION + 1):
                raise ValueError(f"there is no format version {version}")
            _check_threads(self.manifest)
            # Even an archive that is trusted may have been edited since its code was made.
            is_paired = self.manifest.get("pairing") == _pairing(self.manifest["sha256"])
            self.code_tag = self.manifest["code"] if is_paired else None

    @contextlib.contextmanager
    def decoding(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ArchiveError, MemoryError):
            raise
        except limits.LimitError as error:
            raise ArchiveError(f"{self.label} is past the limits of an archive: in {what}, {error}") from error
        except NeedsTrustError as error:
            raise ArchiveError(
                f"{self.label} {error}, which only a trusted archive may. If you would run its author's code, "
                "load it with trust=True or --trust"
            ) from None
        except Exception as error:
            cause = first_line(error)
            raise ArchiveError(f"{self.label} is corrupt or cut short: cannot read {what} ({cause})") from error

    def _member(self, name: str) -> bytes:
        member = self._zipped.getinfo(name)
        if member.flag_bits & 1:
            raise ValueError("it is encrypted")
        # Only of these does `zipfile` unpack no more than it is asked for.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed by a method other than deflate")
        with self._zipped.open(member) as file:
            return file.read(member.file_size)

    def size_of(self, name: str) -> int:
        return self._zipped.getinfo(name).file_size

    def read(self, name: str) -> bytes:
        with self.decoding(name):
            content = self._member(name)
            if hashlib.sha256(content).hexdigest() != self.manifest["sha256"][name]:
                raise ValueError("its checksum does not match")
        return content

    def read_each(self, names: Sequence[str]) -> Iterator[bytes]:
        """The next few are read and checked on other threads meanwhile, which is most of the work."""
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            ahead = collections.deque(pool.submit(self.read, name) for name in names[:_READ_AHEAD])
            for name in names[_READ_AHEAD:]:
                ahead[0].result()
                ahead.append(pool.submit(self.read, name))
                yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def read_json(self, name: str) -> Any:
        with self.decoding(name):
            return parse_json(self.read(name))
