"""Places each check on sizes as early in its block as it can go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusewright.host.ir import Block, CallAten, Check, HostProgram, Instruction, Load, learns, with_bodies
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.safety.checks import SizeCheck


def place_checks(host: HostProgram) -> HostProgram:
    """Puts each check before all instructions, or if it needs a size from data, right after that is learnt."""
    checks, instructions = _placed(host.checks, host.instructions)
    return replace(host, checks=checks, instructions=instructions)


def _placed(checks: Sequence[SizeCheck], block: Block) -> tuple[tuple[SizeCheck, ...], Block]:
    """The checks that can come first, and the block with the others in it."""
    learnt = [symbol for each in block for symbol in learns(each)]
    order = {symbol: number for number, symbol in enumerate(learnt)}
    # Each check is filed under the last of its symbols to be learnt, or under None if the block starts with them all.
    due: dict[Symbol | None, list[SizeCheck]] = defaultdict(list)
    for check in checks:
        due[max((each for each in check.symbols if each in order), key=order.__getitem__, default=None)].append(check)

    def with_checks(each: Instruction) -> Instruction:
        if isinstance(each, CallAten | Load) and learns(each):
            return replace(each, checks=tuple(check for symbol in learns(each) for check in due[symbol]))
        return with_bodies(each, _placed_in_body)

    return tuple(due[None]), tuple(map(with_checks, block))


def _placed_in_body(body: Block) -> Block:
    checks = [check for each in body if isinstance(each, Check) for check in each.checks]
    first, rest = _placed(checks, tuple(each for each in body if not isinstance(each, Check)))
    return (Check(first), *rest) if first else rest
