"""What all tasks share. A task is a compiled model with the files that turn text, sound or pictures into its inputs.

    load_eager -> compile_parts -> Task(compiled) -> compare        from a hub name or a folder
                                   Task(compiled)                   from an archive

So a task is only ever made of what an archive holds, and what was checked is what is later loaded.
"""

import abc
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from torch import Tensor

from fusewright.generation.generator import Generator
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks.agreement import check_agreement
from fusewright.program.archive.consistency import expect
from fusewright.program.archive.container import json_bytes, parse_json
from fusewright.program.model import Model
from fusewright.serving.program import FilePath, Program, instance_of
from fusewright.support.options import Quantize

FACTS = "task.json"
Value = TypeVar("Value")
Compiled = TypeVar("Compiled", Program, Generator)


class Progress(Protocol):
    """Surrounds a long step. One that has progress bars of its own wants no spinner."""

    def __call__(self, description: str, *, spins: bool = True) -> contextlib.AbstractContextManager[None]: ...


def silently(description: str, *, spins: bool = True) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


class Options(NamedTuple):
    """As for `fusewright.compile`."""

    quantize: Quantize = None
    threads: int | None = None
    tune: bool = False


class Parts(NamedTuple):
    """What an archive holds of a task. `program/archive/model_files.py` has the names that a file may have."""

    compiled: Program | Generator
    files: Mapping[str, bytes]
    settings: Mapping[str, Any]  # plain JSON


def model_of(compiled: Program | Generator) -> Model:
    return instance_of(compiled._program if isinstance(compiled, Generator) else compiled).model


def stored_facts(compiled: Program | Generator) -> Any:
    """What `task.json` says, or None for a program that is no task."""
    content = model_of(compiled).files.get(FACTS)
    return None if content is None else parse_json(content)


class Task(abc.ABC, Generic[Compiled]):
    """A compiled model, with all that it takes to use it. Any number of threads may do so at once."""

    kind: ClassVar[str]  # as `--task` has it
    compiled_class: ClassVar[type]  # Program or Generator

    def __init__(self, compiled: Compiled) -> None:
        """A subclass reads its files and settings here, and checks them, since they may be a stranger's.

        Whatever it raises is reported as a fault of the archive. It should not import transformers, which is slow.
        """
        facts = stored_facts(compiled)
        self.compiled: Compiled = compiled
        self.files = model_of(compiled).files
        self.name = str(facts["name"])
        self.settings: Mapping[str, Any] = dict(facts["settings"])
        self.error: float | None = None  # how far from eager it was found to be, if it was compiled just now

    def setting(self, name: str, kind: type[Value]) -> Value:
        """One of the settings, which must be of this type."""
        value: Value = expect(self.settings[name], kind, name)
        return value

    @classmethod
    @abc.abstractmethod
    def load_eager(cls, source: Pretrained) -> Any:
        """Whatever `compile_parts` and `compare` need: the model and its tokenizer, say."""

    @classmethod
    @abc.abstractmethod
    def compile_parts(cls, eager: Any, options: Options) -> Parts: ...

    @abc.abstractmethod
    def compare(self, eager: Any) -> Iterable[tuple[Tensor, Tensor]]:
        """This task's results and eager's, on some real inputs: floats such as logits, before anything is chosen.

        Each pair is judged as a whole, by the rule in `agreement.py`.
        """

    @classmethod
    def compile(cls, source: Pretrained, options: Options, progress: Progress = silently) -> Self:
        """Compiles a pretrained model, and refuses the result unless it agrees with eager."""
        with progress(f"Loading {source.location} for {cls.kind}", spins=False):
            eager = cls.load_eager(source)
        with progress("Compiling", spins=not (options.quantize or options.tune)):
            compiled, files, settings = cls.compile_parts(eager, options)
            facts = {"task": cls.kind, "name": source.name, "settings": settings}
            model_of(compiled).files = {**files, FACTS: json_bytes(facts)}
        with progress("Checking against eager PyTorch"):
            task = cls(compiled)  # type: ignore[arg-type]
            task.error = check_agreement(task.compare(eager), options.quantize)
        return task

    def save(self, path: FilePath) -> None:
        """Writes an archive with the task's files, which `fusewright.load` or `Generator.load` opens too."""
        self.compiled.save(path)

    def close(self) -> None:
        """Ends any thread or process that the task has started, once its work is done."""
