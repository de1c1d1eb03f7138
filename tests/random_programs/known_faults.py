"""Faults of PyTorch's tracing. One excuses a failure only if `aot_eager` fails in the same way, and its test fits."""

import re

_TRANSPOSED_CONVOLUTION = re.compile(r"F\.conv_transpose\dd\((\w+),")


def _refuses_an_empty_image(program, messages):
    values = program.values_in(0)
    images = [values[found[1]] for line in program.lines if (found := _TRANSPOSED_CONVOLUTION.search(line))]
    is_refused = all("Output size is too small" in message for message in messages.values())
    return is_refused and any(each.numel() == 0 for each in images)


_KNOWN = {
    "tracing refuses a transposed convolution of no pixels": _refuses_an_empty_image,
}


def known_fault(program, messages):
    """The name of the fault that explains `messages`, which say what is wrong at each place, or None."""
    return next((name for name, explains in _KNOWN.items() if explains(program, messages)), None)
