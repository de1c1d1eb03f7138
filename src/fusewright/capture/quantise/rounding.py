"""Rounds one group of a plan's weights, each as far as its layer's results allow.

1. A weight whose values show it to be a fixed table stays as it is.
2. The others are rounded with factors that suit noise, or the calibration calls, and are judged on all that was seen.
3. If an error is well above the format's usual one, factors that suit all that was seen are tried too.
4. A weight whose error is still above the format's limit is int8 in place of int4, or else stays as it is.

Where the formats are final, since code has been compiled for them, steps 1 and 4 raise an error instead.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.capture.quantise.judge import Judge, Stored, Verdict
from fusewright.capture.quantise.native import quantise_natively
from fusewright.capture.quantise.observe import Observer
from fusewright.capture.quantise.plan import Choice, Plan, if_smaller, public_name
from fusewright.capture.quantise.trials import EXAMPLE, NOISE
from fusewright.ir.routines.integer import INT8_FILTERS
from fusewright.ir.routines.quantised import INT4, INT8, WeightFormat
from fusewright.quantisation import filters
from fusewright.quantisation.balance import Activations, channel_squares, choose_factors, joint_squares, rebalance
from fusewright.quantisation.filters import Ranges
from fusewright.quantisation.tables import kind_of_table
from fusewright.quantisation.weights import quantise
from fusewright.support.errors import WeightError
from fusewright.support.options import BFLOAT16


class _Errors(NamedTuple):
    """Up to `good`, nothing better is looked for. Above `limit`, a layer does not get the format."""

    good: float
    limit: float


_ERRORS = {INT8.name: _Errors(0.025, 0.06), INT4.name: _Errors(0.2, 0.3), BFLOAT16: _Errors(0.01, 0.02)}
_ERRORS[INT8_FILTERS.name] = _ERRORS[INT8.name]
# Other factors must divide the error by so much, since they are fitted to the very rows that judge them.
_LEAST_GAIN = 1.5
_COST_OF_WIDENING = 10
# Fewer weights are rounded in eager about as soon as a kernel for that is assembled.
_FEWEST_FOR_A_KERNEL = 1 << 24


@dataclass(frozen=True)
class RoundedWeight:
    """What became of a weight. `format` and `stored` are None for one that stays as it is."""

    format: str | None
    stored: Stored | None = None
    verdict: Verdict = Verdict(0.0, "")  # noqa: RUF009
    reason: str | None = None
    is_fitted: bool = False  # whether its factors come from real inputs
    reads_raw_inputs: bool = False


@dataclass(frozen=True, eq=False)
class RoundedGroup:
    """What became of each weight of one of a plan's `groups`. It names no position, so other graphs can share it."""

    weights: list[RoundedWeight]


