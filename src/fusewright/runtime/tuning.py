"""Finds each contraction's fastest schedule by timing, and remembers it."""

import functools
import hashlib
from collections.abc import Iterable, Mapping

from fusewright.cpu.products import ProductSchedule, candidates, choose_schedule
from fusewright.ir.algebra.index import hint
from fusewright.ir.printer import Printer
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.target import Target, host_target
from fusewright.runtime import threads
from fusewright.runtime.timing import can_time, seconds_per_call
from fusewright.support import disk_cache, torch_private
from fusewright.support.progress import with_progress
from fusewright.support.trace import Trace
from fusewright.support.version import compiler_version

# A candidate must be this much faster than the default, or it may only have been lucky.
_LEAST_GAIN = 1.02


def _key(contraction: Contraction, target: Target) -> str:
    """Names a product on a kind of CPU. Archives store winners under it, so a change here makes them lose theirs.

    It is equal for contractions that share a launch, whose threads must be given equal parts.
    """
    lhs = contraction.lhs
    rhs = contraction.rhs
    printer = Printer(lambda _: "")
    indices = [*lhs.sizes, *lhs.strides, *rhs.sizes, *(() if contraction.packed else rhs.strides)]
    operands = [contraction.format.name, "packed" if contraction.packed else rhs.dtype, printer.indices(indices)]
    operands += filter(None, [contraction.rhs_format.schedule_kind, "may round" * contraction.may_round])
    operands += [f"stride {axis.stride}, dilation {axis.dilation}" for axis in contraction.border]
    machine = [target.triple, target.cpu, sorted(target.features), target.l2_bytes]
    return hashlib.sha256(repr([operands, list(map(hint, indices)), machine]).encode()).hexdigest()[:32]


class Schedules:
    """The schedule of each contraction: the default, unless there is a winner. Only one that `tunes` finds more.

    `winners` holds schedules as they are printed. One is used only if it is still a candidate, so none can do harm.
    """

    def __init__(
        self, winners: Mapping[str, str] | None = None, *, tunes: bool = False, most_threads: int | None = None
    ) -> None:
        self.winners = dict(winners or {})
        self.tunes = tunes
        self._most_threads = most_threads

    def choose(self, contraction: Contraction, target: Target) -> ProductSchedule:
        # A built library's code for this machine takes what was timed on it.
        timed_on = host_target() if target.tune == host_target().cpu else target
        if not self.winners or (winner := self.winners.get(_key(contraction, timed_on))) is None:
            return choose_schedule(contraction, target)
        known = candidates(contraction, target)
        return next((each for each in known if str(each) == winner), known[0])

    def tune(self, contractions: Iterable[Contraction], target: Target, trace: Trace) -> None:
        if not (self.tunes and target.runs_here):
            return
        distinct = {_key(each, target): each for each in contractions}
        pending = [(key, each) for key, each in distinct.items() if key not in self.winners and can_time(each)]
        count = threads.available(self._most_threads)
        for key, each in with_progress(pending, "Tuning"):
            # Weights of 4 and of 8 bits have one key, but a model in one format must not get the other's timing.
            entry = f"schedule {compiler_version()} {key} {hint(each.rhs_bytes)} {count}".encode()
            winner, _ = disk_cache.cached(entry, functools.partial(_fastest, each, target, count, trace))
            self.winners[key] = winner.decode()


def _fastest(contraction: Contraction, target: Target, most_threads: int, trace: Trace) -> bytes:
    known = candidates(contraction, target)
    if len(known) == 1:
        return str(known[0]).encode()
    with torch_private.disable_current_modes():
        times = seconds_per_call(contraction, known, target, most_threads)
    lines = [f"  {seconds * 1e6:10.1f} us  {each}" for seconds, each in zip(times, known, strict=True)]
    trace.record(
        "tuning.txt", "kernel_code", lambda: "\n".join([Printer(lambda _: "").contraction(contraction), *lines])
    )
    best = times.index(min(times))
    return str(known[best if times[best] * _LEAST_GAIN < times[0] else 0]).encode()
