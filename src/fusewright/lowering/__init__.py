"""Rule tables from ATen to the loop IR. Importing a family's module registers its rules."""

from fusewright.lowering import (  # noqa: F401
    activations,
    attention,
    collectives,
    contractions,
    creation,
    distances,
    indexing,
    movement,
    norms,
    ordering,
    patches,
    pointwise,
    pooling,
    random,
    reductions,
    sampling,
    scans,
    scatter,
    traced_prims,
)
