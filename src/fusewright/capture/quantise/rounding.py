"""Rounds the weights of a plan, each as far as its layer's results allow.

1. A weight whose values show it to be a fixed table stays as it is.
2. The others are rounded with factors that suit noise, or the calibration calls, and are judged on all that was seen.
3. If an error is well above the format's usual one, factors that suit all that was seen are tried too.
4. A weight whose error is still above the format's limit is int8 in place of int4, or else stays as it is.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.capture.quantise.judge import Judge, Stored, Verdict
from fusewright.capture.quantise.observe import Observer
from fusewright.capture.quantise.plan import Choice, Part, Plan, if_smaller
from fusewright.ir.printer import dtype_name
from fusewright.ir.routines.quantised import INT4, INT8
from fusewright.quantisation.balance import Activations, channel_squares, choose_factors, joint_squares, rebalance
from fusewright.quantisation.reference import QuantisedTensors
from fusewright.quantisation.summary import WeightReport
from fusewright.quantisation.tables import kind_of_table
from fusewright.quantisation.weights import quantise
from fusewright.support.errors import WeightError
from fusewright.support.options import BFLOAT16
from fusewright.support.progress import with_progress


class _Errors(NamedTuple):
    """Up to `good`, nothing better is looked for. Above `limit`, a layer does not get the format."""

    good: float
    limit: float


_ERRORS = {INT8.name: _Errors(0.025, 0.06), INT4.name: _Errors(0.2, 0.3), BFLOAT16: _Errors(0.01, 0.02)}
# Other factors must divide the error by so much, since they are fitted to the very rows that judge them.
_LEAST_GAIN = 1.5
_COST_OF_WIDENING = 10


@dataclass(frozen=True)
class RoundedWeight:
    """`format` and `stored` are None for a weight that stays as it is."""

    format: str | None
    stored: Stored | None = None
    verdict: Verdict = Verdict(0.0, "")  # noqa: RUF009
    reason: str | None = None


@dataclass(frozen=True, eq=False)
class RoundedGroup:
    """What became of each weight of one of a plan's `groups`. It names no position, so other graphs can share it."""

    weights: list[RoundedWeight]


@dataclass
class Rounded:
    """`plan` has the formats that the weights got. `reports` are in the order of its choices."""

    plan: Plan
    parts: dict[Part, Tensor]
    reports: list[WeightReport]


class Rounder:
    """Rounds the groups of a plan, for one set of weights."""

    def __init__(self, plan: Plan, weight_at: Callable[[int], Tensor], observer: Observer) -> None:
        self._plan, self._weight_at, self._observer = plan, weight_at, observer
        # The weights of layers that pass their inputs' offsets and units on, since they multiply and are not rounded.
        self._exact: set[int] = set()

    def round_all(self, round_group: Callable[[Sequence[Choice]], RoundedGroup]) -> Rounded:
        """`round_group` is the method of that name, or something that may spare its work."""
        became: dict[int, RoundedWeight] = {}
        for group in with_progress(self._plan.groups, "Quantising"):
            for choice, weight in zip(group, round_group(group).weights, strict=True):
                became[choice.position] = weight
                if weight.format is None and not choice.use.is_looked_up:
                    self._exact.add(choice.position)
        plan = self._plan.with_formats({at: each.format for at, each in became.items()})
        parts = _parts(plan, became)
        return Rounded(plan, parts, [_report(each, became[each.position], parts) for each in plan.choices])

    def round_group(self, group: Sequence[Choice]) -> RoundedGroup:
        became = {each.position: self._unless_exact(each) for each in group}
        learnt = [each for each in group if became[each.position].format]
        judges = [self._judge(each) for each in learnt]
        if learnt and learnt[0].integers:
            attempts = _round_family(learnt, judges, self._observer.take_activations(group))
        else:
            attempts = [
                _to_bfloat16(self._weight_at(each.position), judge) for each, judge in zip(learnt, judges, strict=True)
            ]
        for choice, attempt in zip(learnt, attempts, strict=True):
            became[choice.position] = (
                attempt if _is_within_limit(attempt) else RoundedWeight(None, reason=_why(attempt))
            )
        return RoundedGroup(list(became.values()))

    def still_suits(self, group: Sequence[Choice], earlier: RoundedGroup) -> bool:
        """Whether weights that were rounded on other inputs do about as well on those that have been seen here."""
        for choice, weight in zip(group, earlier.weights, strict=True):
            if weight.format is None or weight.stored is None:
                continue
            good, limit = _ERRORS[weight.format]
            verdict = self._judge(choice).verdict(weight.stored)
            if verdict.error > min(max(good, weight.verdict.error * _LEAST_GAIN), limit):
                return False
        return True

    def _unless_exact(self, choice: Choice) -> RoundedWeight:
        """The weight with its planned format, unless it is a table."""
        if choice.format is None:
            return RoundedWeight(None)
        weight = self._weight_at(choice.position).detach()
        if not torch.stack([weight.amin(), weight.amax()]).bfloat16().isfinite().all():
            cause = "is too large" if weight.isfinite().all() else "is not finite"
            raise WeightError(
                f"cannot quantize {choice.name} to {choice.format}: an element of it {cause}. "
                "To keep it as it is, let quantize be a function that gives None for this name"
            )
        if kind := kind_of_table(weight.as_strided(*choice.use.matrix)):
            return RoundedWeight(None, reason=f"it is a fixed table: it holds {kind}")
        return RoundedWeight(choice.format)

    def _judge(self, choice: Choice) -> Judge:
        weight, use = self._weight_at(choice.position).detach(), choice.use
        samples = self._observer.sampler.samples(choice.position)
        judge = Judge(weight, use, samples, reads_raw_inputs=use.earlier_weights <= self._exact)
        if not self._observer.calibrates:
            judge.add_implied_noise()
        return judge


