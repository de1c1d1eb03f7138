"""What `torch.compile` passes on as `mode` and `options`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from fusewright.support.errors import OptionError

# The last two tune. The others choose among Inductor's strategies, and let a program switch backends unchanged.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

BFLOAT16 = "bfloat16"
QUANTIZE_FORMATS = ("int8", "int4", BFLOAT16)
Quantize: TypeAlias = str | Callable[[str], str | None] | None


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    narrow_weights: bool = True
    quantize: Quantize = None


def check_quantize(quantize: object) -> None:
    is_format = isinstance(quantize, str) and quantize in QUANTIZE_FORMATS
    if not (quantize is None or is_format or callable(quantize)):
        known = ", ".join(map(repr, QUANTIZE_FORMATS))
        raise OptionError(f"unknown format {quantize!r}; quantize takes {known}, or a function of a weight's name")


def parse_options(mode: str | None, given: Mapping[str, Any] | None) -> Options:
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}; the known ones are {', '.join(MODES)}")
    known = [field.name for field in fields(Options)]
    for name, value in (given or {}).items():
        if name not in known:
            raise OptionError(f"unknown option {name!r}; the known ones are {', '.join(known)}")
        if name == "quantize":
            check_quantize(value)
        elif not isinstance(value, bool):
            raise OptionError(f"the option {name!r} takes True or False, not {value!r}")
    options = Options(**(given or {}))
    if options.quantize is not None and not options.freeze:
        raise OptionError("the option 'quantize' rounds the weights once, so it needs 'freeze': True")
    return options
