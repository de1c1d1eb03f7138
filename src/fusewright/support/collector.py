"""Keeps Python's cycle collector from taking a large share of a compile.

Compiling makes millions of objects that live until it ends. At its usual thresholds the collector then walks the whole
heap, PyTorch's and the model's objects included, again and again, and finds next to nothing.
"""

import contextlib
import gc
from collections.abc import Iterator

from fusewright.support.shared_lock import lock

# The collector still runs, so that tensors in cycles are freed in a long compile.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the collector's threshold for a while. The outermost use restores it, unless the user has set another."""
    with lock:
        usual = gc.get_threshold()[0]
        is_raised = 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS
        if is_raised:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        with lock:
            if is_raised and gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
                gc.set_threshold(usual)
