"""The rule by which a compiled task agrees with eager. It is a trial on a few inputs, so it can only refuse."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fusewright.support.errors import CompileError
from fusewright.support.options import Quantize

# A few times what sound models show, and well under the 100% or more of an answer that has nothing to do with eager's.
_MOST_ERROR = {None: 0.002, "bfloat16": 0.05, "int8": 0.2, "int4": 0.6}
_TINY = 1e-12


def check_agreement(pairs: Iterable[tuple[Tensor, Tensor]], quantize: Quantize) -> float:
    """The largest error among pairs of a result and eager's: the norm of their difference, over that of eager's."""
    error = float(torch.stack([_error(*each) for each in pairs]).max())
    limit = _MOST_ERROR["int4" if callable(quantize) else quantize]
    if not error <= limit:
        advice = "; try a wider format for quantize, or none" if quantize else ""
        raise CompileError(
            f"the compiled model's results differ from eager's by {error:.2%}, and the limit is {limit:.1%}{advice}"
        )
    return error


def _error(got: Tensor, expected: Tensor) -> Tensor:
    if got.shape != expected.shape:
        raise CompileError(f"the compiled model gives sizes {list(got.shape)} where eager gives {list(expected.shape)}")
    # A token that both rule out has a logit of minus infinity.
    is_compared = ~(expected.isinf() & (got == expected))
    difference = (got.double() - expected.double())[is_compared]
    error: Tensor = difference.norm() / expected.double()[is_compared].norm().clamp(min=_TINY)
    return error