class Rounder:
    """Rounds the groups of a plan, in the plan's order, for one set of weights."""

    def __init__(self, plan: Plan, weight_at: Callable[[int], Tensor], observer: Observer) -> None:
        self._plan = plan
        self._weight_at = weight_at
        self._observer = observer
        is_large = sum(math.prod(use.matrix.sizes) for use in plan.uses.values()) >= _FEWEST_FOR_A_KERNEL
        self._quantise = quantise_natively if is_large else quantise
        # The weights of layers that pass their inputs' offsets and units on, since they multiply and are not rounded.
        self._exact: set[int] = set()

    def round_group(self, group: Sequence[Choice]) -> list[RoundedWeight]:
        weights = {each.position: self._weight_at(each.position).detach() for each in group if each.format}
        became = {each.position: self._unless_exact(each, weights.get(each.position)) for each in group}
        learnt = [each for each in group if became[each.position].format]
        judges = [self._judge(each, weights[each.position]) for each in learnt]
        if learnt and learnt[0].is_filters:
            attempts = self._round_filters(learnt, judges, self._observer.take_ranges(group))
        elif learnt and learnt[0].integers:
            attempts = self._round_family(learnt, judges, self._observer.take_activations(group))
        else:
            attempts = [_to_bfloat16(weights[each.position], judge) for each, judge in zip(learnt, judges, strict=True)]
        for choice, judge, attempt in zip(learnt, judges, attempts, strict=True):
            if _is_within_limit(attempt):
                became[choice.position] = replace(attempt, reads_raw_inputs=judge.reads_raw_inputs)
            else:
                became[choice.position] = self._kept_exact(choice, _why(attempt))
        return list(became.values())

    def still_suits(self, group: Sequence[Choice], earlier: RoundedGroup) -> bool:
        """Whether weights that were rounded on other inputs do about as well on those that have been seen here."""
        for choice, weight in zip(group, earlier.weights, strict=True):
            if weight.format is None or weight.stored is None:
                continue
            good, limit = _ERRORS[weight.format]
            verdict = self._judge(choice, self._weight_at(choice.position).detach()).verdict(weight.stored)
            if verdict.error > min(max(good, weight.verdict.error * _LEAST_GAIN), limit):
                return False
        return True

    def settle(self, group: Sequence[Choice], result: RoundedGroup) -> None:
        """Notes what became of a group, which decides how later layers are judged."""
        for choice, weight in zip(group, result.weights, strict=True):
            if weight.format is None and not choice.use.is_looked_up:
                self._exact.add(choice.position)

    def _unless_exact(self, choice: Choice, weight: Tensor | None) -> RoundedWeight:
        """The weight with its planned format, unless it is a table."""
        if weight is None:
            return RoundedWeight(None)
        low, high = torch.aminmax(weight)
        if not torch.stack([low, high]).bfloat16().isfinite().all():
            cause = "is too large" if weight.isfinite().all() else "is not finite"
            raise WeightError(
                f"cannot quantize {choice.name} to {public_name(choice.format)}: an element of it {cause}. "
                "To keep it as it is, let quantize be a function that gives None for this name"
            )
        # A constant has no small elements to lose, so where it cannot stay exact, it is judged as any weight is.
        if self._plan.is_final and low == high:
            return RoundedWeight(choice.format)
        if kind := kind_of_table(weight.as_strided(*choice.use.matrix)):
            return self._kept_exact(choice, f"it is a fixed table: it holds {kind}")
        return RoundedWeight(choice.format)

    def _kept_exact(self, choice: Choice, reason: str) -> RoundedWeight:
        if self._plan.is_final:
            raise WeightError(
                f"cannot load {choice.name}, for which the program was compiled with {public_name(choice.format)}: "
                f"{reason}. Compile the model with these weights, which keeps such a layer wide"
            )
        return RoundedWeight(None, reason=reason)

    def _judge(self, choice: Choice, weight: Tensor) -> Judge:
        reads_raw_inputs = choice.use.earlier_weights <= self._exact
        if choice.is_filters:
            # The example may be a placeholder in other units than the calls that set the steps.
            samples = [each for each in self._observer.sampler.samples(choice.position) if each.source != EXAMPLE]
            return Judge(weight, choice.use, samples, reads_raw_inputs, is_filters=True)
        if choice.factors is not None and choice.is_fitted and reads_raw_inputs and not choice.use.is_looked_up:
            # The factors are all that is left of the real inputs, whose units plain noise may be far from.
            return Judge.in_units_of(choice.factors, weight, choice.use)
        judge = Judge(weight, choice.use, self._observer.sampler.samples(choice.position), reads_raw_inputs)
        if not self._observer.calibrates:
            judge.add_implied_noise()
        return judge

    def _round_family(
        self, family: Sequence[Choice], judges: Sequence[Judge], seen: Activations
    ) -> list[RoundedWeight]:
        """The best that integers can do for each weight, which may be above the limit."""

        def attempts_with(factors: Tensor) -> list[RoundedWeight]:
            return [self._attempt(each, judge, factors, seen) for each, judge in zip(family, judges, strict=True)]

        if family[0].factors is not None:
            return [replace(each, is_fitted=family[0].is_fitted) for each in attempts_with(family[0].factors)]
        squares = [channel_squares(each.matrix) for each in judges]
        factors = choose_factors(squares, seen)
        attempts = attempts_with(factors)
        is_fitted = self._observer.calibrates
        if any(each.verdict.error > _ERRORS[each.format or ""].good for each in attempts):
            joint = joint_squares(squares)
            other_factors = rebalance(joint, torch.stack([each.activation_squares(joint) for each in judges]).sum(0))
            others = attempts_with(other_factors)
            if _cost(others) + math.log(_LEAST_GAIN) < _cost(attempts):
                factors = other_factors
                attempts = others
                samples = (sample for each in family for sample in self._observer.sampler.samples(each.position))
                is_fitted |= any(each.source != NOISE for each in samples)
        for at, (choice, judge, narrow) in enumerate(zip(family, judges, attempts, strict=True)):
            may_widen = narrow.format == INT4.name and not self._plan.is_final and if_smaller(INT8.name, choice.use)
            if may_widen and not _is_within_limit(narrow):
                wider = self._attempt(replace(choice, format=INT8.name), judge, factors, seen)
                attempts[at] = replace(wider, reason=_why(narrow))
        return [replace(each, is_fitted=is_fitted) for each in attempts]

    def _round_filters(self, family: Sequence[Choice], judges: Sequence[Judge], seen: Ranges) -> list[RoundedWeight]:
        """Leaves the channels as much room for other images as the format's usual error allows."""
        windows = list(map(self._observer.take_windows, family))

        def attempts_with(factors: Tensor, is_fitted: bool) -> list[RoundedWeight]:
            stored = (
                filters.quantise_filters(each.matrix, factors, own) for each, own in zip(judges, windows, strict=True)
            )
            return [
                RoundedWeight(INT8_FILTERS.name, each, judge.verdict(each), is_fitted=is_fitted)
                for each, judge in zip(stored, judges, strict=True)
            ]

        if family[0].factors is not None:
            return attempts_with(family[0].factors, family[0].is_fitted)
        best: list[RoundedWeight] = []
        for evening in filters.EVENINGS:
            factors = filters.choose_factors([each.matrix for each in judges], seen, evening)
            attempts = attempts_with(factors, self._observer.calibrates)
            if not best or _cost(attempts) + math.log(_LEAST_GAIN) < _cost(best):
                best = attempts
            if all(each.verdict.error <= _ERRORS[INT8.name].good for each in best):
                break
        return best

    def _attempt(self, choice: Choice, judge: Judge, factors: Tensor, seen: Activations) -> RoundedWeight:
        assert isinstance(choice.integers, WeightFormat)
        tensors, own_error = self._quantise(
            judge.matrix, choice.integers, factors, seen, measures=choice.use.is_looked_up
        )
        verdict = judge.verdict(tensors)
        if choice.use.is_looked_up:
            # Any row of a table may be a result, and the samples hold only a few.
            verdict = max(verdict, Verdict(own_error, "all its rows"))
        return RoundedWeight(choice.format, tensors, verdict)


def _to_bfloat16(weight: Tensor, judge: Judge) -> RoundedWeight:
    narrow = torch.empty_strided(weight.shape, weight.stride(), dtype=torch.bfloat16, device="cpu")
    narrow.copy_(weight)
    return RoundedWeight(BFLOAT16, narrow, judge.verdict(narrow))


def _cost(attempts: Collection[RoundedWeight]) -> float:
    """The logarithm of the product of the errors, in which one above its limit counts for far more."""
    errors = (each.verdict.error * (1 if _is_within_limit(each) else _COST_OF_WIDENING) for each in attempts)
    return sum(math.log(min(max(each, 1e-4), 1e4)) for each in errors)


def _is_within_limit(weight: RoundedWeight) -> bool:
    return weight.verdict.error <= _ERRORS[weight.format or ""].limit


def _why(refused: RoundedWeight) -> str:
    error, source = refused.verdict
    amount = f"by {error:.0%}" if error < 1e4 else "beyond recognition"
    return f"{public_name(refused.format)} would change its results {amount} on {source}"
