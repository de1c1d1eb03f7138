"""All that compiling decided for one version of a model. It holds no weight and no machine code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright.host.ir import HostProgram
from fusewright.program.regions import Region
from fusewright.runtime.frozen import Freezing


@dataclass(frozen=True)
class VersionPlan:
    """The fields are those of Traced and Compilation."""

    host: HostProgram
    freezing: Freezing
    kernel_names: Sequence[str]
    region: Region
    mutated: Sequence[int]
    names: Mapping[str, str]
