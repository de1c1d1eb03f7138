"""Rule tables from ATen to the loop IR. Importing a family's module registers its rules."""

from fusewright.lowering import (  # noqa: F401
    activations,
    attention,
    contractions,
    creation,
    indexing,
    movement,
    norms,
    pointwise,
    pooling,
    random,
    reductions,
    scans,
    scatter,
    traced_prims,
)
