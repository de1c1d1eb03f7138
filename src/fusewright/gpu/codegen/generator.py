"""Generates the Triton source of a graph's GPU kernels, once for each distinct text."""

from dataclasses import dataclass

import torch

from fusewright.gpu.codegen.emit import HEADER, TritonFunction, emit_kernel, pointer_names
from fusewright.gpu.codegen.schedule import schedule
from fusewright.ir.handle import KernelHandle
from fusewright.ir.kernel import Kernel
from fusewright.ir.ordered import Ordered
from fusewright.ir.origin import Origin, merge_origins
from fusewright.ir.printer import Printer
from fusewright.ir.steps import AnyKernel
from fusewright.support.errors import CompileError
from fusewright.support.trace import Trace

_MOST_OPS_IN_A_NAME = 4


@dataclass
class TritonSource:
    """One distinct GPU kernel. `origins` covers every step that launches it."""

    handle: KernelHandle
    function: TritonFunction
    loops: str
    origins: tuple[Origin, ...]
    device: torch.device

    @property
    def text(self) -> str:
        """A Python module, headed by the kernel's loops as a comment."""
        return self.loops + HEADER + self.function.text


class TritonGenerator:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_text: dict[object, TritonSource] = {}

    @property
    def sources(self) -> list[TritonSource]:
        return list(self._by_text.values())

    def generate(self, kernel: AnyKernel) -> KernelHandle:
        assert isinstance(kernel, Kernel | Ordered), "coverage.check leaves the others to ATen"
        ops = list(dict.fromkeys(origin.op.split(".")[1].strip("_") for origin in kernel.origins))
        name = "_".join([f"g{len(self._by_text)}", *ops[-_MOST_OPS_IN_A_NAME:]])
        device = kernel.outputs[0].device
        try:
            function = emit_kernel(name, kernel, schedule(kernel))
        except Exception as error:
            raise CompileError(
                f"cannot generate {name} for {', '.join(map(str, kernel.origins))}: {error!r}"
            ) from error
        key = function.text.replace(name, ""), function.pointers, device
        if (source := self._by_text.get(key)) is None:
            source = TritonSource(KernelHandle(name), function, _comment(name, kernel), (), device)
            self._by_text[key] = source
            self._trace.record(f"{name}.py", "kernel_code", lambda: source.text)
        source.origins = merge_origins(source.origins, kernel.origins)
        return source.handle


def _comment(name: str, kernel: Kernel | Ordered) -> str:
    names = pointer_names(kernel, ())
    printer = Printer(lambda buffer: names.setdefault(buffer, f"local{len(names)}"))
    parameters = [*map(printer.declaration, kernel.inputs + kernel.outputs), *(each.name for each in kernel.symbols)]
    return f"# {name}({', '.join(parameters)})\n" + "".join(f"#   {line}\n" for line in printer.kernel(kernel))
