import pytest
from host_programs import launch, planned, program, second_half, vector, vectors, write
from torch import neg

from fusewright.host.ir import Allocate, Deallocate
from fusewright.host.printer import host_text
from fusewright.host.verify import verify
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.program import Binding
from fusewright.support.errors import VerificationError

x, a, b, y = vectors("x a b y")
wide = vector("wide", 32)
half = second_half(a)

BROKEN = {
    "leak of a, b": ([Allocate(b), Allocate(a)], []),
    "double free of a": ([Allocate(a), Deallocate(a), Deallocate(a)], []),
    "use after free of a": ([Allocate(a), Deallocate(a), *launch([a], [y])], [y]),
    "use after free of half": ([Allocate(a), half, Deallocate(a), *write(y, neg, half.result)], [y]),
    "use after free of y": ([Allocate(y), Deallocate(y)], [y]),
    "a is used before it exists": (launch([a], [y]), [y]),
    "a is allocated twice": ([Allocate(a), Allocate(a)], [a]),
    "x is freed, but the program does not own it": ([Deallocate(x)], []),
    "y escapes the call": ([Allocate(y, 0)], [y]),
    "half escapes the call": ([Allocate(a, 0), half], [half.result]),
    "a overlaps wide": ([Allocate(wide, 0), Allocate(a, 64)], []),
    "b overlaps wide": ([Allocate(wide, 0), Allocate(b, 0, replaces=wide)], []),
    "a is misaligned": ([Allocate(a, 4)], []),
    "wide is misaligned or ends beyond the arena": ([Allocate(wide, 64)], []),
    "a is used after b took its place": (
        [Allocate(a, 0), Allocate(b, 0, a), launch([a], [b])[-1], *launch([a, b], [y]), Deallocate(a), Deallocate(b)],
        [y],
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_rejects(message):
    with pytest.raises(VerificationError, match=message):
        verify(program([x], *BROKEN[message], arena_bytes=128))


def test_prints_every_instruction():
    view, short = second_half(b), vector("y", 8)
    steps = [*launch([x], [a]), *launch([a], [b], [(a, b)]), view, *write(short, neg, view.result)]
    assert host_text(planned([x], steps, [short])).splitlines() == [
        "host(x: float32[16]):",
        "  # arena: 64 bytes, and 0 of scratch per thread",
        "  Allocate a: float32[16] in arena + 0",
        "  Launch k(x) -> a",
        "  Allocate b: float32[16] in arena + 0 over a",
        "  Launch k(a) -> b",
        "  Deallocate a",
        "  View half = view(b, [8], [1], 8)",
        "  Allocate y: float32[8] in own storage",
        "  CallAten neg(half) -> into y",
        "  Deallocate b",
        "  return y",
    ]


def test_prints_where_sizes_come_from():
    length = Symbol("n", 1, 16)
    source = vector("x", length)
    assert "n = x.size(0)" in host_text(program([source], [], [], bindings=(Binding(length, source, size_of=0),)))
