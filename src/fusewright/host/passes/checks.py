"""Places each check on sizes as early as it can go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusewright.host.ir import CallAten, HostProgram
from fusewright.ir.checks import SizeCheck


def place_checks(host: HostProgram, checks: Sequence[SizeCheck]) -> HostProgram:
    """Each comes before all instructions, or if it needs a size that depends on data, right after that is learnt."""
    instructions, at_entry = list(host.instructions), -1
    learnt_at = {binding.symbol: at_entry for binding in host.bindings}
    for number, instruction in enumerate(instructions):
        if isinstance(instruction, CallAten):
            learnt_at.update((binding.symbol, number) for binding in instruction.bindings)
    due: dict[int, list[SizeCheck]] = defaultdict(list)
    for check in checks:
        due[max((learnt_at[symbol] for symbol in check.symbols), default=at_entry)].append(check)
    for number in due.keys() - {at_entry}:
        call = instructions[number]
        assert isinstance(call, CallAten)
        instructions[number] = replace(call, checks=tuple(due[number]))
    return replace(host, instructions=tuple(instructions), checks=tuple(due[at_entry]))
