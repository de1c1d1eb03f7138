"""A file for each family of ops. Importing one registers its rules."""

from fusewright.lowering.rules import (  # noqa: F401
    activations,
    attention,
    collectives,
    contractions,
    convolution,
    creation,
    distances,
    images,
    indexing,
    movement,
    norms,
    ordering,
    pointwise,
    quantised,
    random,
    reductions,
    scans,
    scatter,
)
