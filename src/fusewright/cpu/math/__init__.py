"""Mathematical functions as inline vector code."""

from fusewright.cpu.math.lanewise import libm
from fusewright.cpu.values import Value


def exp_nonpositive(x: Value) -> Value:
    return libm("exp", x)
