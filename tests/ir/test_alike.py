"""Work is copied only for IR that is the same but for its buffers."""

from dataclasses import replace

import pytest
import torch

from fusewright.ir import expr
from fusewright.ir.algebra.index import Symbol, Var
from fusewright.ir.alike import OnceForAlike
from fusewright.ir.buffer import Buffer, Opaque
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call, Definition
from fusewright.ir.rewrite import lookup

AXIS = Var(4)


def vector(name, dtype=torch.float32):
    return Buffer(name, dtype, (4,), (1,))


X = vector("x")
Y = vector("y")
ORDER = vector("order", torch.int64)


def gathered(source, order=ORDER):
    return expr.load(source, lookup(expr.load(order, AXIS), 4))


def test_a_copy_has_the_new_buffers_and_temporaries_of_its_own():
    once = OnceForAlike()
    done = []

    def doubled(source):
        def work():
            done.append(source)
            result = vector(f"{source.name}.doubled")
            return Definition(result, (AXIS,), AXIS, expr.load(source, AXIS) * 2, (Origin("mul"),))

        return once.result(source, work)

    definitions = [doubled(each) for each in (X, Y, Y)]
    assert done == [X]
    assert definitions[1].value is expr.load(Y, AXIS) * 2
    assert [each.buffer.name for each in definitions] == ["x.doubled", "y.doubled", "y.doubled"]
    assert len({each.buffer for each in definitions}) == 3


def _sized(size):
    return Buffer("sized", torch.float32, (size,), (1,))


UNALIKE = {
    "aliasing": ((X, Y), (X, X)),
    "order of loads": ((X, Y, expr.load(X, 0)), (X, Y, expr.load(Y, 0))),
    "dtype": (X, vector("y", torch.float64)),
    "stride": (X, replace(Y, strides=(2,))),
    "device": (X, replace(Y, device=torch.device("meta"))),
    "offset": (X.whole, replace(Y.whole, offset=1)),
    "symbols of one name": (_sized(Symbol("n", 1, 4)), _sized(Symbol("n", 1, 4))),
    "index": (expr.load(X, AXIS), expr.load(Y, 3 - AXIS)),
    "constant": (expr.load(X, 0) + 0.0, expr.load(Y, 0) + -0.0),
    "sign of zero": (0.0, -0.0),
    "type of number": (1, True),
    "line": (Origin("mul", "model.py", 1), Origin("mul", "model.py", 2)),
    "buffer within an index": ((ORDER, gathered(X)), (vector("other", torch.int64), gathered(Y))),
    "value that only ATen reads": (Opaque("x"), Opaque("x")),
}


@pytest.mark.parametrize("difference", UNALIKE)
def test_work_is_done_again_for_what_differs(difference):
    once = OnceForAlike()
    first, second = UNALIKE[difference]
    assert once.result(first, lambda: "first") == "first"
    assert once.result(second, lambda: "second") == "second"


@pytest.mark.parametrize(
    "work",
    [lambda order: gathered(X, order), lambda order: Call(print, (order.whole,), {}, None, Origin("print"), None)],
    ids=["index from data", "call"],
)
def test_a_result_that_cannot_be_copied_is_made_again(work):
    once = OnceForAlike()
    other = vector("other", torch.int64)
    once.result((X, ORDER), lambda: work(ORDER))
    second = work(other)
    assert once.result((X, other), lambda: second) is second
