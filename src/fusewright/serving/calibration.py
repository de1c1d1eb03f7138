"""Takes the calls that a user gives as `calibration`, and checks them against a signature."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from fusewright.capture.quantise.trials import Trial
from fusewright.program.signature import Signature
from fusewright.program.sizes import Symbols
from fusewright.support.errors import ArgumentError, OptionError

_NO_CALL = object()
# Makes a trial of the leaves of a call and its sizes.
TrialOf = Callable[[list[Any], Symbols], Trial]


def checked_calibration(calibration: object) -> Iterator[Any] | None:
    """The calls of the option `calibration`, whose form is checked before any long work."""
    if calibration is None:
        return None
    if not isinstance(calibration, Iterable) or isinstance(calibration, torch.Tensor | Mapping | str):
        raise OptionError(
            f"calibration must be an iterable of example calls, such as [(x,), (y,)], not {type(calibration).__name__}"
        )
    calls = iter(calibration)
    first = next(calls, _NO_CALL)
    if first is _NO_CALL:
        raise OptionError("calibration holds no call")
    return itertools.chain([first], calls)


def calibration_trials(signature: Signature, calls: Iterable[Any], trial_of: TrialOf) -> Iterator[Trial]:
    for number, call in enumerate(calls):
        try:
            trial = trial_of(*checked_call(signature, call))
        except ArgumentError as error:
            raise ArgumentError(f"calibration call {number} does not fit the program: {error}") from None
        yield trial


def checked_call(signature: Signature, call: Any) -> tuple[list[Any], Symbols]:
    """The leaves and sizes of a call: a tuple of arguments, a dict of them, a pair of those, or the only one."""
    forms: list[tuple[Any, Any]] = [((), call)] if isinstance(call, Mapping) else []
    if isinstance(call, tuple | list):
        is_pair = len(call) == 2 and isinstance(call[0], tuple | list) and isinstance(call[1], Mapping)
        forms += [(call[0], call[1]), (call, {})] if is_pair else [(call, {})]
    forms.append(((call,), {}))
    errors = []
    for args, kwargs in forms:
        try:
            leaves = signature.flatten(args, kwargs)
            symbols = signature.check(leaves)
        except ArgumentError as error:
            errors.append(error)
            continue
        if any(isinstance(each, torch.Tensor) and each.untyped_storage().device.type == "meta" for each in leaves):
            raise ArgumentError("a tensor has no data")
        return leaves, symbols
    raise errors[0]
