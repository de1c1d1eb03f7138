"""What `torch.compile` passes on as `mode` and `options`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from fusewright.support.errors import OptionError

# The last two tune. The others choose among Inductor's strategies, and let a program switch backends unchanged.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    narrow_weights: bool = True


def parse_options(mode: str | None, given: Mapping[str, object] | None) -> Options:
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}; the known ones are {', '.join(MODES)}")
    known, chosen = [field.name for field in fields(Options)], {}
    for name, value in (given or {}).items():
        if name not in known:
            raise OptionError(f"unknown option {name!r}; the known ones are {', '.join(known)}")
        if not isinstance(value, bool):
            raise OptionError(f"the option {name!r} takes True or False, not {value!r}")
        chosen[name] = value
    return Options(**chosen)
