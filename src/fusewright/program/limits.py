"""The most that an archive may hold. `save` and `load` apply the same limits, which docs/archive.md lists."""

JSON_BYTES = 1 << 30
JSON_DEPTH = 256
# Together, the members of a file may unpack to this many times its size, plus the slack.
UNPACKED_FACTOR = 4
UNPACKED_SLACK_BYTES = 16 << 20
THREADS = (1 << 63) - 1

NODES = 200_000
SUBGRAPH_DEPTH = 16
# Of the arguments, of the weights, and of the results.
LEAVES = 200_000
NAME_LENGTH = 1 << 16
ALL_NAMES_LENGTH = 1 << 26
# What one node takes or returns, and the steps that it unrolls to.
ITEMS = 1 << 16

RANK = 64
SIZE = (1 << 63) - 1
TENSOR_BYTES = 1 << 40
# Unlike other tensors, a result is never fused away. It may be this many times the size of all inputs, plus the slack.
RESULT_FACTOR = 1 << 16
RESULT_SLACK_BYTES = 2 << 30

SPECIALISED = 8
CASES = 16
SYMBOLS = 1024
CONDITIONS = 10_000
FORMULA_LENGTH = 1 << 14
FORMULA_DEPTH = 200
FORMULA_TERMS = 1 << 12
# Tracing multiplies polynomials in sizes out, which takes time exponential in this.
DEGREE = 32
INTEGER_BITS = 4096


class LimitError(ValueError):
    """Whoever knows which archive or call is at fault turns this into a FusewrightError."""


def require(count: int, limit: int, what: str) -> None:
    if count > limit:
        shown = f"{count:,}" if count < 1 << 64 else "at least 2**64"
        raise LimitError(f"{what} is {shown}, and the limit is {limit:,}")
