"""The scalar operations of the loop IR.

Operands share one dtype, which is also the result's unless noted. Every operation is total: it
gives some value for any operands and never traps. float16 and bfloat16 are storage types, so they
meet only LOAD, CONST, CAST and WHERE.
"""

from enum import IntFlag, StrEnum, auto


class Op(StrEnum):
    # Leaves.
    CONST = auto()
    LOAD = auto()
    INDEX = auto()  # an index expression as an int64
    NONNEGATIVE = auto()  # whether an index expression is >= 0

    CAST = auto()  # as Tensor.to; float to integer truncates, and anything to bool is != 0
    WHERE = auto()  # (bool, a, b)
    NONZERO_DIVISOR = auto()  # its integer operand, after reporting Fault.ZERO_DIVISOR for a zero

    # Integers (wrapping) and floats.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    NEG = auto()
    ABS = auto()
    MAXIMUM = auto()  # keeps a NaN from either side; also takes bools
    MINIMUM = auto()
    FMOD = auto()  # exact remainder with the dividend's sign
    POW = auto()  # as torch.pow of two tensors

    # To bool; also take bools.
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()

    # Integers and bools.
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()

    # Integers.
    TRUNC_DIV = auto()
    SHIFT_LEFT = auto()  # as torch.bitwise_left_shift, for any count
    SHIFT_RIGHT = auto()
    RANDOM_BITS = auto()  # 64 bits from a counter-based generator, for an int64 seed and an int64 counter

    # Floats.
    DIV = auto()
    FMA = auto()  # a * b + c, rounded once where the target can
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()  # halves go to even
    COPYSIGN = auto()
    PAIR_BFLOAT16 = auto()  # the bits of two float32 that are exact in bfloat16, in one; the first lies low
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    SIGMOID = auto()
    TANH = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()


COMPARISONS = frozenset({Op.EQ, Op.NE, Op.LT, Op.LE})

TRANSCENDENTALS = frozenset(
    {
        *(Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.POW),
        *(Op.SIGMOID, Op.TANH, Op.ERF, Op.SINH, Op.COSH, Op.ASINH, Op.ACOSH, Op.ATANH),
        *(Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2),
    }
)


def cost(op: Op) -> int:
    """Roughly how many simple vector instructions the operation takes."""
    if op is Op.RANDOM_BITS:
        return 80
    if op in TRANSCENDENTALS or op in (Op.FMOD, Op.TRUNC_DIV):
        return 16
    if op in (Op.DIV, Op.SQRT):
        return 6
    return 0 if op is Op.CONST else 1


class Fault(IntFlag):
    """Bits of the status that a kernel returns."""

    BAD_INDEX = 1
    ZERO_DIVISOR = 2
