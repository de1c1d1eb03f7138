"""Attention and its gradients, neither of which stores the scores."""

from dataclasses import dataclass, replace
from typing import Self

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Var, product
from fusewright.ir.axes import indices_in
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.origin import Origin
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.routines.views import OnViews, Shapes, ViewChange, symbols_of

# The views that have a row for each query, those that have one for each key, and those with an entry for each score.
ROWS_OF_QUERIES = ("query", "grad_query", "result", "grad", "log_sum_exp", "mean_grad")
ROWS_OF_KEYS = ("key", "grad_key", "value", "grad_value")
MASKS = ("bias", "hidden")
_OFFSETS = ("query_offsets", "key_offsets")


@dataclass(frozen=True)
class ScoreFormulas:
    """Expressions that a kernel evaluates for each score. `axes` are the leading dimensions, the query and the key.

    `modified` replaces the score, which it finds in `score[0]`. A tile in which `matters` holds nowhere may be skipped.
    `factor` multiplies the weight that the softmax gives.
    """

    axes: tuple[Var, ...]
    score: Buffer | None = None
    modified: Expr | None = None
    matters: Expr | None = None
    factor: Expr | None = None

    @property
    def by_name(self) -> dict[str, Expr]:
        named = {"modified": self.modified, "matters": self.matters, "factor": self.factor}
        return {name: each for name, each in named.items() if each is not None}


@dataclass(frozen=True, eq=False, kw_only=True)
class _AttentionPass(OnViews):
    """With offsets, its sequences are *packed*: the b-th of the first dimension owns rows `offsets[b:b + 2]`.

    Views of rows then hold the rows of all sequences, and are broadcast along that dimension. Formulas count those
    rows, but masks and `is_causal` count from the start of a sequence. Rows that no sequence owns become zeros.
    """

    formulas: ScoreFormulas | None = None
    query_offsets: Strided | None = None
    key_offsets: Strided | None = None
    most_rows: tuple[Index, Index] | None = None  # a packed sequence is cut off at so many queries and so many keys
    may_round: bool = False  # whether an error like TF32's will do

    @property
    def is_packed(self) -> bool:
        return self.most_rows is not None

    @property
    def masks(self) -> dict[str, Strided]:
        return {name: view for name, view in self.views.items() if name in MASKS}

    @property
    def longest(self) -> tuple[Index, Index]:
        """The most queries and the most keys that one sequence has."""
        return self.most_rows or (self.views["query"].sizes[-2], self.views["key"].sizes[-2])

    @property
    def keys_of_all_heads(self) -> Index:
        return product(self.views["key"].sizes[1 if self.is_packed else 0 : -1])

    @property
    def may_be_empty(self) -> bool:
        return self.is_packed

    @property
    def written_views(self) -> dict[str, Strided]:
        """Packed rows are written even if there is no sequence, so here they are those of exactly one."""

        def of_one_sequence(view: Strided) -> Strided:
            batch = view.rank - self.views["query"].rank
            return replace(view, sizes=(*view.sizes[:batch], 1, *view.sizes[batch + 1 :]))

        written = super().written_views
        return {name: of_one_sequence(view) for name, view in written.items()} if self.is_packed else written

    @property
    def expressions(self) -> list[Expr]:
        return [] if self.formulas is None else list(self.formulas.by_name.values())

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        score = self.formulas and self.formulas.score
        loaded = (buffer for buffer, _ in expr.loads(self.expressions) if buffer is not score)
        return tuple(dict.fromkeys([*super().inputs, *loaded]))

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_of(self.views.values(), [*indices_in(self.expressions), *self.longest])

    def with_views(self, change: ViewChange) -> Self:
        if self.formulas is None:
            return super().with_views(change)

        def moved(buffer: Buffer, index: Index) -> Expr:
            view = change(buffer.whole)
            return expr.load(view.buffer, view.offset + index)

        changed = {name: Rewriter(on_load=moved).expr(each) for name, each in self.formulas.by_name.items()}
        return replace(super().with_views(change), formulas=replace(self.formulas, **changed))  # type: ignore[arg-type]

    @property
    def shapes(self) -> Shapes:
        views = self.views
        *heads, queries, depth = views["query"].sizes
        keys = views["key"].sizes[-2]
        width = views["value"].sizes[-1]
        matrices = {
            **dict.fromkeys(("query", "grad_query"), (queries, depth)),
            **dict.fromkeys(("key", "grad_key"), (keys, depth)),
            **dict.fromkeys(("value", "grad_value"), (keys, width)),
            **dict.fromkeys(("result", "grad"), (queries, width)),
            **dict.fromkeys(MASKS, self.longest),
            **dict.fromkeys(("log_sum_exp", "mean_grad"), (queries, 1)),
        }
        parts = {name: view.sizes[:1] if name == "grad_query" else () for name, view in views.items()}
        return [
            (view, (heads[0] + 1,) if name in _OFFSETS else (*parts[name], *heads, *matrices[name]))
            for name, view in views.items()
        ]


