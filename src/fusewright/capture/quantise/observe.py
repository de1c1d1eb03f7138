"""Learns what the weights of a plan multiply: on the example, and on calibration calls or noise.

Noise shows the outlier channels that a model's own weights make. Only real values show those that its inputs bring.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusewright.capture.export.export import as_inference
from fusewright.capture.quantise.plan import Choice, Plan
from fusewright.capture.quantise.samples import Sampler
from fusewright.capture.quantise.trials import CALIBRATION, EXAMPLE, NOISE, ModelError, Trial
from fusewright.capture.quantise.uses import Read, as_matrix
from fusewright.program.interpreter import Values
from fusewright.quantisation.balance import Activations
from fusewright.quantisation.filters import Ranges
from fusewright.support.errors import ArgumentError, OptionError
from fusewright.support.progress import with_progress

_ENOUGH_ROWS = 64
_MOST_RUNS = 8
_MOST_WINDOWS = 1024


class Observer:
    """Sums the activations of each family, to choose its factors, and has `sampler` keep rows to judge it on."""

    def __init__(self, plan: Plan, *, calibrates: bool) -> None:
        self.calibrates = calibrates
        self.sampler = Sampler()
        self._members = {each.position: (each, family[0]) for family in plan.families for each in family}
        # These are by the position of a family's first weight.
        self._seen = {
            first.position: Activations.unseen(first.use.matrix.sizes[-1], with_products=calibrates)
            for first, *_ in plan.families
            if not first.is_filters
        }
        self._ranges = {first.position: Ranges() for first, *_ in plan.families if first.is_filters}
        self._windows: defaultdict[int, list[Tensor]] = defaultdict(list)  # by the position of each weight
        self._latest_operands: dict[int, object] = {}

    def take_activations(self, family: Sequence[Choice]) -> Activations:
        """Hands over a family's sums, which with calibration are large."""
        return self._seen.pop(family[0].position)

    def take_ranges(self, family: Sequence[Choice]) -> Ranges:
        return self._ranges.pop(family[0].position)

    def take_windows(self, choice: Choice) -> Tensor | None:
        """Hands over some windows that a convolution met in calibration, as `[groups, rows, terms]`."""
        windows = self._windows.pop(choice.position, None)
        return torch.cat(windows, 1) if windows else None

    def run_on_example(self, trial: Trial) -> None:
        """Takes samples on the user's example. It may be untypical, so it adds nothing to the sums, and it may fail.

        One of only zeros and ones is a placeholder, and drives a model into states that no real input does.
        """
        given = (trial.inputs[at] for at in trial.arguments)
        if not all(_is_placeholder(each) for each in given if isinstance(each, Tensor)):
            self._run(EXAMPLE, trial)

    def calibrate(self, trials: Iterable[Trial]) -> None:
        for number, trial in enumerate(with_progress(trials, "Calibrating")):
            try:
                error = self._run(CALIBRATION, trial)
            except OptionError as not_finite:
                error = not_finite
            if isinstance(error, RuntimeError | IndexError | ValueError):
                raise ArgumentError(f"calibration call {number} fails: {error}") from error
            if error is not None:
                raise error

    def run_on_noise(self, made_up: Callable[[int], Trial]) -> None:
        """Runs made-up calls with noise for their floats, until some layer has seen enough rows."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            rows = 0
            for run in range(_MOST_RUNS):
                # Ones suit most masks, and zeros any index.
                trial = made_up(int(rows > 0 or run % 2 == 0))
                noise = [_noise(each) if at in trial.arguments else each for at, each in enumerate(trial.inputs)]
                is_whole = self._run(NOISE, replace(trial, inputs=noise)) is None
                seen: list[Activations | Ranges] = [*self._seen.values(), *self._ranges.values()]
                rows = max((each.rows for each in seen), default=0)
                if rows >= _ENOUGH_ROWS or (is_whole and not self._latest_operands):
                    break

    def _run(self, source: str, trial: Trial) -> Exception | None:
        """The error of the op at which the graph stopped, if it did. What was seen before that is still of use."""
        with as_inference(), torch.random.fork_rng([], enabled=source != NOISE):
            if source != NOISE:
                torch.default_generator.manual_seed(0)
            try:
                trial.run(source, functools.partial(self._see, source))
            except ModelError as failure:
                return failure.error
        return None

    def _see(self, source: str, position: int, weight: Tensor, read: Read, values: Values) -> None:
        rows = self.sampler.add(source, position, weight, read, values)
        if source == EXAMPLE or position not in self._members:
            return
        choice, first = self._members[position]
        if choice.is_filters:
            self._add_to_ranges(first, values[read.node.all_input_nodes[0]])
            is_wanted = self.calibrates and sum(each.shape[1] for each in self._windows[position]) < _MOST_WINDOWS
            if is_wanted and rows is not None:
                self._windows[position].append(rows)
        elif read.operand is not None:
            if as_matrix(values[read.view], read.dims, weight.numel()) == choice.use.matrix:
                self._add_to_sums(first, values[read.operand.node], read.operand.dim)

    def _is_new(self, first: Choice, x: Tensor, dim: int) -> bool:
        """Notes an operand. The weights of a family multiply the same rows one after another, and those count once."""
        operand = weakref.ref(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), dim
        is_new = self._latest_operands.get(first.position) != operand
        self._latest_operands[first.position] = operand
        return is_new

    def _add_to_ranges(self, first: Choice, images: Tensor) -> None:
        ranges = self._ranges.get(first.position)
        if ranges is not None and images.numel() and self._is_new(first, images, 1):
            ranges.add(self._finite(first, images))

    def _finite(self, first: Choice, rows: Tensor) -> Tensor:
        """Those of some rows or images that are finite. In calibration, all must be."""
        is_finite = rows.isfinite().flatten(1).all(1)
        if is_finite.all():
            return rows
        if self.calibrates:
            raise OptionError(f"the activations that {first.name} multiplies are not finite")
        return rows[is_finite]

    def _add_to_sums(self, first: Choice, x: Tensor, dim: int) -> None:
        seen = self._seen.get(first.position)
        if seen is None or x.layout != torch.strided or x.shape[dim] != len(seen.squares):
            return
        if self._is_new(first, x, dim):
            seen.add(self._finite(first, x.movedim(dim, -1).reshape(-1, len(seen.squares))))


def _is_placeholder(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and bool((tensor == 0).all() or (tensor == 1).all())


def _noise(like: Any) -> Any:
    if not isinstance(like, Tensor):
        return like
    # PyTorch draws no floats of 8 bits.
    return torch.randn_like(like.detach()) if like.is_floating_point() and like.itemsize > 1 else like.clone()
