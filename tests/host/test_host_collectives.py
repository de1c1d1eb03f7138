"""Where waits and frees go, and how loops run. Nothing here needs a second process."""

from dataclasses import replace

import pytest
import torch
from host_programs import launch, planned, program, second_half, vectors, write

import fusewright
from fusewright.host.ir import Allocate, CallAten, Deallocate, For, If, Start, Wait, While
from fusewright.host.passes.waits import place_waits
from fusewright.host.printer import host_text, instruction_text
from fusewright.host.verify import verify
from fusewright.ir.buffer import Buffer, Opaque
from fusewright.ir.collective import Collective
from fusewright.ir.origin import Origin
from fusewright.report.timeline import timeline_of
from fusewright.runtime.interpreter import Interpreter
from fusewright.support.errors import VerificationError

x, other, a, b, c, d, y = vectors("x other a b c d y")
half, flag = second_half(b), Buffer("flag", torch.bool, (), ())


def start(source, target, name="first"):
    return Start(Opaque(name), Collective("rotate", "0"), (source,), (target,), Origin("rotate"))


def scheduled(instructions, outputs):
    host = place_waits(program([x, other], instructions, outputs))
    return planned(host.inputs, host.instructions, host.outputs)


def outline(host):
    lines = (instruction_text(each) for each in host.instructions if not isinstance(each, Allocate))
    return [line.split(" = ")[0].split(" -> ")[0] for line in lines]


def test_a_wait_sinks_to_the_first_use_and_what_was_sent_is_freed_right_after():
    sent = [*launch([x], [a]), Allocate(b), start(a, b), half]
    host = scheduled([*sent, *launch([a], [c], [(a, c)]), *launch([b, c], [y])], [y])
    assert outline(host)[1:7] == [
        "Start first",
        "View half",
        "Launch k(a)",
        "Wait first",
        "Deallocate a",
        "Launch k(b, c)",
    ]
    assert len({each.offset for each in host.instructions if isinstance(each, Allocate)}) == 4
    assert "Start first = rotate(a, group='0') -> b" in host_text(host)
    assert [step.origins for step in timeline_of(host, {"k": 0}).steps].count((Origin("rotate"),)) == 2


def test_collectives_keep_their_order_and_unused_ones_are_still_waited_for():
    both = [Allocate(a), start(x, a), Allocate(b), start(x, b, "second")]
    host = scheduled([*both, *launch([b], [y])], [y])
    assert [line for line in outline(host) if not line.startswith("Deallocate")] == [
        *("Start first", "Start second", "Wait second", "Launch k(b)", "Wait first")
    ]


@pytest.mark.parametrize("written", [x, other], ids=["the source", "what may be a view of it"])
def test_a_write_to_what_is_being_sent_waits(written):
    doubling = CallAten(torch.ops.aten.mul_.Scalar, (written, 2), {}, Origin("mul_"))
    reading = CallAten(torch.ops.aten.sum.default, (x,), {}, Origin("sum"))
    lines = outline(scheduled([Allocate(y), start(x, y), reading, doubling], [y]))
    assert [line.split()[0] for line in lines] == ["Start", "CallAten", "Wait", "CallAten"]


first = start(a, b)
wait, begun = Wait(first.handle, (), first.origin), [Allocate(a), Allocate(b), first]
freed = [Deallocate(a), Deallocate(b)]
BROKEN = {
    "Deallocate a comes before the Wait": [*begun, *freed, wait],
    r"Launch k\(b\).* comes before the Wait": [*begun, *launch([b], [c]), wait, Deallocate(c), *freed],
    "into a comes before the Wait": [*begun, write(a, torch.neg, x)[1], wait, *freed],
    "For 2 times: comes before the Wait": [*begun, For(2, (wait,)), *freed],
    "nothing waits for first": [Allocate(a), Allocate(b), For(2, (first,)), *freed],
    "first is waited for, but is not in flight": [*begun, wait, wait, *freed],
    "a body leaks a": [For(2, (Allocate(a),)), Deallocate(a)],
    "a body leaks b": [Allocate(flag), If(flag, (), (Allocate(b),)), Deallocate(b), Deallocate(flag)],
    "a is lost in a body": [Allocate(a), For(2, (Deallocate(a),))],
    "a is lost in a body that did not make it": [For(2, (Allocate(a), For(2, (Deallocate(a),))))],
    "flag is lost in a body": [Allocate(flag), While(flag, (Deallocate(flag),))],
    "the flag x is not one bool": [While(x, ())],
}


@pytest.mark.parametrize("message", BROKEN)
def test_the_verifier_rejects(message):
    with pytest.raises(VerificationError, match=message):
        verify(program([x], BROKEN[message], []))


def test_the_verifier_wants_a_wait_for_a_result_that_is_returned():
    with pytest.raises(VerificationError, match="nothing waits for first"):
        verify(program([x], [Allocate(y), replace(first, sources=(x,), targets=(y,))], [y]))


def test_loops_keep_what_they_take_from_outside():
    inner = For(2, (*write(c, torch.add, a, y), *write(d, torch.add, b, c), write(y, torch.neg, d)[1]))
    outer = For(3, (*write(b, torch.sin, y), inner, For(0, (write(y, torch.neg, y)[1],))))
    host, given = scheduled([*write(a, torch.sin, x), *write(y, torch.cos, x), outer], [y]), torch.randn(16)
    total = given.cos()
    for _ in range(3):
        step = total.sin()
        for _ in range(2):
            total = -(step + (given.sin() + total))
    before = fusewright.stats()
    assert torch.equal(Interpreter(host, {})([given, given])[0], total)
    assert fusewright.stats()["allocations"] - before["allocations"] == 2 + 3 * (1 + 2 * 2)
