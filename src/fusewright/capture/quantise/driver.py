"""Observes a graph and rounds its weights, for `compile`, `load_state_dict` and the backend alike.

Weights are fetched and rounded a family at a time, so no more than a few are ever held as floats.
"""

import functools
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from fusewright.capture.quantise.observe import Observer
from fusewright.capture.quantise.plan import Choice, Part, Plan, public_name
from fusewright.capture.quantise.rounding import RoundedGroup, RoundedWeight, Rounder
from fusewright.capture.quantise.trials import Trials
from fusewright.ir.printer import dtype_name
from fusewright.quantisation.filters import QuantisedFilters
from fusewright.quantisation.reference import QuantisedTensors
from fusewright.quantisation.summary import WeightReport
from fusewright.runtime.pages import give_back, trim_heap
from fusewright.support.progress import with_progress

_LARGE_GROUP = 1 << 26
_MOVED_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Shared:
    """Groups that other graphs have rounded, each under the `key` of its weights."""

    groups: MutableMapping[object, RoundedGroup]
    key: Callable[[Sequence[Choice]], object]


@dataclass
class Rounded:
    """What became of a plan's weights. `plan` has the formats that they got, and `weights` are by position."""

    plan: Plan
    weights: dict[int, RoundedWeight] = field(default_factory=dict)
    groups: list[RoundedGroup] = field(default_factory=list)

    @functools.cached_property
    def parts(self) -> dict[Part, Tensor]:
        """The tensors that a graph takes for the weights that were rounded."""
        parts: dict[Part, Tensor] = {}
        leaders = {family[0].position for family in self.plan.families}
        for at, weight in self.weights.items():
            if isinstance(weight.stored, QuantisedTensors | QuantisedFilters):
                parts[at, ""] = weight.stored.codes
                parts[at, "scales"] = weight.stored.scales
                if at in leaders:
                    parts[at, "factors"] = weight.stored.factors
            elif weight.stored is not None:
                parts[at, ""] = weight.stored
        return parts

    @property
    def reports(self) -> list[WeightReport]:
        """One for each of the plan's choices, in order."""
        return list(map(self._report, self.plan.choices))

    def _report(self, choice: Choice) -> WeightReport:
        weight = self.weights[choice.position]
        own = (self.parts.get((choice.position, suffix)) for suffix in ("", "scales", "factors"))
        nbytes = sum(each.nbytes for each in own if each is not None)
        return WeightReport(
            choice.name,
            public_name(choice.format) or dtype_name(choice.use.dtype),
            nbytes or math.prod(choice.use.matrix.sizes) * choice.use.dtype.itemsize,
            weight.verdict.error,
            weight.reason or choice.reason,
        )


def round_weights(
    plan: Plan,
    weight_at: Callable[[int], Tensor],
    trials: Trials,
    *,
    room: Mapping[Part, Tensor] | None = None,
    shared: Shared | None = None,
) -> Rounded:
    """Rounds each weight of the plan as far as its layer's results on the trials allow.

    `room` has empty tensors for the codes and scales of the planned formats. A group that is `shared` serves as it is,
    unless the examples show otherwise.
    """
    observer = Observer(plan, calibrates=trials.calibration is not None)
    rounder = Rounder(plan, weight_at, observer)
    if trials.calibration is not None:
        observer.calibrate(trials.calibration)
    for example in trials.examples if plan.uses else ():
        observer.run_on_example(example)
    needs_noise = trials.calibration is None
    rounded = Rounded(plan)
    for group in with_progress(plan.groups, "Quantising"):
        result = None if shared is None else shared.groups.get(shared.key(group))
        if result is None or not rounder.still_suits(group, result):
            if needs_noise and any(each.format for each in group):
                observer.run_on_noise(trials.made_up)
                needs_noise = False
            if sum(math.prod(each.use.matrix.sizes) for each in group) >= _LARGE_GROUP:
                trim_heap()  # rounding it is when memory peaks
            weights = zip(group, rounder.round_group(group), strict=True)
            result = RoundedGroup([_moved(weight, choice, room or {}) for choice, weight in weights])
            if shared is not None:
                shared.groups[shared.key(group)] = result
        rounder.settle(group, result)
        rounded.groups.append(result)
        rounded.weights.update(zip((each.position for each in group), result.weights, strict=True))
    return replace(rounded, plan=plan.with_formats({at: each.format for at, each in rounded.weights.items()}))


def _moved(weight: RoundedWeight, choice: Choice, room: Mapping[Part, Tensor]) -> RoundedWeight:
    """The weight with its codes and scales in their room, if it has any and got its planned format."""
    stored = weight.stored
    if not isinstance(stored, QuantisedTensors) or weight.format != choice.format or (choice.position, "") not in room:
        return weight
    codes = _move(stored.codes, room[choice.position, ""])
    scales = room[choice.position, "scales"].copy_(stored.scales)
    return replace(weight, stored=replace(stored, codes=codes, scales=scales))


def _move(codes: Tensor, room: Tensor) -> Tensor:
    """Fills the room a part at a time, and gives up each part of the codes, so that no large table is held twice."""
    if codes.nbytes <= _MOVED_AT_ONCE or not codes.is_contiguous():
        return room.copy_(codes)
    for source, target in zip(*(each.view(-1).split(_MOVED_AT_ONCE) for each in (codes, room)), strict=True):
        target.copy_(source)
        start = int(source.storage_offset())
        give_back(source.untyped_storage()[start : start + len(source)])
    return room
