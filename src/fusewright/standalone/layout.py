"""Which parts a file of weights has, and how much of each a kernel reads. It follows from the plans alone.

A library finds each part by its number, in a table that the file brings. So whatever the weights' values decide, such
as which parts are equal and which fit in 16 bits, is the file's own business and never the library's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.host.ir import used_values
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Value
from fusewright.llvm.builder import CACHE_LINE
from fusewright.program.model import Model
from fusewright.program.plan import VersionPlan

STATE_PART = 0
UNTAGGED = -1


class Part(NamedTuple):
    """One tensor in the file. `content` says which, and is the same for all versions that share it.

    `forms` has its size in bytes for each tag that a packed weight may start with, or else for `UNTAGGED`.
    """

    content: str
    forms: Mapping[int, int]


class Places(NamedTuple):
    """Where the tensors of a version lie that no call passes: by the number of a part, or at an offset in the state."""

    parts: dict[Value, int]
    state: dict[Value, int]


class Layout:
    """The parts of a model's file, and each plan's `places` in them. The state is one part, which `open` copies."""

    def __init__(self, model: Model, plans: Sequence[VersionPlan]) -> None:
        self._model = model
        self.state_offsets: dict[str, int] = {}
        self.state_bytes = 0
        for at in plans[0].mutated:
            if at >= model.passed:
                self.state_offsets[model.inputs[at - model.passed]] = self.state_bytes
                self.state_bytes += hint(arith.round_up(_nbytes(plans[0].host.inputs[at]), CACHE_LINE))
        self.parts = [Part(f"state {self.state_offsets}", {UNTAGGED: self.state_bytes})]
        self._numbers: dict[str, int] = {}
        self.places = [self._place(version, plan) for version, plan in enumerate(plans)]

    def _place(self, version: int, plan: VersionPlan) -> Places:
        weights = dict(zip(self._model.inputs, plan.host.inputs[self._model.passed :], strict=False))
        places = Places({}, {weights[name]: offset for name, offset in self.state_offsets.items()})
        used = used_values(plan.host)
        for value, content, packed_forms in self._tensors_of(version, plan):
            if value not in used or value in places.state:
                continue
            if content not in self._numbers:
                self._numbers[content] = len(self.parts)
                self.parts.append(Part(content, packed_forms or {UNTAGGED: _nbytes(value)}))
            places.parts[value] = self._numbers[content]
        return places

    def _tensors_of(self, version: int, plan: VersionPlan) -> Iterator[tuple[Value, str, Mapping[int, int] | None]]:
        """Each input that is bound and each constant, with what it holds and, if it is packed, its forms."""
        model = self._model
        freezing = plan.freezing
        folding = freezing.folding
        weights = [f"weight {name}" for name in model.inputs]
        folded = [f"version {version} folded {number}" for number in range(len(folding.outputs))]
        inputs = iter(plan.host.inputs[model.passed :])
        for content in (*weights, *folded):
            yield next(inputs), content, None

        sources: list[Any] = [*folding.inputs, *folding.outputs, *folding.constants]
        contents = [weights[at - model.passed] for at in freezing.positions] + folded
        contents += [f"version {version} constant to pack {number}" for number in range(len(folding.constants))]
        for value, how in zip(inputs, freezing.packings, strict=True):
            yield value, f"{contents[how.source]} {replace(how, source=0)}", how.forms(sources[how.source].dtype)

        for number, value in enumerate(plan.host.constants):
            yield value, f"version {version} constant {number}", None


def _nbytes(value: Value) -> int:
    assert isinstance(value, Buffer), "a program that needs PyTorch's objects is refused before this"
    return hint(value.nbytes)
