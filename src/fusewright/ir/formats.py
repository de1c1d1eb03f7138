"""The number formats that contractions multiply in.

An instruction for narrow operands sums several terms at once, so it takes them side by side in a *word* that is as wide
as the sum. Both operands of a contraction hold such words, and its depth counts them:

    float32, k-step 1:  | a0 | a1 | a2 | a3 |            int8, k-step 4:  | a0 a1 a2 a3 | a4 a5 a6 a7 |

Blocking, micro-panels and prefetching therefore see only words. Packing terms into words is an ordinary definition,
which fuses into its producer, or under `freeze` is done once.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusewright.ir.expr import Expr


@dataclass(frozen=True)
class NumberFormat:
    """`pack` makes a word, in the accumulator's dtype, of `k_step` consecutive terms in the operands' dtype."""

    name: str
    operand: torch.dtype
    accumulator: torch.dtype
    k_step: int = 1
    pack: Callable[[Sequence[Expr]], Expr] = operator.itemgetter(0)


FLOAT32 = NumberFormat("float32", torch.float32, torch.float32)
FLOAT64 = NumberFormat("float64", torch.float64, torch.float64)
# By the dtype that a product computes in, which for the 16-bit floats is float32.
FORMATS = {each.operand: each for each in (FLOAT32, FLOAT64)}
