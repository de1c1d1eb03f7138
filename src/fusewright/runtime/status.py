"""What the runtime holds, and how to make it let go."""

from fusewright.runtime import arenas, frozen, library, outputs
from fusewright.runtime.counters import NAMES, totals
from fusewright.support.shared_lock import lock


def stats() -> dict[str, int]:
    """The runtime's own counters: arenas, the output pool, machine code and cache hits."""
    with lock:
        return {
            **{name: getattr(totals, name) for name in NAMES},
            **arenas.stats(),
            **outputs.stats(),
            **library.stats(),
            "packed_weight_bytes": frozen.packed_bytes(),
        }


def empty_cache() -> None:
    """Returns idle arenas and pooled outputs to the system. Tensors in use are not affected."""
    arenas.empty_cache()
    outputs.empty_cache()
