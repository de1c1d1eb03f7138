"""What Triton compiles for."""

import functools
import importlib.util
import re
import warnings
from dataclasses import dataclass

import torch

from fusewright.support.errors import OptionError

# PyTorch gives the GPUs of both vendors this type.
DEVICE_TYPE = "cuda"
NAME_FORMS = ("triton-interpreter", "cuda:sm_NN", "hip:gfxNNN")
_INSTALL = "install it with `pip install triton`"
_NAME = re.compile(r"triton-interpreter|cuda:sm_\d{2,3}|hip:gfx\d{1,2}[0-9a-f]{2}")


@dataclass(frozen=True)
class GpuTarget:
    """A vendor and an architecture, such as `cuda:sm_90`, or Triton's interpreter."""

    name: str

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]

    @property
    def architecture(self) -> int | str:
        name = self.name.partition(":")[2]
        return int(name.removeprefix("sm_")) if self.backend == "cuda" else name

    @property
    def warp_size(self) -> int:
        return 64 if self.name.startswith("hip:gfx9") else 32


INTERPRETER = GpuTarget("triton-interpreter")


def is_gpu(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def warn_of_missing_triton() -> None:
    _warn(f"Triton is missing: {_INSTALL}")


@functools.cache
def warn_of_unserved(obstacle: str) -> None:
    _warn(obstacle)


def _warn(reason: str) -> None:
    warnings.warn(f"ops on the GPU run unfused through ATen, because {reason}", stacklevel=1)


def named_target(name: str) -> GpuTarget | None:
    """The GPU target of this name, or None for a name that is not a GPU's."""
    if not _NAME.fullmatch(name):
        return None
    if not has_triton():
        raise OptionError(f"the target {name!r} needs Triton: {_INSTALL}")
    return GpuTarget(name)


@functools.cache
def target_of(device: torch.device) -> GpuTarget:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return GpuTarget(f"hip:{properties.gcnArchName.partition(':')[0]}")
    return GpuTarget(f"cuda:sm_{properties.major}{properties.minor}")