def _to_bfloat16(weight: Tensor, judge: Judge) -> RoundedWeight:
    narrow = torch.empty_strided(weight.shape, weight.stride(), dtype=torch.bfloat16, device="cpu")
    narrow.copy_(weight.detach())
    return RoundedWeight(BFLOAT16, narrow, judge.verdict(narrow))


def _round_family(family: Sequence[Choice], judges: Sequence[Judge], seen: Activations) -> list[RoundedWeight]:
    """The best that integers can do for each weight, which may be above the limit."""

    def attempt(choice: Choice, judge: Judge, factors: Tensor) -> RoundedWeight:
        assert choice.integers is not None
        tensors, own_error = quantise(judge.matrix, choice.integers, factors, seen)
        verdict = judge.verdict(tensors)
        if choice.use.is_looked_up:
            # Any row of a table may be a result, and the samples hold only a few.
            verdict = max(verdict, Verdict(own_error, "all its rows"))
        return RoundedWeight(choice.format, tensors, verdict)

    def attempts_with(factors: Tensor) -> list[RoundedWeight]:
        return [attempt(each, judge, factors) for each, judge in zip(family, judges, strict=True)]

    squares = [channel_squares(each.matrix) for each in judges]
    factors = choose_factors(squares, seen)
    attempts = attempts_with(factors)
    if any(each.verdict.error > _ERRORS[each.format or ""].good for each in attempts):
        joint = joint_squares(squares)
        other_factors = rebalance(joint, torch.stack([each.activation_squares(joint) for each in judges]).sum(0))
        others = attempts_with(other_factors)
        if _cost(others) + math.log(_LEAST_GAIN) < _cost(attempts):
            factors, attempts = other_factors, others
    for at, (choice, judge, narrow) in enumerate(zip(family, judges, attempts, strict=True)):
        if narrow.format == INT4.name and not _is_within_limit(narrow) and if_smaller(INT8.name, choice.use):
            wider = attempt(replace(choice, format=INT8.name), judge, factors)
            attempts[at] = replace(wider, reason=_why(narrow))
    return attempts


def _cost(attempts: Collection[RoundedWeight]) -> float:
    """The logarithm of the product of the errors, in which one above its limit counts for far more."""
    errors = (each.verdict.error * (1 if _is_within_limit(each) else _COST_OF_WIDENING) for each in attempts)
    return sum(math.log(min(max(each, 1e-4), 1e4)) for each in errors)


def _is_within_limit(weight: RoundedWeight) -> bool:
    return weight.verdict.error <= _ERRORS[weight.format or ""].limit


def _why(refused: RoundedWeight) -> str:
    error, source = refused.verdict
    amount = f"by {error:.0%}" if error < 1e4 else "beyond recognition"
    return f"{refused.format} would change its results {amount} on {source}"


def _parts(plan: Plan, became: dict[int, RoundedWeight]) -> dict[Part, Tensor]:
    parts: dict[Part, Tensor] = {}
    leaders = {family[0].position for family in plan.families}
    for at, stored in ((at, each.stored) for at, each in became.items()):
        if isinstance(stored, QuantisedTensors):
            parts[at, ""], parts[at, "scales"] = stored.codes, stored.scales
            if at in leaders:
                parts[at, "factors"] = stored.factors
        elif stored is not None:
            parts[at, ""] = stored
    return parts


def _report(choice: Choice, weight: RoundedWeight, parts: dict[Part, Tensor]) -> WeightReport:
    own = [parts[part] for suffix in ("", "scales", "factors") if (part := (choice.position, suffix)) in parts]
    nbytes = sum(each.nbytes for each in own) or math.prod(choice.use.matrix.sizes) * choice.use.dtype.itemsize
    name = choice.format or dtype_name(choice.use.dtype)
    return WeightReport(choice.name, name, nbytes, weight.verdict.error, weight.reason or choice.reason)
