"""One layer of an RNN, GRU or LSTM, as a loop over time.

`capture/tracing/recurrent.py` puts the operator in a graph. The inputs of all steps are multiplied at once, ahead
of the loop, so an iteration is one product with the hidden state and one pointwise kernel.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ir import expr
from fusewright.ir.algebra.index import Index, Symbol, hint
from fusewright.ir.buffer import Strided
from fusewright.ir.control import ControlFlow, filling, for_loop
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.lowering.control import row_of
from fusewright.lowering.rules.contractions import matrix_product
from fusewright.lowering.table import Body, Lowering, Point, aten, math_type, read, require_elements, rule

# For each kind of cell, by the name of its ATen operator: how many gates it has.
GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}
# Up to this size of a direction's hidden weight, an iteration is too short for threads to share it well.
_LARGEST_PAIRED_BYTES = 2 << 20

_library = torch.library.Library("fusewright", "FRAGMENT")
# `x` is `[time, batch, features]`. The state is the hidden one, and for an LSTM also the cell's, each with a row for
# each direction. A list of parameters has one for each direction, or none. The second direction runs backward. The
# results are the hidden states at each time, side by side, and then the last state.
_library.define(
    "recurrence(str cell, Tensor x, Tensor[] state, Tensor[] input_weights, Tensor[] hidden_weights, "
    "Tensor[] input_biases, Tensor[] hidden_biases, Tensor[] projections) -> Tensor[]"
)
recurrence: Any = torch.ops.fusewright.recurrence.default


def _in_eager(cell: str, x: Tensor, state: list[Tensor], *parameters: list[Tensor]) -> list[Tensor]:
    directions = len(parameters[0])
    given = [each[at] for at in range(directions) for each in parameters if each]
    options = bool(parameters[2]), 1, 0.0, False, directions == 2, False
    results = getattr(aten, cell).input(x, state if cell == "lstm" else state[0], given, *options)
    return [each.contiguous() for each in results]


def _shapes(cell: str, x: Tensor, state: list[Tensor], *parameters: list[Tensor]) -> list[Tensor]:
    input_weights, hidden_weights, input_biases, hidden_biases, projections = parameters
    time, batch, features = x.shape
    width = state[0].shape[-1]
    inner = state[-1].shape[-1]
    rows = GATES[cell] * inner
    directions = len(input_weights)
    expected = [
        (state[:1], (directions, batch, width if projections else inner)),
        (state[-1:], (directions, batch, inner)),
        (input_weights, (rows, features)),
        (hidden_weights, (rows, width)),
        ([*input_biases, *hidden_biases], (rows,)),
        (projections, (width, inner)),
    ]
    for tensor, shape in ((tensor, shape) for tensors, shape in expected for tensor in tensors):
        if tensor.shape != shape or tensor.dtype != x.dtype:
            raise RuntimeError(f"{cell} expects {x.dtype}{list(shape)}, but got {tensor.dtype}{list(tensor.shape)}")
    if time == 0:
        raise RuntimeError(f"{cell} expects a sequence of at least one step")
    return [x.new_empty(time, batch, directions * width), *(x.new_empty(each.shape) for each in state)]


_library.impl("recurrence", _in_eager, "CPU")
_library.impl("recurrence", _shapes, "Meta")


class _Parameters(NamedTuple):
    """The weights and biases of the directions that share a loop, each with a row for each direction."""

    input_weight: Strided
    hidden_weight: Strided
    input_bias: Strided | None
    hidden_bias: Strided | None
    projection: Strided | None


@rule(recurrence)
def _recurrence(op: Lowering, cell: str, x: Strided, initial: list[Strided], *parameters: list[Strided]) -> None:
    """Lowers one layer to a loop for each direction, or to one for both.

    Both directions of a small layer share a loop, in which each can have a thread and its caches to itself.
    """
    require_elements(*x.sizes)
    rows = op.define(op.temporary(x.dtype, x.sizes), functools.partial(read, x))
    state = [op.define(op.nth_result(1 + at), functools.partial(read, each)) for at, each in enumerate(initial)]
    directions = range(len(parameters[0]))
    hidden_weight = parameters[1][0]
    is_rounded = any(each.buffer in op.products.quantised for own in parameters for each in own)
    is_small = hint(hidden_weight.numel) * hidden_weight.dtype.itemsize <= _LARGEST_PAIRED_BYTES
    for group in [directions] if is_small and not is_rounded else [range(at, at + 1) for at in directions]:
        stacked: Any = (_stacked(op, [own[at] for at in group]) if own else None for own in parameters)
        own_state = [_rows_of(each, group) for each in state]
        loop = _loop(op, cell, rows, own_state, _Parameters(*stacked), group)
        op.steps.append(loop if group.start else filling(loop, [op.result]))


def _rows_of(x: Strided, chosen: range) -> Strided:
    return replace(x, sizes=(len(chosen), *x.sizes[1:]), offset=x.offset + chosen.start * x.strides[0])


def _stacked(op: Lowering, parts: Sequence[Strided]) -> Strided:
    first, last = parts[0], parts[-1]
    if len(parts) == 1:
        return Strided(first.buffer, (1, *first.sizes), (0, *first.strides), first.offset)
    both = op.temporary(first.dtype, (2, *first.sizes))
    return op.define(both, lambda at: where(expr.nonnegative(-at[0]), read(first, at), read(last, at)))


def _loop(op: Lowering, cell: str, x: Strided, state: list[Strided], own: _Parameters, group: range) -> ControlFlow:
    """The loop over time for a group of directions. A point is a direction, a row of the batch and a column."""
    time, batch, features = x.sizes
    dtype = math_type(x.dtype)
    width = state[0].sizes[-1]
    inner = state[-1].sizes[-1]
    every_row = Strided(x.buffer, (len(group), time * batch, features), (0, features, 1), 0)
    from_input = _linear(op, every_row, own.input_weight, own.input_bias)
    iteration = Symbol("time", 0, 0)
    step = op.part(f"step{group.start}")
    from_hidden = _linear(step, state[0], own.hidden_weight, own.hidden_bias)

    def now(direction: Index) -> Index:
        return iteration + (direction + group.start) * (time - 1 - 2 * iteration)

    def parts(gate: int, at: Point) -> tuple[Expr, Expr]:
        column = at[2] + gate * inner
        return read(from_input, [at[0], now(at[0]) * batch + at[1], column]), read(from_hidden, [*at[:2], column])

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
        if own.projection is not None:
            values[0] = _linear(step, values[0], own.projection, None)
    elif cell == "rnn_relu":
        values = [new(lambda at: apply(Op.MAXIMUM, apply(Op.ADD, *parts(0, at)), expr.const(0, dtype)))]
    else:
        values = [new(gru if cell == "gru" else functools.partial(gate, 0, Op.TANH))]
    time_stride, row_stride, stride = op.result.strides
    start = now(0) * time_stride + group.start * width * stride
    to_other_direction = (now(1) - now(0)) * time_stride + width * stride
    outputs = Strided(op.result, state[0].sizes, (to_other_direction, row_stride, stride), start)
    for place, value in zip([outputs, *state], [values[0], *values], strict=True):
        step.update(place, functools.partial(read, value))
    return for_loop(time, step.steps, op.origin, iteration)


def _linear(op: Lowering, x: Strided, weight: Strided, bias: Strided | None) -> Strided:
    if x.sizes[0] == 1:
        sums = _stacked(op, [matrix_product(op, row_of(x, 0), row_of(weight, 0).permute([1, 0]))])
    else:
        sums = matrix_product(op, x, weight.permute([0, 2, 1]))
    if bias is None:
        return sums
    return op.define(
        op.temporary(sums.dtype, sums.sizes), lambda at: read(sums, at) + read(bias, [at[0], at[2]], sums.dtype)
    )
