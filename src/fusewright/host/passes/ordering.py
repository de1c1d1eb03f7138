"""Has each launch wait only for those that it conflicts with, and gives it threads that the others leave idle."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.host.ir import Allocate, Block, Deallocate, HostProgram, Launch, WithinRegion, with_bodies
from fusewright.host.reserve import Reserves
from fusewright.host.scratch import Scratch
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, hint, written_length
from fusewright.ir.buffer import Buffer
from fusewright.ir.handle import FEWEST_SMALL_SHARES, WORK_PER_SHARE
from fusewright.ir.program import Value

# A launch follows all that lie further back than this, which keeps compiling linear.
_WINDOW = 16
# To queue behind less work than this is quicker than to hand operands to another thread.
_WORTH_ANOTHER_LANE = FEWEST_SMALL_SHARES * WORK_PER_SHARE
# Lanes count round and round. Each usual number of threads divides this, so none notices when the count starts again.
_LANES = 720720 * 16
# Offsets are built on those under them. A proof about longer ones would take long, and seldom succeed.
_LONGEST_COMPARED_OFFSET = 24


class Conflicts:
    """Tells whether two launches must not run at once, for any sizes."""

    def __init__(self, program: HostProgram) -> None:
        self._reserves = Reserves(program)
        self._scratch = Scratch(program)
        self._offsets: dict[Buffer, Index | None] = {}
        self._born: dict[Buffer, int] = {}
        self._freed: dict[Value, int] = {}
        for number, each in enumerate(program.walk()):
            if isinstance(each, Allocate):
                self._offsets[each.buffer] = each.offset
                self._born[each.buffer] = number
            elif isinstance(each, Deallocate):
                self._freed[each.value] = number

    def __call__(self, earlier: Launch, later: Launch) -> str | None:
        """What they would race for, if anything."""
        # Tensors from elsewhere may be views of each other, and must not change once an earlier launch has failed.
        for buffer in earlier.outputs + later.outputs:
            if buffer not in self._offsets:
                return buffer.name
        pairs = [(one, other) for one in earlier.outputs for other in later.inputs + later.outputs]
        pairs += [(one, other) for one in earlier.inputs for other in later.outputs]
        # Most conflicts are over one buffer, which takes no proof.
        for may_overlap in (lambda one, other: one is other, self._may_share_arena):
            for one, other in pairs:
                if may_overlap(one, other):
                    return one.name
        return "scratch" if self._scratch.is_contested(earlier.kernel, later.kernel) else None

    def _may_share_arena(self, one: Buffer, other: Buffer) -> bool:
        start = self._offsets.get(one)
        other_start = self._offsets.get(other)
        if start is None or other_start is None:
            return False
        if start == other_start:
            return True
        # The planner keeps apart what is alive at once, unless one takes the other's very place.
        if max(self._born[one], self._born[other]) < min(self._freed[one], self._freed[other]):
            return False
        return not (self._ends_before(one, start, other_start) or self._ends_before(other, other_start, start))

    def _ends_before(self, buffer: Buffer, start: Index, limit: Index) -> bool:
        nbytes = self._reserves(buffer.nbytes)
        assert nbytes is not None
        gap = limit - start - nbytes
        return hint(gap) >= 0 and written_length(gap) <= _LONGEST_COMPARED_OFFSET and less_equal(0, gap)


def stretches(block: Block) -> Iterator[list[Launch]]:
    """The launches of a block, in runs that only the end of a parallel region may come between."""
    stretch: list[Launch] = []
    for each in block:
        if isinstance(each, Launch):
            stretch.append(each)
        elif not isinstance(each, WithinRegion):
            yield stretch
            stretch = []
    yield stretch


def order_launches(program: HostProgram) -> HostProgram:
    conflicts = Conflicts(program)

    def ordered(block: Block) -> Block:
        launches = (each for stretch in stretches(block) for each in _ordered(stretch, conflicts))
        return tuple(next(launches) if isinstance(each, Launch) else with_bodies(each, ordered) for each in block)

    return replace(program, instructions=ordered(program.instructions))


def _ordered(stretch: Sequence[Launch], conflicts: Conflicts) -> list[Launch]:
    launches = [*stretch[:1]]
    followed = [0]  # for each launch, a bit for each that is done when it starts
    dealt = 0
    for number, launch in enumerate(stretch[1:], 1):
        previous = launches[-1].kernel
        dealt += hint(previous.tasks) if previous.lists_spans else 0
        done = 0
        after = []
        beside = []
        for earlier in reversed(range(max(number - 2 * _WINDOW - 1, 0), number)):
            if done >> earlier & 1:
                continue
            if number - earlier > _WINDOW or conflicts(launches[earlier], launch):
                after.append(number - earlier)
                done |= followed[earlier] | 1 << earlier
            else:
                beside.append(launches[earlier])
        followed.append(done)
        awaited = [launches[-distance] for distance in after]
        launches.append(replace(launch, after=tuple(after), lane=_first_lane(launch, awaited, beside, dealt) % _LANES))
    return launches


def _first_lane(launch: Launch, awaited: Sequence[Launch], beside: Sequence[Launch], dealt: int) -> int:
    """Where a launch's shares start. `dealt` counts the tasks of the products of few rows before it.

    Those are dealt round the lanes like cards, so that over a few launches each thread reads as much as any other.
    Other launches go to the lanes that have just had their turn, or after those that a launch beside them keeps busy.
    """
    kernel = launch.kernel
    if not Scratch.may_lie_anywhere(kernel):
        return 0
    if kernel.lists_spans:
        return dealt
    if busy := [each for each in beside if hint(each.cost.effort) >= _WORTH_ANOTHER_LANE]:
        return max(each.lane + hint(each.kernel.shares) for each in busy)
    # A small launch stays where its operands were written.
    is_chain = bool(awaited) and hint(awaited[0].kernel.threads) == hint(kernel.threads) == 1
    return awaited[0].lane if is_chain else max(dealt - hint(kernel.shares), 0)
