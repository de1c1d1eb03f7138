"""The compile-time choices that turn a kernel's source into one binary."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.gpu.codegen.blocks import UNIT, Blocks
from fusewright.gpu.codegen.emit import TritonFunction


@dataclass(frozen=True)
class Variant:
    """What one binary of a kernel assumes of its calls: a tile, the width of indices, and what is aligned."""

    blocks: Blocks
    is_wide: bool
    is_aligned: bool  # the address of every buffer that the kernel walks
    multiples: tuple[bool, ...]  # each symbol

    def constants(self, narrow: object, wide: object) -> dict[str, object]:
        blocks = self.blocks
        lengths = {f"BLOCK{number}": length for number, length in enumerate(blocks.lengths)}
        return {
            "INDEX": wide if self.is_wide else narrow,
            "HOLDS_ROWS": blocks.holds_rows,
            "ROWS": blocks.rows,
            **lengths,
        }


def variant_for(function: TritonFunction, values: Sequence[int], *, is_aligned: bool) -> Variant:
    sizes = function.sizes(values)
    shape = function.shape
    return Variant(shape.blocks(sizes), shape.is_wide(sizes), is_aligned, tuple(each % UNIT == 0 for each in values))


def typical_variant(function: TritonFunction) -> Variant:
    """The variant for the sizes that the kernel was traced with."""
    return variant_for(function, [symbol.hint for symbol in function.symbols], is_aligned=True)
