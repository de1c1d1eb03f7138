"""The number formats that contractions multiply in. `routines/operands.py` has the ways in which weights are stored.

An instruction for narrow operands sums several terms at once, so it takes them side by side in a *word* that is as wide
as the sum. The depth of a contraction counts words, so blocking, micro-panels and prefetching see nothing else:

    float32, k-step 1:  | a0 | a1 | a2 | a3 |            int8, k-step 4:  | a0 a1 a2 a3 | a4 a5 a6 a7 |

Packing terms into words is an ordinary definition, which fuses into its producer, or under `freeze` is done once.

In a *rounded* format, a group of terms shares a scale. Their words and that scale make a *record*, and the depth counts
records. A buffer has such a format as its type, and whatever is stored in it is rounded on the way.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op
from fusewright.ir.routines.quantised import GROUP, RECORD_WORDS, WORD_BYTES


@dataclass(frozen=True)
class NumberFormat:
    """What a micro-kernel multiplies: terms of the `operand` dtype, `k_step` to a word of the `accumulator` dtype."""

    name: str
    operand: torch.dtype
    accumulator: torch.dtype
    k_step: int = 1
    rhs_offset: int = 0  # a product adds it to each term of its right operand
    group: int = 1  # how many terms share a scale
    record_words: int = 1  # how many words such a group takes

    @property
    def is_rounded(self) -> bool:
        return self.group > 1

    def words_in_records(self, terms: Index) -> Index:
        """How many words so many terms take, once they are rounded."""
        return arith.ceil_div(terms, self.group) * self.record_words

    def pack(self, terms: Sequence[Expr]) -> Expr:
        """The word that holds `k_step` consecutive terms, of which the first is in its low bits."""
        if self.operand == torch.bfloat16:
            return expr.apply(Op.PAIR_BFLOAT16, *(term.to(torch.bfloat16).to(torch.float32) for term in terms))
        bits = 8 * self.operand.itemsize
        unsigned = [term.to(self.accumulator) & (1 << bits) - 1 for term in terms]
        shifted = (expr.apply(Op.SHIFT_LEFT, term, bits * at) for at, term in enumerate(unsigned))
        return functools.reduce(Expr.__or__, shifted)


FLOAT32 = NumberFormat("float32", torch.float32, torch.float32)
FLOAT64 = NumberFormat("float64", torch.float64, torch.float64)
BFLOAT16 = NumberFormat("bfloat16", torch.bfloat16, torch.float32, k_step=2)
# The right operand is int8 in both. Instructions take one operand unsigned, so beside int8 it is raised by 128.
UINT8 = NumberFormat("uint8", torch.uint8, torch.int32, k_step=4)
INT8 = NumberFormat("int8", torch.int8, torch.int32, k_step=4, rhs_offset=128)
# What a kernel rounds float32 operands to, if the precision allows. No buffer holds it.
INT16 = NumberFormat("int16", torch.int16, torch.int32, k_step=2)
# The activations that a quantised weight is multiplied by. `routines/quantised.py` draws their records.
ROUNDED_INT8 = NumberFormat(
    "rounded-int8", torch.int8, torch.float32, k_step=WORD_BYTES, group=GROUP, record_words=RECORD_WORDS
)
# By the dtype that a product's left operand computes in, which for the 16-bit floats is float32.
FORMATS = {each.operand: each for each in (FLOAT32, FLOAT64, UINT8, INT8)}
