"""Places each check on sizes as early as it can go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusewright.host.ir import CallAten, HostProgram, Instruction
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.checks import SizeCheck


def place_checks(host: HostProgram, checks: Sequence[SizeCheck]) -> HostProgram:
    """Each comes before all instructions, or if it needs a size that depends on data, right after that is learnt."""
    learnt = [*host.bindings, *(each for call in host.walk() if isinstance(call, CallAten) for each in call.bindings)]
    order = {binding.symbol: number for number, binding in enumerate(learnt)}
    # Each check is filed under the last of its symbols to be learnt, or under None if the arguments give them all.
    due: dict[Symbol | None, list[SizeCheck]] = defaultdict(list)
    for check in checks:
        last = max(map(order.__getitem__, check.symbols), default=-1)
        due[learnt[last].symbol if last >= len(host.bindings) else None].append(check)

    def with_checks(call: Instruction) -> Instruction:
        if not isinstance(call, CallAten) or not call.bindings:
            return call
        return replace(call, checks=tuple(check for binding in call.bindings for check in due[binding.symbol]))

    return replace(host.mapped(with_checks), checks=tuple(due[None]))
