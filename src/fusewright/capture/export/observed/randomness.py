"""Notices a model's draws from Python's and NumPy's generators. A graph would keep the one draw that was traced."""

import contextlib
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Those that LayerDrop and its like call, and in inference then ignore.
_DRAWS = {random: ("random", "uniform", "randint"), np.random: ("random", "rand", "uniform", "randint")}
_ON_THE_WAY = ("random", "secrets", "numpy")


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.bit_generator.state


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class Randomness:
    """`is_library` tells the packages whose own draws, as for a temporary file's name, are none of the model's."""

    def __init__(self, is_library: Callable[[str], bool]) -> None:
        self._is_library = is_library
        self._states: dict[Any, Any] = {}
        self._took_entropy = False

    def add(self, generator: Any) -> None:
        self._states[generator] = _state_of(generator)

    def note_call(self, frame: types.FrameType) -> None:
        """Takes a call into the module `random`, through which a new generator with no seed asks the system for one."""
        variables = frame.f_locals
        has_no_seed = frame.f_code.co_name == "seed" and variables.get("a") is None
        if has_no_seed or isinstance(variables.get("self"), random.SystemRandom):
            while frame.f_back and _package_of(frame) in _ON_THE_WAY:
                frame = frame.f_back
            self._took_entropy |= not self._is_library(_package_of(frame))

    def _used(self) -> dict[Any, Any]:
        found = self._states.items()
        return {each: state for each, state in found if pickle.dumps(_state_of(each)) != pickle.dumps(state)}

    @property
    def was_used(self) -> bool:
        return self._took_entropy or bool(self._used())

    def restore(self) -> None:
        for generator, state in self._used().items():
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state

    @contextlib.contextmanager
    def replaced_by(self, stand_in: object) -> Iterator[None]:
        """Has the usual functions give the model this, and draw nothing."""
        tracer = sys.gettrace()

        def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
            def draw(*args: Any, **kwargs: Any) -> Any:
                is_the_models = sys.gettrace() is tracer and not self._is_library(_package_of(sys._getframe(1)))
                return stand_in if is_the_models else original(*args, **kwargs)

            return draw

        with contextlib.ExitStack() as patches:
            for module, names in _DRAWS.items():
                for name in names:
                    patches.enter_context(mock.patch.object(module, name, replacement(getattr(module, name))))
            yield
