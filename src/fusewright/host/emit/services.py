"""The table of services: all that host code asks of the runtime that it is linked into.

Host code itself knows only pointers and sizes. Each entry emits the instructions for one request, so a runtime is a
subclass of each class here. CPython's are in `runtime/cpython/services.py` and `runtime/threads.py`, and a built
library's in `standalone/services.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from fusewright.host.emit.sizes import SizeValues
from fusewright.host.ir import Block, CallAten, Launch, Start, View, Wait
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Binding
from fusewright.ir.program import Value as HostValue
from fusewright.ir.safety.checks import SizeCheck
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import Value


class Services(ABC):
    """The requests of one host function, whose signature and results are the runtime's own business.

    Any entry may leave the function with an error, and those named `fail_` always do. The runtime then frees whatever
    the call still holds.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.size = SizeValues(builder, self.fail_overflow)
        # Host code keeps this current: where in the arena each buffer lies, if it does.
        self.offsets: dict[Buffer, Index] = {}

    # The call.

    @abstractmethod
    def threads(self) -> Value:
        """How many threads the call may use."""

    @abstractmethod
    def is_profiled(self) -> Value: ...

    @abstractmethod
    def read(self, binding: Binding) -> Value:
        """Reads a size, stride or integer of an argument, or of a fallback's result."""

    @abstractmethod
    def conform(self, buffer: Buffer) -> None:
        """Sees to it that an argument, or a fallback's result, is laid out as the kernels expect."""

    def admit(self) -> None:  # noqa: B027
        """Marks the point where the arguments have passed their checks, and nothing is allocated yet."""

    def enter(self, block: Block) -> None:  # noqa: B027
        """Marks the point where the program's own instructions, or those of a body, are about to run once."""

    def allow_interrupt(self) -> None:  # noqa: B027
        """Lets the user stop the call as an iteration begins, since the loop may never end."""

    def temporaries(self) -> AbstractContextManager[None]:
        """Surrounds each instruction. What the entries make for their own use can go at its end."""
        return nullcontext()

    # Memory.

    @abstractmethod
    def take_arena(self, nbytes: Value) -> Value:
        """The address, as an integer, of aligned memory that lasts until the call ends."""

    @abstractmethod
    def take_scratch(self, nbytes: Value) -> Value:
        """A pointer to aligned memory that lasts as a temporary."""

    @abstractmethod
    def allocate(self, buffer: Buffer) -> None:
        """Gives storage of its own to a buffer that is not in the arena."""

    @abstractmethod
    def store_address(self, buffer: Buffer, place: Value) -> None:
        """Writes to `place` where a buffer begins that is not in the arena."""

    @abstractmethod
    def deallocate(self, value: HostValue) -> None: ...

    # Work that is not a kernel.

    @abstractmethod
    def view(self, instruction: View) -> None: ...

    @abstractmethod
    def fallback(self, instruction: CallAten) -> None: ...

    @abstractmethod
    def start(self, instruction: Start) -> None: ...

    @abstractmethod
    def wait(self, instruction: Wait) -> None: ...

    # Errors.

    @abstractmethod
    def fail_overflow(self) -> None:
        """Leaves with the error for a size that does not fit 64 bits."""

    @abstractmethod
    def fail_checks(self, checks: Sequence[SizeCheck]) -> None:
        """Leaves with the error for these checks, of which at least one does not hold."""

    @abstractmethod
    def fail_launch(self, launches: Sequence[Launch], fault: Value) -> None:
        """Leaves with a kernel's error. `fault` has the launch's number in its upper half, and the status below."""


class DeviceServices(Services):
    """The services of a program whose kernels all run on a GPU, where a launch joins a queue and needs no threads."""

    @abstractmethod
    def queue(self, launch: Launch, addresses: Sequence[Value]) -> None:
        """Queues a launch on the GPU. `addresses` are those of its inputs and outputs."""


class ThreadServices(ABC):
    """The requests of the code that runs parallel regions, which all host functions share."""

    @abstractmethod
    def parallel_for(self, count: Value, body: Value, context: Value) -> None:
        """Calls `body(begin, end, context)` on ranges that cover `range(count)`, and waits for them all."""

    @abstractmethod
    def yield_thread(self, builder: Builder) -> None: ...

    def working(self, work: Value) -> AbstractContextManager[None]:
        """Surrounds a region, in which no other service of the call is used."""
        return nullcontext()

    def profiled(self, name: Value, is_wanted: Value) -> AbstractContextManager[None]:
        """Surrounds a launch."""
        return nullcontext()
