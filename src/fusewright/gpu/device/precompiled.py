"""A GPU kernel that has all its binaries before its first launch, so that a Program never compiles in a call."""

from dataclasses import replace

from fusewright.gpu.codegen.emit import TritonFunction
from fusewright.gpu.codegen.generator import TritonSource
from fusewright.gpu.codegen.variants import Variant, typical_variant, variant_for
from fusewright.gpu.device.kernels import GpuKernel, Plan
from fusewright.gpu.device.streams import Stream
from fusewright.gpu.targets import INTERPRETER
from fusewright.ir.algebra.index import symbols

_LARGE_SIZE = 1024


class PrecompiledKernel(GpuKernel):
    """A kernel that chooses among three binaries, all made ahead.

    One is for the example, one for other sizes, and one also takes 64-bit indices and any address.
    """

    def __init__(self, source: TritonSource, kernel: GpuKernel) -> None:
        super().__init__(source, kernel.target, autotunes=False)
        self.compiled = kernel.compiled
        function = self.function
        self._typical = typical_variant(function)
        general = _for_any_size(function)
        safest = replace(general, is_wide=general.is_wide or bool(function.symbols), is_aligned=False)
        self._general = general, safest
        self._fitted = {each: self._fitting(each) for each in (self._typical, *self._general)}

    def _fitting(self, variant: Variant) -> Variant:
        while not self._fits(variant) and variant.blocks.rows > 1:
            variant = replace(variant, blocks=replace(variant.blocks, rows=variant.blocks.rows // 2))
        return variant

    def _plan(self, stream: Stream, words: list[int], values: tuple[int, ...], aligned: bool) -> Plan:
        wanted = variant_for(self.function, values, is_aligned=aligned)
        choices = (self._typical, *self._general) if wanted.blocks == self._typical.blocks else self._general
        variant = self._fitted[next(each for each in choices if _assumes_no_more(each, wanted))]
        return self._launcher(variant), self._programs(variant, values)


def precompiled(source: TritonSource, kernel: GpuKernel) -> GpuKernel:
    """The same kernel with all its binaries made ahead.

    Autotuning times binaries on a call's own data, so a kernel that was asked to do that is left as it is.
    """
    return kernel if kernel.target == INTERPRETER or kernel._autotunes else PrecompiledKernel(source, kernel)


def _for_any_size(function: TritonFunction) -> Variant:
    shape = function.shape
    variant = variant_for(function, [max(each.hint, _LARGE_SIZE) for each in function.symbols], is_aligned=True)
    # A row that is held must fit its block, but one that is looped over may have any length.
    varies = any(symbols(length) for number, length in enumerate(shape.lengths) if number != shape.spread)
    blocks = replace(variant.blocks, holds_rows=False) if varies else variant.blocks
    is_wide = typical_variant(function).is_wide
    return Variant(blocks, is_wide, is_aligned=True, multiples=(False,) * len(function.symbols))


def _assumes_no_more(variant: Variant, wanted: Variant) -> bool:
    """Whether `variant` is right for every call that `wanted` is."""
    multiples = all(promised <= holds for promised, holds in zip(variant.multiples, wanted.multiples, strict=True))
    return multiples and variant.is_aligned <= wanted.is_aligned and variant.is_wide >= wanted.is_wide
