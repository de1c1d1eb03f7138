"""Where a call's time goes."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fusewright.host.ir import CallAten, HostProgram, Instruction, Launch, Start, Wait
from fusewright.host.printer import instruction_text
from fusewright.ir.origin import Origin
from fusewright.report.wording import places
from fusewright.runtime import threads
from fusewright.runtime.interpreter import CallState, Watcher

_FEWEST_RUNS = 3
_MOST_RUNS = 50
_SECONDS = 0.5


@dataclass(frozen=True)
class Timing:
    """The time of one host instruction. Only a kernel has rates, estimated from the elements that it touches."""

    instruction: str
    name: str  # of the kernel or ATen op, or else of the kind of instruction
    seconds: float
    share: float
    gflops: float | None
    gbps: float | None
    origins: tuple[Origin, ...]

    @property
    def source(self) -> str:
        """The user's files and lines."""
        return places(self.origins)


@dataclass(frozen=True)
class Profile:
    """The median time of each instruction that ran, in program order."""

    rows: tuple[Timing, ...]

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __rich__(self) -> Any:
        from rich import box
        from rich.table import Column, Table
        from rich.text import Text

        numbers = (Column(title, justify="right", no_wrap=True) for title in ("Time", "Share", "GFLOP/s", "GB/s"))
        columns = Column("#", justify="right"), Column("Instruction", overflow="fold"), *numbers
        table = Table(*columns, Column("Source", overflow="fold"), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for number, row in enumerate(self.rows):
            if row.origins:
                rates = ("" if rate is None else f"{rate:.1f}" for rate in (row.gflops, row.gbps))
                table.add_row(
                    str(number), Text(row.name), duration(row.seconds), f"{row.share:.1%}", *rates, Text(row.source)
                )
        others = [row for row in self.rows if not row.origins]
        seconds = sum(row.seconds for row in others)
        share = sum(row.share for row in others)
        table.add_row("", "allocations, views and frees", duration(seconds), f"{share:.1%}")
        table.add_row("", "total", duration(self.seconds), style="bold")
        return table

    def __str__(self) -> str:
        from rich.console import Console

        console = Console(width=240, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())

    __repr__ = __str__


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds * 1e6:.2f} us"


def profile_of(program: HostProgram, run: Callable[[Watcher], None]) -> Profile:
    """Times each instruction of a program over several calls.

    `run` makes one interpreted call. A kernel's time is its own, without the interpreter's.
    """
    runs: list[defaultdict[int, float]] = []  # by the id of each instruction, summed over the iterations of loops
    flops = Counter[int]()
    traffic = Counter[int]()
    first_run: dict[int, int] = {}  # of each launch, since a branch may differ from one run to the next

    def watch(instruction: Instruction, execute: Callable[[], None], call: CallState) -> None:
        start = time.perf_counter()
        execute()
        seconds = time.perf_counter() - start
        if isinstance(instruction, Launch):
            seconds = threads.last_launch.seconds
            if first_run.setdefault(id(instruction), len(runs)) == len(runs):
                flops[id(instruction)] += call.size(instruction.cost.flops)
                traffic[id(instruction)] += _traffic(instruction, call)
        runs[-1][id(instruction)] += seconds

    deadline = time.perf_counter() + _SECONDS
    while len(runs) <= _FEWEST_RUNS or (len(runs) <= _MOST_RUNS and time.perf_counter() < deadline):
        runs.append(defaultdict(float))
        run(watch)
    timed = runs[1:]  # the first warms up
    medians = {key: statistics.median(each[key] for each in timed if key in each) for key in set().union(*timed)}
    total = sum(medians.values())
    rows = []
    for instruction in program.walk():
        key = id(instruction)
        if (seconds := medians.get(key)) is not None:
            gflops, gbps = (each[key] / seconds / 1e9 for each in (flops, traffic)) if key in flops else (None, None)
            name, origins = _identity(instruction)
            rows.append(Timing(instruction_text(instruction), name, seconds, seconds / total, gflops, gbps, origins))
    return Profile(tuple(rows))


def _identity(instruction: Instruction) -> tuple[str, tuple[Origin, ...]]:
    if isinstance(instruction, Launch):
        return instruction.kernel.name, instruction.origins
    if isinstance(instruction, CallAten | Start | Wait):
        return instruction.origin.op, (instruction.origin,)
    return type(instruction).__name__, ()


def _traffic(launch: Launch, call: CallState) -> int:
    """The bytes that a launch moves. Each counts once, since a cache serves an element the second time."""
    tensors: list[Any] = [call.argument(buffer) for buffer in launch.inputs + launch.outputs]
    return sum(min(call.size(touched), each.nbytes) for touched, each in zip(launch.cost.traffic, tensors, strict=True))
