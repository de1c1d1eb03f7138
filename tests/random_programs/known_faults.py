"""Faults of PyTorch's tracing. One excuses a failure only if `aot_eager` fails in the same way, and its test fits."""

import re

_MASKED_OR_INDEXED_WRITE = re.compile(r"(\w+)\.(masked_fill_|scatter_|index_copy_)\(")
_FAILED_VIEW = re.compile(r"Cannot view a tensor with shape|view size is not compatible")


def _loses_layout(program, messages):
    values = program.values_in(0)
    targets = [values[found[1]] for line in program.lines if (found := _MASKED_OR_INDEXED_WRITE.match(line))]
    is_about_layout = all(
        place.endswith(("strides", "aliasing")) or _FAILED_VIEW.search(message) for place, message in messages.items()
    )
    return is_about_layout and not all(each.is_contiguous() for each in targets)


_KNOWN = {
    "a masked or indexed write makes a tensor contiguous when traced": _loses_layout,
}


def known_fault(program, messages):
    """The name of the fault that explains `messages`, which say what is wrong at each place, or None."""
    return next((name for name, explains in _KNOWN.items() if explains(program, messages)), None)
