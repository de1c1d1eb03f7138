"""The public face of text generation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fusewright.generation import migration, stored
from fusewright.generation.building import language_model_of
from fusewright.generation.engine.compiled import engine_of
from fusewright.generation.engine.engine import Engine
from fusewright.generation.search.call import prepare
from fusewright.report.report import Report
from fusewright.serving import files as archive
from fusewright.serving.instance import Instance, Lock
from fusewright.serving.library import build_library
from fusewright.serving.program import FilePath, Program, check_threads, compile, instance_of, program_in, rewritten
from fusewright.serving.state_dict import IncompatibleKeys
from fusewright.support.errors import ArchiveError, FusewrightError, OptionError
from fusewright.support.options import Quantize, check_quantize

_FACTS = "generation.json"
_OLDEST_TRANSFORMERS = 5


def holds_generator(path: FilePath) -> bool:
    with archive.opened(path) as reader:
        return archive.attachment(reader, _FACTS) is not None


class _Current(NamedTuple):
    """One set of weights, and the engine whose cache came from it."""

    program: Program
    engine: Engine

    @classmethod
    def of(cls, program: Program, facts: Mapping[str, Any]) -> "_Current":
        return cls(program, engine_of(instance_of(program), facts))


def recompiled(generator: "Generator", **options: Any) -> "Generator":
    """A Generator whose step has gone through `fusewright.compile` again, with these options."""
    return Generator(compile(generator._program, **options), generator._facts)


def facts_in(generator: "Generator") -> Mapping[str, Any]:
    """What a search needs to know of a Generator's model."""
    return generator._facts


def engine_in(generator: "Generator") -> Engine:
    """The engine that runs a Generator's searches, for one that `generate` does not have."""
    return generator._current.engine


class Generator:
    """A language model, compiled for generating text. `Generator.compile` and `Generator.load` make one.

    Threads that generate at once share one running batch, and a cache that also keeps the latest conversations.
    """

    def __init__(self, program: Program, facts: Mapping[str, Any]) -> None:
        if migration.is_old(facts):  # from a pickle
            program = rewritten(program, migration.migrated_model)
            facts = migration.migrated_facts(facts, instance_of(program).model)
        self._current = _Current.of(program, facts)
        self._facts = facts
        self._loading = Lock()

    @property
    def _program(self) -> Program:
        return self._current.program

    @property
    def _instance(self) -> Instance:
        return instance_of(self._program)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Replaces the weights, as a Program does, and forgets the conversations that were read with the old ones.

        A `generate` that has begun ends on the old weights.
        """
        with self._loading.held:
            program = self._program.clone()
            keys = program.load_state_dict(state_dict, strict)
            self._current = _Current.of(program, self._facts)
        return keys

    @classmethod
    def compile(
        cls,
        model: Any,
        max_length: int = 2048,
        batch_size: int = 1,
        quantize: Quantize = None,
        *,
        threads: int | None = None,
        cache_bytes: int | None = None,
    ) -> "Generator":
        """Compiles a model of transformers that generates text, with a snapshot of its weights and generation config.

        A call may have up to `batch_size` rows, of up to `max_length` tokens with the prompt. All calls share a cache
        of `cache_bytes`. `quantize` and `threads` are as for `fusewright.compile`.
        """
        limits = {"max_length": max_length, "batch_size": batch_size, "cache_bytes": cache_bytes}
        for name, count in limits.items():
            if (type(count) is not int or count < 1) and (name, count) != ("cache_bytes", None):
                raise OptionError(f"{name} must be a positive integer, not {count!r}")
        check_threads(threads)
        check_quantize(quantize)
        _check_transformers()
        from fusewright.generation.tracing.compiling import compile_step  # which imports transformers

        return cls(*compile_step(model, limits, quantize, threads))

    def save(self, path: FilePath) -> None:
        """Writes an archive, which holds no conversation."""
        instance = self._instance
        archive.save(path, instance.executables, instance.threads, {_FACTS: self._facts})

    def build(self, out: FilePath, target: str | None = None, name: str = "model", **settings: Any) -> None:
        """Writes a library as a Program does, with a C function that generates. `settings` replace the config's."""
        build_library(self._instance, out, target, name, language_model_of(self._facts, settings))

    @classmethod
    def load(
        cls, path: FilePath, recompile: bool = False, *, threads: int | None = None, trust: bool = False
    ) -> "Generator":
        """Loads what `save` wrote, without transformers. The arguments are as for `fusewright.load`."""
        with archive.opened(path) as reader:
            if (facts := archive.attachment(reader, _FACTS)) is None:
                raise ArchiveError(f"{path} holds a Program and no Generator; open it with fusewright.load")
            with reader.decoding(_FACTS):
                stored.check_facts(facts)
            is_old = migration.is_old(facts)
            program = program_in(reader, recompile, threads, trust, migration.migrated_model if is_old else None)
            if is_old:
                facts = migration.migrated_facts(facts, instance_of(program).model)
            with reader.decoding(_FACTS):
                stored.check_step(instance_of(program), facts)
        return cls(program, facts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._program, self._facts)

    @property
    def max_length(self) -> int:
        """The most tokens in a row, prompt included. It is less than was asked for if the model has fewer positions."""
        return int(self._facts["max_length"])

    @property
    def batch_size(self) -> int:
        return int(self._facts["batch_size"])

    @property
    def report(self) -> Report:
        """The report of the step that reads a prompt."""
        return self._program.report

    def generate(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **arguments: Any) -> Any:
        """Does what `generate` does in transformers. An argument that is not supported is an error that names it."""
        call = prepare(self._facts, input_ids, attention_mask, arguments)
        return self._current.engine.run(call.search, call.streamer, runs_user_code=call.runs_user_code)


def _check_transformers() -> None:
    from transformers import __version__ as version

    if int(version.partition(".")[0]) < _OLDEST_TRANSFORMERS:
        raise FusewrightError(
            f"Generator.compile needs transformers {_OLDEST_TRANSFORMERS} or later, but this is transformers "
            f"{version}; upgrade it with `pip install --upgrade transformers`"
        )
