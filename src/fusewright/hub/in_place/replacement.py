"""What stands in for a method of a model: it answers from compiled code where that is right, and otherwise in eager."""

import contextlib
import contextvars
import copy
import functools
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, Self, TypeVar

import torch

from fusewright.capture.export.failures import first_line_of
from fusewright.hub.in_place import turns
from fusewright.hub.in_place.snapshot import Snapshot, StandIn, is_of_library
from fusewright.serving.instance import Lock
from fusewright.support import torch_private
from fusewright.support.errors import FusewrightError, OptionError, WeightError
from fusewright.support.options import Quantize

# Each kind of call keeps a copy of the weights.
MOST_KINDS = 8
# A model that changes itself in each call would otherwise be compiled in each.
MOST_CHANGES = 8
_MOST_WARNINGS = 32

Code = TypeVar("Code")
Arguments = dict[str, Any]

_log = logging.getLogger("fusewright.hub")
_eager_model: contextvars.ContextVar[Any] = contextvars.ContextVar("eager_model", default=None)


class NotCompiledError(FusewrightError):
    """Eager must answer this call. The message says why."""


class Replacement(StandIn):
    """An attribute of one model, which hides a method of its class. To `inspect`, it is that method."""

    def __init__(self, model: Any, name: str, previous: Callable[..., Any] | None, *options: Any) -> None:
        """`previous` is the attribute that was there. `model` may be empty as yet, if it is being unpickled."""
        self.model = model
        self.name = name
        self.previous = previous
        self._options = options

    @classmethod
    def put_in(cls, model: Any, name: str, *options: Any) -> Self:
        replacement = cls(model, name, vars(model).get(name), *options)
        setattr(model, name, replacement)
        return replacement

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        own: Callable[..., Any] = self.previous or getattr(type(self.model), self.name).__get__(self.model)
        return own

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.__wrapped__).parameters)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__annotations__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has weights of its own, so it compiles for itself."""
        return type(self), (self.model, self.name, self.previous, *self._options)


def restore(root: torch.nn.Module) -> None:
    """Gives a model, and each model in it, its own methods back."""
    for module in root.modules():
        for name, each in list(vars(module).items()):
            if isinstance(each, Replacement):
                delattr(module, name)
                if each.previous is not None:
                    setattr(module, name, each.previous)


@contextlib.contextmanager
def wholly_in_eager(model: Any) -> Iterator[None]:
    """On this thread, all methods of the model are its own."""
    token = _eager_model.set(model)
    try:
        yield
    finally:
        _eager_model.reset(token)


class CompiledMethod(Replacement, Generic[Code]):
    """Keeps the code for each kind of call, in step with the model."""

    def __init__(self, model: Any, name: str, previous: Callable[..., Any] | None, quantize: Quantize) -> None:
        super().__init__(model, name, previous, quantize)
        self.quantize = quantize
        self.code: dict[Hashable, Code] = {}
        self._failures: dict[Hashable, str] = {}
        self._latest: Snapshot | None = None
        self._basis: Snapshot | None = None  # what the code was made from
        self._changes = 0
        self._warned: set[str] = set()
        self._lock = Lock()

    def compile_ahead(self) -> None:
        """Compiles for the likeliest call, if one can be made up."""
        raise NotImplementedError

    def _answer(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """The result from compiled code. Raises NotCompiledError before it has had any effect, or not at all."""
        raise NotImplementedError

    def _load_weights(self, code: Code) -> None:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or turns.is_watched() or _eager_model.get() is self.model:
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._answer(args, kwargs)
        except NotCompiledError as error:
            reason = str(error)
        with turns.eager_turn() as is_outermost:
            result = self._in_eager(args, kwargs)
        # Only now, since a call that eager refuses too needs no more than eager's error.
        if is_outermost:
            self.report(reason)
        return result

    def _in_eager(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def by_name(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        names = (name for name, each in self.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            raise NotCompiledError("its positional arguments have no names")
        return arguments

    def report(self, reason: str) -> None:
        """Logs each call that eager answers, and warns of the first for each reason."""
        message = f"{type(self.model).__name__}.{self.name} runs without Fusewright, because {reason}"
        _log.info("%s", message)
        if reason not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(reason)
            warnings.warn(message, stacklevel=_level_of_caller())

    def snapshot(self) -> Snapshot:
        """The model as it is now."""
        latest = self._latest
        if latest is None or not latest.is_current():
            latest = self._latest = Snapshot(self.model)
        return latest

    def catch_up(self, latest: Snapshot | None = None) -> None:
        """Makes the code fit the model, as it is now or as it just was. Raises if no code can stand in for that."""
        latest = latest or self.snapshot()
        if latest.is_training:
            raise NotCompiledError("it is in training mode; call eval()")
        _check_hooks(latest)
        if latest is not self._basis:
            with self._lock.held:
                self._follow(self.snapshot())

    def _follow(self, latest: Snapshot) -> None:
        basis = self._basis or latest
        if latest.structure != basis.structure:
            self._changes += bool(self.code or self._failures)
            self.code.clear()
            self._failures.clear()
        elif latest.weights != basis.weights:
            for kind, code in list(self.code.items()):
                try:
                    self._load_weights(code)
                except FusewrightError:  # such as hooks that change a state dict
                    self.code.pop(kind, None)
        self._basis = latest

    def compile(self, kind: Hashable, make: Callable[[Any], Code], is_enough: Callable[[Code], bool]) -> Code:
        """The code for a kind of call, which `make` compiles from a twin of the model unless there is enough."""
        self._check_worth_trying(kind)
        with turns.compiling_turn() as is_alone, self._lock.held:
            if not is_alone:
                raise NotCompiledError("it cannot be compiled until another thread's eager call has ended")
            _check_hooks(self.snapshot())
            self._follow(self.snapshot())
            if (code := self.code.get(kind)) is not None and is_enough(code):
                return code  # another thread's
            self._check_worth_trying(kind)
            try:
                with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
                    code = make(self._twin())
            except (NotCompiledError, OptionError, WeightError):
                raise
            except Exception as error:
                _log.debug("compiling failed", exc_info=True)
                self._failures[kind] = f"compiling it failed: {first_line_of(error)}"
                raise NotCompiledError(self._failures[kind]) from error
            self.code[kind] = code
            return code

    def _check_worth_trying(self, kind: Hashable) -> None:
        if (failure := self._failures.get(kind)) is not None:
            raise NotCompiledError(failure)
        if self._changes > MOST_CHANGES:
            raise NotCompiledError(f"the model has changed more than {MOST_CHANGES} times; call optimize again")
        if kind not in self.code and len(self.code) + len(self._failures) >= MOST_KINDS:
            raise NotCompiledError(f"it has already been compiled for {MOST_KINDS} other kinds of call")

    def _twin(self) -> Any:
        """A copy of the model for inference, with the same weights. Tracing alters it, so the user's is left alone."""
        shared = {id(each): each for each in self.snapshot().tensors}
        twin, previous = copy.deepcopy((self.model, self.previous), shared)
        restore(twin)
        # Whatever has since been put round this method runs round the compiled code, and must not be in it as well.
        vars(twin).pop(self.name, None)
        if previous is not None:
            setattr(twin, self.name, previous)
        return twin.eval()


def _check_hooks(snapshot: Snapshot) -> None:
    if snapshot.hooked is not None:
        raise NotCompiledError(f"a {type(snapshot.hooked).__name__} in it has a forward hook")
    if torch_private.has_global_hooks():
        raise NotCompiledError("a global forward hook is registered")


def _level_of_caller() -> int:
    """The `stacklevel`, for this function's caller, of the user's own line."""
    level = 1
    frame = sys._getframe(1)
    while frame.f_back is not None and is_of_library(frame.f_globals):
        frame = frame.f_back
        level += 1
    return level
