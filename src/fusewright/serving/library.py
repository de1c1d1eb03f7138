"""Hands a program to `standalone/`, to be built into a library."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from fusewright.capture.export.enumeration import Enumeration
from fusewright.serving.instance import Instance, plain_inference, tracing


def build_library(
    instance: Instance,
    out: str | os.PathLike[str],
    target: str | None,
    name: str,
    language_model: Mapping[str, Any] | None = None,
) -> None:
    """A program keeps no source, so its versions are traced again."""
    from fusewright.standalone.build import Destination, Source, build  # which a program that only runs never needs

    to, winners = Destination.of(out, target, name), instance.executables.winners
    with tracing.held, torch.inference_mode(False), plain_inference():
        found = Enumeration(instance.model)
        build(
            Source(instance.model, found.versions, found.state, found.gap, winners, instance.threads, language_model),
            to,
        )
