"""The errors that are Fusewright's own."""


class FusewrightError(RuntimeError):
    """Base of every error that Fusewright itself raises."""


class CompileError(FusewrightError):
    """The compiler failed on a graph that it should have handled."""


class VerificationError(CompileError):
    """An IR broke one of its invariants."""


class OptionError(FusewrightError, ValueError):
    """An option, mode or target that Fusewright does not know."""


class KernelIndexError(FusewrightError, IndexError):
    """A kernel met an index outside its dimension."""


class KernelZeroDivisionError(FusewrightError, ZeroDivisionError):
    """A kernel met an integer division by zero."""
