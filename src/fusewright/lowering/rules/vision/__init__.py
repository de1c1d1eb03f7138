"""The ops of object detectors. torchvision's are known by name, so that it need not be installed."""

from fusewright.lowering.rules.vision import roi_align, suppression  # noqa: F401
