"""Ops that read windows or points of images."""

from fusewright.lowering.rules.images import patches, pooling, sampling  # noqa: F401
