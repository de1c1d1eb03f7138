"""All that compiling decided for one version of a model, and how weights are bound to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from fusewright.host.ir import HostProgram, used_values
from fusewright.program.regions import Region
from fusewright.runtime.frozen import Freezing, Packing, Runner, fold_and_pack
from fusewright.runtime.threads import fork_safe


class WeightStore(Protocol):
    """What a plan needs of a model's weights. `bind` only puts what `kept` and `packed` give in order."""

    @property
    def slots(self) -> Mapping[str, Any]:
        """Has a key for each weight, in the order in which a version takes them."""

    def __getitem__(self, name: str) -> torch.Tensor:
        """A weight that is needed only while binding."""

    def kept(self, name: str) -> object:
        """A weight that calls read."""

    def packed(self, name: str, how: Packing, *, is_only_use: bool) -> object:
        """A weight as a product reads it. `is_only_use` says that this version's calls read it in no other form."""


@dataclass(frozen=True)
class VersionPlan:
    """How to run a model for one region of sizes. It holds no weight and no machine code.

    The host program takes what a call passes, then the weights, then what is folded from them, then what is packed.
    """

    host: HostProgram
    freezing: Freezing
    kernel_names: Sequence[str]
    region: Region
    mutated: Sequence[int]
    names: Mapping[str, str]

    def bind(self, weights: WeightStore, fold: Runner) -> list[Any]:
        """The host program's inputs after those that a call passes, with None for those that it never reads.

        `fold` runs `freezing.folding`. Nothing is compiled or kept here, so a plan may be bound any number of times.
        """
        host = self.host
        freezing = self.freezing
        used = used_values(host)
        folded_from = used_values(freezing.folding)
        passed = len(host.inputs) - len(weights.slots) - freezing.result_count
        names = list(weights.slots)
        values = dict(zip(names, host.inputs[passed:], strict=False))
        sources = [names[at - passed] for at in freezing.positions]

        def pack_weight(how: Packing) -> object:
            name = sources[how.source]
            return weights.packed(name, how, is_only_use=values[name] not in used)

        with torch.inference_mode(False), torch.no_grad(), fork_safe():
            to_fold = [weights[name] if values[name] in folded_from else None for name in sources]
            extras = fold_and_pack(freezing, fold, to_fold, pack_weight)
        plain = [weights.kept(name) if value in used else None for name, value in values.items()]
        inputs = zip(host.inputs[passed:], [*plain, *extras], strict=True)
        return [each if value in used else None for value, each in inputs]
