"""A host program and its kernels, linked and callable."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.host.ir import HostProgram
from fusewright.llvm.builder import Function, module_text
from fusewright.runtime import library
from fusewright.runtime.cpython.accept import ACCEPTS, Acceptance, emit_accepts
from fusewright.runtime.cpython.entries import Form, Own
from fusewright.runtime.cpython.services import RUN, CPythonServices, HostCode
from fusewright.runtime.cpython.support import Support
from fusewright.support.torch_private import storage_of

_NO_LIMIT = 1 << 31


@dataclass(frozen=True)
class NativeSource:
    """A host program as LLVM, with the objects that it refers to. It checks its own arguments if it has `ACCEPTS`."""

    text: str
    entries: Sequence[str]
    bound: tuple[object, ...]
    arguments: int
    slots: int
    owns_arguments: bool

    @classmethod
    def of(cls, program: HostProgram, passed: int, code: HostCode, checks: Sequence[Function] = ()) -> "NativeSource":
        text = module_text([*code.functions, *checks])
        entries = [RUN, *(each.name for each in checks)]
        return cls(text, entries, tuple(code.bound), passed, code.slots, program.owns_inputs)


class NativeProgram:
    """A linked host program. It keeps machine code and the objects that this refers to, but not the host IR.

    With `passed`, later inputs are bound ahead, and a call may give tensors for the results. With `acceptance`, the
    code can check its own arguments. `keep` is handed what `from_source` can make another from.
    """

    def __init__(
        self,
        program: HostProgram,
        kernels: library.KernelCode,
        support: Support,
        *,
        trusts_layouts: bool,
        passed: int | None = None,
        acceptance: Acceptance | None = None,
        keep: Callable[[NativeSource], None] = lambda _: None,
    ) -> None:
        count = len(program.inputs) if passed is None else passed
        code = CPythonServices(program, count, support, fills=passed is not None).emit(trusts_layouts=trusts_layouts)
        checks = [] if acceptance is None else [emit_accepts(program, count, acceptance, support)]
        source = NativeSource.of(program, count, code, checks)
        keep(source)
        self._link(source, kernels, support)

    @classmethod
    def from_source(cls, source: NativeSource, kernels: library.KernelCode, support: Support) -> "NativeProgram":
        program = cls.__new__(cls)
        program._link(source, kernels, support)
        return program

    def _link(self, source: NativeSource, kernels: library.KernelCode, support: Support) -> None:
        host = library.HostModule(source.text, source.entries, support.imports(source.text))
        self.kernels = library.load(kernels, host)
        self._support = support
        self._bound = source.bound
        accepts = self.kernels[ACCEPTS] if ACCEPTS in source.entries else 0
        self._header = [self.kernels[RUN], accepts, source.arguments, source.slots, source.owns_arguments]

    def _builtin(
        self, entry: str, bound: Sequence[Any], threads: int | None, form: Form, otherwise: object
    ) -> Callable[..., Any]:
        header = array("q", [*self._header, threads or _NO_LIMIT, form]).tobytes()
        # Asking each weight for its address would cost a decoding step a twentieth of its time.
        places = (each.data_ptr() if storage_of(each) is not None else 0 for each in bound)
        addresses = [array("Q", places).tobytes()] if bound else []
        own = {Own.HEADER: header, Own.BOUND: [(*bound, *addresses, *self._bound)], Own.OTHERWISE: otherwise}
        return self._support.builtin(entry, (*own.values(), self.kernels))

    def boxed(self, bound: Sequence[Any] = (), threads: int | None = None) -> Callable[..., list[Any]]:
        """The program as a builtin that takes a list of arguments, and returns a list of results."""
        return self._builtin("boxed", bound, threads, Form.LIST, None)

    def positional(
        self, bound: Sequence[Any], threads: int | None, form: Form, otherwise: Callable[..., Any]
    ) -> Callable[..., Any]:
        """The program as a builtin that takes the arguments themselves.

        A call that does not fit goes to `otherwise`.
        """
        assert ACCEPTS in self.kernels, "it was compiled without acceptance"
        return self._builtin("positional", bound, threads, form, otherwise)


def take_bound(builtin: Any, other: Any) -> None:
    """Has later calls of a builtin read the inputs that are bound to another of the same program."""
    builtin.__self__[Own.BOUND][0] = other.__self__[Own.BOUND][0]