@dataclass(frozen=True, eq=False)
class Attention(_AttentionPass):
    """`softmax(scores) @ value`, where `scores = query @ key.T * scale + bias`, or `fill` wherever `hidden` is not 0.

    Every view has the same leading dimensions, and is adjacent or broadcast along its last.
    """

    READ = ("query", "key", "value", *MASKS, *_OFFSETS)
    WRITTEN = ("result", "log_sum_exp")

    result: Strided
    query: Strided
    key: Strided
    value: Strided
    scale: float
    origins: tuple[Origin, ...]
    bias: Strided | None = None
    hidden: Strided | None = None
    fill: float = 0.0
    is_causal: bool = False
    zeroes_masked_rows: bool = False  # as scaled_dot_product_attention; softmax gives NaN
    log_sum_exp: Strided | None = None
    is_partial: bool = False  # to be merged with other keys', so a masked row's log-sum-exp is -inf and not ATen's 0
    # For a single query: the last leading dimension but one counts equal runs of the keys, each attended to by itself.
    splits_keys: bool = False

    @property
    def work(self) -> Index:
        work = self.keys_of_all_heads * self.key.sizes[-1] * (self.longest[0] + 4)
        return arith.floor_div(work, self.key.sizes[-4]) if self.splits_keys else work


@dataclass(frozen=True, eq=False)
class AttentionBackward(_AttentionPass):
    """The gradients of attention, with `weights = exp(query @ key.T * scale + bias - log_sum_exp)`:

        grad_value = weights.T @ grad
        grad_scores = weights * (grad @ value.T - mean_grad) * scale
        grad_key = grad_scores.T @ query
        grad_query = grad_scores @ key

    Views are as those of `Attention`; `log_sum_exp` and `mean_grad` have one column. `grad_query` has one more
    dimension, in front, of parts that add up to it. A part is the share of some of the keys, so that a few heads
    still give enough independent tasks. No two heads write the same element.
    """

    READ = ("grad", "query", "key", "value", "log_sum_exp", "mean_grad", *MASKS, *_OFFSETS)
    WRITTEN = ("grad_query", "grad_key", "grad_value")

    grad_query: Strided
    grad_key: Strided
    grad_value: Strided
    grad: Strided
    query: Strided
    key: Strided
    value: Strided
    log_sum_exp: Strided
    mean_grad: Strided  # each row's sum of `grad * result`, which is the weighted mean of `grad @ value.T`
    scale: float
    origins: tuple[Origin, ...]
    bias: Strided | None = None
    hidden: Strided | None = None
    fill: float = 0.0
    is_causal: bool = False
    zeroes_masked_rows: bool = True

    @property
    def work(self) -> Index:
        return self.keys_of_all_heads * self.key.sizes[-1] * (self.longest[0] + 4) * 2
