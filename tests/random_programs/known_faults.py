"""Known faults of PyTorch's tracing.

A failure counts as one of them only if `aot_eager` fails in the same way, and the fault's test fits.
"""

import re

import torch

_TRANSPOSED_CONVOLUTION = re.compile(r"F\.conv_transpose\dd\((\w+),")
_UPDATE = re.compile(r"^(\w+)(?:\[.*\] = |\.\w+_\()")


def _named_values(pattern, program):
    values = program.values_in(0)
    return [values[found[1]] for line in program.lines if (found := pattern.search(line))]


def _is_about_layout(messages):
    return all(place.endswith(("strides", "aliasing")) for place in messages)


def _closes_gaps(program, messages):
    targets = _named_values(_UPDATE, program)
    return _is_about_layout(messages) and any(each.stride() != torch.empty_like(each).stride() for each in targets)


def _refuses_an_empty_image(program, messages):
    images = _named_values(_TRANSPOSED_CONVOLUTION, program)
    is_refused = all("Output size is too small" in message for message in messages.values())
    return is_refused and any(each.numel() == 0 for each in images)


_KNOWN = {
    "tracing closes the gaps of an intermediate that is updated in place": _closes_gaps,
    "tracing refuses a transposed convolution of no pixels": _refuses_an_empty_image,
}


def known_fault(program, messages):
    """The name of the fault that explains `messages`, which say what is wrong at each place, or None."""
    return next((name for name, explains in _KNOWN.items() if explains(program, messages)), None)
