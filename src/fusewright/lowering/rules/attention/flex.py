"""`flex_attention`. Its two functions are lowered by the ordinary rules, for one score, and become its formulas.

As in eager, the mask function alone says what is masked. The kernel skips each tile in which it leaves nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.ir import expr
from fusewright.ir.algebra.index import Index
from fusewright.ir.axes import from_position
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, where
from fusewright.ir.program import Definition, is_pointwise
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.routines.attention import ScoreFormulas
from fusewright.lowering.control import Block, Inliner
from fusewright.lowering.rules.attention.operands import Heads, broadcast
from fusewright.lowering.rules.attention.scaled import attend
from fusewright.lowering.table import Lowering, read, require


def lower_flex_attention(
    op: Lowering,
    block: Block,
    inline: Inliner,
    query: Any,
    key: Any,
    value: Any,
    score_function: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    _options: object,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> None:
    """The largest score of each row, its third result, is left undefined."""
    require(all(isinstance(each, Strided) for each in (query, key, value)), "takes a value that only ATen can read")
    if key.sizes[0] == 1:
        key, value = (broadcast(each, (query.sizes[0], *each.sizes[1:])) for each in (key, value))
    heads, score = Heads(op, query, key, value, 0, block.checks), Buffer("score", torch.float32, (), ())
    axes, point = heads.score_axes()
    places = [expr.of_index(each).to(torch.int32) for each in point]

    def formula(function: fx.GraphModule, arguments: Sequence[Expr], captures: Sequence[Any]) -> Expr:
        inputs = zip(function.graph.find_nodes(op="placeholder"), arguments, strict=False)
        scalars = {Buffer(node.name, node.meta["val"].dtype, (), ()): each for node, each in inputs}
        inner = Block([], block.checks, block.iterations)
        (result,) = inline(function, [*(each.whole for each in scalars), *captures], inner)
        require(isinstance(result, Strided) and result.numel == 1, "one of its functions gives no scalar")
        return _as_one_expression(read(result, [0] * result.rank), inner, scalars)

    is_seen = formula(block_mask[-1], places, mask_captures).to(torch.bool)
    modified = formula(score_function, [expr.load(score, 0), *places], score_captures).to(torch.float32)
    # In eager, a NaN or an infinity among the values reaches every query, masked or not.
    spoilt = op.reduce(Combine.SUM, torch.float32, value, [2, 3], lambda at: read(value, at, torch.float32) * 0)
    matters = None if is_seen is expr.const(True, torch.bool) else is_seen | read(spoilt, [*axes[:2], 0, 0]).ne(0)
    logs = op.temporary(torch.float32, query.sizes[:3])
    inner, formulas = (
        op.part("kernel", op.result, logs),
        ScoreFormulas(axes, score, where(is_seen, modified, -math.inf), matters),
    )
    attend(inner, heads, query, key, value, False, None, scale, formulas, is_partial=True)
    op.steps += inner.steps
    if op.results[1] is not None:
        op.define(op.nth_result(1), lambda at: read(logs.whole, at) / math.log(2))


def _as_one_expression(result: Expr, block: Block, arguments: Mapping[Buffer, Expr]) -> Expr:
    definitions: dict[Buffer, Definition] = {}

    def on_load(buffer: Buffer, index: Index) -> Expr:
        if buffer in arguments:
            return arguments[buffer].to(buffer.dtype)
        if (source := definitions.get(buffer)) is None:
            return expr.load(buffer, index)
        return Rewriter(from_position(source.axes, index)).expr(source.value)

    for step in block.steps:
        is_plain = isinstance(step, Definition) and is_pointwise(step) and not step.is_update and step.buffer.is_dense
        require(is_plain, "one of its functions is not pointwise, or has an op with no rule")
        assert isinstance(step, Definition)
        definitions[step.buffer] = step.rewritten(Rewriter(on_load=on_load))
    return Rewriter(on_load=on_load).expr(result)
