"""Mathematical functions as inline vector code. docs/numerics.md gives their methods and errors."""

from fusewright.cpu.math.exponential import exp_nonpositive

__all__ = ["exp_nonpositive"]
