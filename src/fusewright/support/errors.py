"""The errors that are Fusewright's own."""


class FusewrightError(RuntimeError):
    """Base of every error that Fusewright itself raises."""


class CompileError(FusewrightError):
    """The compiler failed on a graph that it should have handled."""


class VerificationError(CompileError):
    """An IR broke one of its invariants."""


class OptionError(FusewrightError, ValueError):
    """An option, mode or target that Fusewright does not know."""


class VersionError(FusewrightError):
    """The installed PyTorch lacks something that Fusewright needs."""


class WeightError(FusewrightError, ValueError):
    """A weight cannot be put in the format that was asked for."""


class KernelIndexError(FusewrightError, IndexError):
    """A kernel met an index outside its dimension."""


class KernelZeroDivisionError(FusewrightError, ZeroDivisionError):
    """A kernel met an integer division by zero."""


class SizeError(FusewrightError, IndexError, ValueError):
    """A call has sizes or integers that an op refuses. Eager raises one of the three classes, depending on the op."""


class AllocationError(FusewrightError):
    """A call needs more memory than the system will give."""


class CaptureError(FusewrightError):
    """A model could not be captured as one graph."""


class ArgumentError(FusewrightError, TypeError, ValueError):
    """A program was called with something that it was not compiled for."""


class BuildError(FusewrightError):
    """A program cannot be built into a library, as when it leaves an op to PyTorch."""


class ArchiveError(FusewrightError):
    """A program could not be saved, or a file is not an archive that this version can load."""
