"""One layer of an RNN, GRU or LSTM in one direction, as a loop over time.

`capture/tracing/recurrent.py` puts the operator in a graph. The inputs of all steps are multiplied at once, ahead
of the loop, so a turn is one product with the hidden state and one pointwise kernel.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fusewright.ir import expr
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.buffer import Strided
from fusewright.ir.control import filling, for_loop
from fusewright.ir.expr import Expr, apply
from fusewright.ir.ops import Op
from fusewright.lowering.control import row_of
from fusewright.lowering.rules.contractions import matrix_product
from fusewright.lowering.table import Body, Lowering, Point, aten, math_type, read, require_elements, rule

# For each kind of cell, by the name of its ATen operator: how many gates it has.
GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}

_library = torch.library.Library("fusewright", "FRAGMENT")
# `x` is `[time, batch, features]`. The state is the hidden one, and for an LSTM also the cell's. The results are the
# hidden state at each time, and then the last state.
_library.define(
    "recurrence(str cell, Tensor x, Tensor[] state, Tensor input_weight, Tensor hidden_weight, "
    "Tensor? input_bias, Tensor? hidden_bias, Tensor? projection, bool reverse) -> Tensor[]"
)
recurrence: Any = torch.ops.fusewright.recurrence.default


def _in_eager(cell: str, x: Tensor, state: list[Tensor], *parameters: Any) -> list[Tensor]:
    *weights, reverse = parameters
    given, layers = [each for each in weights if each is not None], [each[None] for each in state]
    options = weights[2] is not None, 1, 0.0, False, False, False
    outputs, *last = getattr(aten, cell).input(
        x.flip(0) if reverse else x, layers if cell == "lstm" else layers[0], given, *options
    )
    return [outputs.flip(0) if reverse else outputs, *(each[0].clone() for each in last)]


def _shapes(cell: str, x: Tensor, state: list[Tensor], *parameters: Any) -> list[Tensor]:
    input_weight, hidden_weight, input_bias, hidden_bias, projection, _ = parameters
    (time, batch, features), width, inner = x.shape, state[0].shape[-1], state[-1].shape[-1]
    rows = GATES[cell] * inner
    expected = [
        (state[0], (batch, inner if projection is None else width)),
        (state[-1], (batch, inner)),
        (input_weight, (rows, features)),
        (hidden_weight, (rows, width)),
        (input_bias, (rows,)),
        (hidden_bias, (rows,)),
        (projection, (width, inner)),
    ]
    for tensor, shape in expected:
        if tensor is not None and (tensor.shape != shape or tensor.dtype != x.dtype):
            raise RuntimeError(f"{cell} expects {x.dtype}{list(shape)}, but got {tensor.dtype}{list(tensor.shape)}")
    if time == 0:
        raise RuntimeError(f"{cell} expects a sequence of at least one step")
    return [x.new_empty(time, batch, width), *(x.new_empty(each.shape) for each in state)]


_library.impl("recurrence", _in_eager, "CPU")
_library.impl("recurrence", _shapes, "Meta")


@rule(recurrence)
def _recurrence(
    op: Lowering,
    cell: str,
    x: Strided,
    initial: list[Strided],
    input_weight: Strided,
    hidden_weight: Strided,
    input_bias: Strided | None,
    hidden_bias: Strided | None,
    projection: Strided | None,
    reverse: bool,
) -> None:
    require_elements(*x.sizes)
    (time, batch, features), dtype, inner = x.sizes, math_type(x.dtype), initial[-1].sizes[-1]
    rows = op.define(op.temporary(x.dtype, x.sizes), functools.partial(read, x))
    flat = _linear(op, Strided(rows.buffer, (time * batch, features), (features, 1), 0), input_weight, input_bias)
    state = [op.define(op.nth_result(1 + at), functools.partial(read, each)) for at, each in enumerate(initial)]

    turn, step = Symbol("time", 0, 0), op.part("step")
    now = time - 1 - turn if reverse else turn
    from_hidden = _linear(step, state[0], hidden_weight, hidden_bias)

    def parts(gate: int, at: Point) -> tuple[Expr, Expr]:
        column = at[1] + gate * inner
        return read(flat, [now * batch + at[0], column]), read(from_hidden, [at[0], column])

    def gate(number: int, function: Op, at: Point) -> Expr:
        return apply(function, apply(Op.ADD, *parts(number, at)))

    def new(body: Body) -> Strided:
        return step.compute(x.dtype, state[-1], body)

    def gru(at: Point) -> Expr:
        of_input, of_hidden = parts(2, at)
        candidate = apply(Op.TANH, of_input + gate(0, Op.SIGMOID, at) * of_hidden)
        return (read(state[0], at, dtype) - candidate) * gate(1, Op.SIGMOID, at) + candidate

    def memory(at: Point) -> Expr:
        return gate(1, Op.SIGMOID, at) * read(state[1], at, dtype) + gate(0, Op.SIGMOID, at) * gate(2, Op.TANH, at)

    if cell == "lstm":
        cells = new(memory)
        values = [new(lambda at: gate(3, Op.SIGMOID, at) * apply(Op.TANH, read(cells, at, dtype))), cells]
        if projection is not None:
            values[0] = _linear(step, values[0], projection, None)
    elif cell == "rnn_relu":
        values = [new(lambda at: apply(Op.MAXIMUM, apply(Op.ADD, *parts(0, at)), expr.const(0, dtype)))]
    else:
        values = [new(gru if cell == "gru" else functools.partial(gate, 0, Op.TANH))]
    for place, value in zip([row_of(op.result.whole, now), *state], [values[0], *values], strict=True):
        step.update(place, functools.partial(read, value))
    op.steps.append(filling(for_loop(time, step.steps, op.origin, turn), [op.result]))


def _linear(op: Lowering, x: Strided, weight: Strided, bias: Strided | None) -> Strided:
    sums = matrix_product(op, x, weight.permute([1, 0]))
    return (
        sums if bias is None else op.compute(sums.dtype, sums, lambda at: read(sums, at) + read(bias, at, sums.dtype))
    )
