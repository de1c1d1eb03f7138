"""Makes a compiled graph callable, for the backend and for a `Program` alike."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright.cpu.codegen import describe
from fusewright.gpu.device.kernels import GpuKernel, compile_ahead
from fusewright.gpu.device.native import NativeGpuProgram, can_be_native
from fusewright.gpu.device.runner import GpuInterpreter
from fusewright.gpu.targets import INTERPRETER
from fusewright.host.ir import HostProgram
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import module_text
from fusewright.pipeline import Compilation
from fusewright.runtime import library
from fusewright.runtime.cpython.accept import Acceptance
from fusewright.runtime.cpython.program import NativeProgram, NativeSource
from fusewright.runtime.cpython.support import find_support
from fusewright.runtime.frozen import Freezing, FrozenProgram, Runner
from fusewright.runtime.interpreter import Interpreter
from fusewright.support.errors import CompileError, OptionError


class LoadedProgram:
    """A host program with its kernels in memory. It runs as `native` code where it can, and else is `interpreted`.

    `gpu_kernels` is None unless it has buffers on a GPU. `passed` and `acceptance` are as for `NativeProgram`.
    """

    def __init__(
        self,
        host: HostProgram,
        kernels: library.KernelCode,
        gpu_kernels: Mapping[str, GpuKernel] | None,
        *,
        trusts_layouts: bool,
        may_be_native: bool = True,
        passed: int | None = None,
        acceptance: Acceptance | None = None,
    ) -> None:
        self.native: NativeProgram | None = None
        self.on_gpu: GpuInterpreter | None = None
        self.native_on_gpu: NativeGpuProgram | None = None
        self._host = host
        self._trusts_layouts = trusts_layouts
        self._addresses: Mapping[str, int]
        support = find_support() if may_be_native else None
        if gpu_kernels is None and support is not None:
            self.native = NativeProgram(
                host, kernels, support, trusts_layouts=trusts_layouts, passed=passed, acceptance=acceptance
            )
            self._addresses = self.native.kernels
        else:
            self._addresses = library.load(kernels) if kernels.names else {}
        if gpu_kernels is not None:
            self.on_gpu = GpuInterpreter(host, self._addresses, gpu_kernels, trusts_layouts=trusts_layouts)
            if support is not None and can_be_native(self.on_gpu):
                self.native_on_gpu = NativeGpuProgram(self.on_gpu, kernels, support)

    def interpreted(self) -> Interpreter:
        return self.on_gpu or Interpreter(self._host, self._addresses, trusts_layouts=self._trusts_layouts)

    def folder(self, folding: HostProgram) -> Runner:
        """Runs the program that folds frozen weights, whose kernels are among this one's."""
        return self.on_gpu.once(folding) if self.on_gpu else Interpreter(folding, self._addresses, trusts_layouts=True)


def load(compilation: Compilation, *, trusts_layouts: bool, autotunes: bool = False) -> Runner:
    """Makes a graph callable. The result keeps machine code, but no source, and no host program if that is native."""
    on_gpu = gpu_kernels(compilation, autotunes=autotunes)
    loaded = LoadedProgram(compilation.host, kernel_code(compilation), on_gpu, trusts_layouts=trusts_layouts)
    main = loaded.native.boxed() if loaded.native else loaded.native_on_gpu or loaded.interpreted()
    if (freezing := compilation.freezing) is None:
        return main
    return FrozenProgram(main, loaded.folder(freezing.folding), freezing)


@dataclass(frozen=True)
class StoredCode:
    """All that a graph for the CPU is loaded from, in a form that can be pickled."""

    kernel_names: Sequence[str]
    identity: bytes
    kernels: bytes
    host: NativeSource
    freezing: Freezing | None

    def load(self) -> Runner:
        """Makes the graph callable, in another process than the one that compiled it."""
        kernels = library.kernels_from_disk(self.kernels, self.kernel_names, self.identity)
        support = find_support()
        assert support is not None, "the code was made by the same Python and PyTorch"
        return _with_folding(NativeProgram.from_source(self.host, kernels, support), self.freezing)


def _with_folding(native: NativeProgram, freezing: Freezing | None) -> Runner:
    if freezing is None:
        return native.boxed()
    return FrozenProgram(native.boxed(), Interpreter(freezing.folding, native.kernels, trusts_layouts=True), freezing)


def load_and_keep(
    compilation: Compilation, *, trusts_layouts: bool, autotunes: bool
) -> tuple[Runner, StoredCode | None]:
    """Loads a graph, and also gives what it can be loaded from again, unless it is for a GPU or is interpreted."""
    if compilation.placement is not None or (support := find_support()) is None:
        return load(compilation, trusts_layouts=trusts_layouts, autotunes=autotunes), None
    kernels = kernel_code(compilation)
    sources = list[NativeSource]()
    native = NativeProgram(compilation.host, kernels, support, trusts_layouts=trusts_layouts, keep=sources.append)
    stored = StoredCode(kernels.names, kernels.identity, kernels.kept(), sources[0], compilation.freezing)
    return _with_folding(native, compilation.freezing), stored


def interpreter(compilation: Compilation) -> Interpreter:
    """The reference for what `load` makes of a graph that has no frozen weights."""
    parts = compilation.host, kernel_code(compilation), gpu_kernels(compilation)
    return LoadedProgram(*parts, trusts_layouts=False, may_be_native=False).interpreted()


def kernel_code(compilation: Compilation) -> library.KernelCode:
    target = compilation.target
    names = [source.handle.name for source in compilation.kernels]
    if not target.runs_here:
        raise OptionError(f"this machine cannot run code for the target {target.name!r}")
    text = module_text(source.function for source in compilation.kernels)
    return library.kernels_from_source(text, names, target, lambda text, _: _assemble(text, compilation))


def _assemble(text: str, compilation: Compilation) -> bytes:
    try:
        return object_code(text, compilation.target)
    except RuntimeError:
        for source in compilation.kernels:
            try:
                object_code(source.text, compilation.target)
            except RuntimeError as error:
                culprit = f"{source.handle.name} for {describe(source.origins)}"
                raise CompileError(f"LLVM rejects {culprit}: {error}") from error
        raise


def gpu_kernels(compilation: Compilation, *, autotunes: bool = False) -> dict[str, GpuKernel] | None:
    """Compiles a graph's Triton kernels. It gives None if no tensor goes through Triton."""
    if (placement := compilation.placement) is None:
        return None
    if placement.stand_in not in (None, INTERPRETER):
        name = placement.stand_in.name
        raise OptionError(f"only `explain` takes the target {name!r}; to run on a GPU, put the tensors there")
    autotunes = autotunes or os.environ.get("FUSEWRIGHT_AUTOTUNE", "0") not in ("", "0")
    kernels = {
        source.handle.name: GpuKernel(source, placement.target_for(source.device), autotunes=autotunes)
        for source in compilation.gpu_kernels
    }
    compile_ahead(list(kernels.values()))
    return kernels
