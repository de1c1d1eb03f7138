"""Hands a program to `standalone/`, to be built into a library."""

import os

import torch

from fusewright.serving.instance import Instance, plain_inference, tracing
from fusewright.standalone.language_model import LanguageModel


def build_library(
    instance: Instance,
    out: str | os.PathLike[str],
    target: str | None,
    name: str,
    language_model: LanguageModel | None = None,
) -> None:
    """Writes a library for the weights that the instance has now."""
    from fusewright.standalone.build import Destination, Source, build  # which a program that only runs never needs

    to = Destination.of(out, target, name)
    source = Source(instance.model, instance.executables.winners, instance.threads, language_model)
    with tracing.held, torch.inference_mode(False), plain_inference():
        build(source, to)
