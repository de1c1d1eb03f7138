"""A file for each family of ops. Importing one registers its rules."""

from fusewright.lowering.rules import (  # noqa: F401
    activations,
    attention,
    collectives,
    contractions,
    convolution,
    creation,
    distances,
    indexing,
    movement,
    norms,
    ordering,
    patches,
    pointwise,
    pooling,
    quantised,
    random,
    reductions,
    sampling,
    scans,
    scatter,
)
