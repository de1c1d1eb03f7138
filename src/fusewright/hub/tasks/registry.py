"""The tasks by name, and the function that opens a hub name, a folder or an archive as one."""

import importlib
import os
from pathlib import Path
from typing import Any

from fusewright.generation.generator import Generator, holds_generator, recompiled
from fusewright.hub.extras import MissingExtraError
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks.inferring import infer_kind
from fusewright.hub.tasks.task import FACTS, Options, Progress, Task, silently, stored_facts
from fusewright.program.archive.container import first_line
from fusewright.serving import program
from fusewright.serving.program import FilePath, Program
from fusewright.support.errors import ArchiveError, OptionError
from fusewright.support.options import Quantize, check_quantize

# Each task's module and class. Only the one that is used is imported.
KINDS = {
    "text-generation": ("text_generation", "TextGeneration"),
    "seq2seq": ("seq2seq", "Seq2Seq"),
    "speech-to-text": ("speech", "Speech"),
    "embedding": ("embedding", "Embedding"),
    "reranking": ("reranking", "Reranking"),
    "text-classification": ("classification", "TextClassification"),
    "token-classification": ("tagging", "TokenClassification"),
    "image-classification": ("images", "ImageClassification"),
}
_FILE_SUFFIXES = (".fw", ".pt2")


def load(
    source: FilePath,
    task: str | None = None,
    *,
    quantize: Quantize = None,
    threads: int | None = None,
    trust: bool = False,
    progress: Progress = silently,
) -> Any:
    """The task in an archive, or that of a model on the hub or in a folder, which is compiled and checked.

    `task` is inferred unless it is given. `quantize` and `threads` are as for `fusewright.compile`, and `trust` is as
    for `fusewright.load`: it never lets a pretrained model's code run. `progress` surrounds each long step.
    """
    check_quantize(quantize)
    program.check_threads(threads)
    if task is not None:
        check_kind(task)
    if not is_file(source):
        return compile_task(Pretrained(source), task, Options(quantize, threads), progress)
    with progress(f"Loading {source}"):
        compiled = load_either(source, threads=threads, trust=trust)
        found = task_in(compiled, source, task)
    if quantize is None:
        return found
    found.close()
    with progress("Compiling", spins=False):
        return task_in(compile_either(compiled, quantize=quantize), source)


def is_file(source: FilePath) -> bool:
    """Whether this is meant as a file, and not as a folder or a hub name. Then it is never looked for on the hub."""
    path = Path(source)
    if path.exists():
        return not path.is_dir()
    text = os.fspath(source)
    return path.suffix in _FILE_SUFFIXES or path.is_absolute() or text.startswith((".", "~")) or len(path.parts) > 2


def compile_task(source: Pretrained, kind: str | None, options: Options, progress: Progress) -> Task[Any]:
    if kind is None:
        with progress(f"Reading {source.location}", spins=False):
            kind = infer_kind(source)
    return task_class(kind).compile(source, options, progress)


def check_kind(kind: object) -> None:
    if not isinstance(kind, str) or kind not in KINDS:
        raise OptionError(f"unknown task {kind!r}; the known ones are {', '.join(KINDS)}")


def task_class(kind: str) -> type[Task[Any]]:
    check_kind(kind)
    module, name = KINDS[kind]
    found: type[Task[Any]] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return found


def load_either(
    path: FilePath, recompile: bool = False, *, threads: int | None = None, trust: bool = False
) -> Program | Generator:
    """The Program or the Generator that an archive holds."""
    return (Generator.load if holds_generator(path) else program.load)(path, recompile, threads=threads, trust=trust)


def compile_either(source: Any, **options: Any) -> Program | Generator:
    """Compiles what `fusewright.compile` takes, or a Generator."""
    return recompiled(source, **options) if isinstance(source, Generator) else program.compile(source, **options)


def task_in(compiled: Program | Generator, path: FilePath, kind: str | None = None) -> Task[Any]:
    """The task of what was loaded from `path`, which must be `kind` if that is given."""
    try:
        if (facts := stored_facts(compiled)) is None:
            raise ArchiveError(
                f"{path} holds a model with no task or tokenizer; "
                "make one that has them with `fusewright compile NAME_OR_FOLDER`"
            )
        found = task_class(facts["task"])
        if kind not in (None, found.kind):
            raise ArchiveError(f"{path} was compiled for {found.kind}, not for {kind}")
        if not isinstance(compiled, found.compiled_class):
            raise ValueError(f"{found.kind} takes a {found.compiled_class.__name__}")
        return found(compiled)
    except (MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `tokenizers` panics on some files, which is no Exception
        if isinstance(error, ArchiveError | MissingExtraError):
            raise
        raise ArchiveError(f"{path} has a {FACTS} or other files that do not fit ({first_line(error)})") from error
