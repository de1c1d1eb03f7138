"""A file for each family of ops. Importing one registers its rules."""

from fusewright.lowering.rules import (  # noqa: F401
    activations,
    attention,
    bags,
    collectives,
    contractions,
    convolution,
    creation,
    distances,
    experts,
    images,
    indexing,
    movement,
    norms,
    ordering,
    pointwise,
    quantised,
    random,
    recurrent,
    reductions,
    scans,
    scatter,
    vision,
)
from fusewright.lowering.rules.counted import masks, packed_rows, repeats, rows, unique  # noqa: F401
