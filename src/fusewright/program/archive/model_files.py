"""The files that go with a model, such as its tokenizer. Their names are fixed, since `build` writes them to disk."""

from collections.abc import Mapping

from fusewright.program import limits
from fusewright.program.archive.container import Reader, Writer, refusing

# The most bytes of each.
MOST_BYTES = {
    "task.json": 16 << 20,
    "tokenizer.json": 128 << 20,
    "tokenizer_config.json": 16 << 20,
    "chat_template.jinja": 1 << 20,
    "preprocessor_config.json": 16 << 20,
}
_FOLDER = "files/"


def write_files(writer: Writer, files: Mapping[str, bytes]) -> None:
    for name, content in sorted(files.items()):
        with refusing():
            _check(name, len(content))
        writer.add(_FOLDER + name, content)


def read_files(reader: Reader) -> dict[str, bytes]:
    with reader.decoding("its files"):
        names = [each.removeprefix(_FOLDER) for each in reader.manifest["sha256"] if each.startswith(_FOLDER)]
        for name in names:
            _check(name, reader.size_of(_FOLDER + name))
    return {name: reader.read(_FOLDER + name) for name in names}


def _check(name: str, nbytes: int) -> None:
    if name not in MOST_BYTES:
        raise ValueError(f"{name!r} is none of {', '.join(MOST_BYTES)}")
    limits.require(nbytes, MOST_BYTES[name], f"the number of bytes of {name}")
