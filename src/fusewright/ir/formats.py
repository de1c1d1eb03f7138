"""The number formats that contractions multiply in.

An instruction for narrow operands sums several terms at once, so it takes them side by side in a *word* that is as wide
as the sum. Both operands of a contraction hold such words, and its depth counts them:

    float32, k-step 1:  | a0 | a1 | a2 | a3 |            int8, k-step 4:  | a0 a1 a2 a3 | a4 a5 a6 a7 |

Blocking, micro-panels and prefetching therefore see only words. Packing terms into words is an ordinary definition,
which fuses into its producer, or under `freeze` is done once.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusewright.ir import expr
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op


@dataclass(frozen=True)
class NumberFormat:
    """`pack` makes a word, in the accumulator's dtype, of `k_step` consecutive terms in the operands' dtype.

    A product adds `rhs_offset` to each term of its right operand.
    """

    name: str
    operand: torch.dtype
    accumulator: torch.dtype
    k_step: int = 1
    pack: Callable[[Sequence[Expr]], Expr] = operator.itemgetter(0)
    rhs_offset: int = 0


FLOAT32 = NumberFormat("float32", torch.float32, torch.float32)
FLOAT64 = NumberFormat("float64", torch.float64, torch.float64)


def _four_bytes(terms: Sequence[Expr]) -> Expr:
    shifted = (expr.apply(Op.SHIFT_LEFT, term.to(torch.int32) & 0xFF, 8 * at) for at, term in enumerate(terms))
    return functools.reduce(Expr.__or__, shifted)


def _two_halves(terms: Sequence[Expr]) -> Expr:
    return expr.apply(Op.PAIR_BFLOAT16, *(term.to(torch.bfloat16).to(torch.float32) for term in terms))


BFLOAT16 = NumberFormat("bfloat16", torch.bfloat16, torch.float32, 2, _two_halves)
# The right operand is int8 in both. Instructions take one operand unsigned, so beside int8 it is raised by 128.
UINT8 = NumberFormat("uint8", torch.uint8, torch.int32, 4, _four_bytes)
INT8 = NumberFormat("int8", torch.int8, torch.int32, 4, _four_bytes, rhs_offset=128)
# By the dtype that a product's left operand computes in, which for the 16-bit floats is float32.
FORMATS = {each.operand: each for each in (FLOAT32, FLOAT64, UINT8, INT8)}
