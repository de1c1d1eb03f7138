"""Which route each seed's program takes into Fusewright, and on what sort of input."""

import random
from dataclasses import dataclass

FAMILY = 16  # so many seeds in a row share a target and a route, but for a last one with dynamic sizes
BACKEND, GRADIENTS, FREEZE = "backend", "gradients", "freeze"
PROGRAM, ARCHIVE, RECOMPILED = SERVED = "Program", "archive", "recompiled archive"

_STATIC_SHARES = {BACKEND: 66, GRADIENTS: 8, FREEZE: 12, PROGRAM: 7, ARCHIVE: 5, RECOMPILED: 2}
_DYNAMIC_SHARES = {BACKEND: 45, GRADIENTS: 6, FREEZE: 6, PROGRAM: 25, ARCHIVE: 14, RECOMPILED: 4}
_FAMILIES_PER_DYNAMIC = 2  # tracing with symbols costs ten times as much
_NON_FINITE_SHARE = 0.15


@dataclass(frozen=True)
class Kind:
    route: str = BACKEND
    dynamic: bool = False
    non_finite: bool = False

    def __str__(self):
        return f"{self.route}, {'dynamic' if self.dynamic else 'static'}"


def kind_of(seed):
    family, place = divmod(seed, FAMILY)
    dynamic = place == FAMILY - 1 and random.Random(f"dynamic {family}").randrange(_FAMILIES_PER_DYNAMIC) == 0
    shares = _DYNAMIC_SHARES if dynamic else _STATIC_SHARES
    (route,) = random.Random(f"route {family} {dynamic}").choices(list(shares), list(shares.values()))
    return Kind(route, dynamic, route != GRADIENTS and random.Random(f"values {seed}").random() < _NON_FINITE_SHARE)
