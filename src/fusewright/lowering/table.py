"""The table of lowering rules, and what a rule has to work with."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Symbolic, Var, hint
from fusewright.ir.buffer import Buffer, Strided, dense_strides, memory_order
from fusewright.ir.combine import Combine
from fusewright.ir.expr import HALF_TYPES, Expr, Number
from fusewright.ir.origin import Origin
from fusewright.ir.program import Definition, Step
from fusewright.ir.rewrite import lookup
from fusewright.ir.routines.quantised import QuantisedMatrix
from fusewright.ir.safety.checks import SizeCheck
from fusewright.support import torch_private
from fusewright.support.precision import HIGHEST, Precision

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

Scalar: TypeAlias = Number | Symbolic
Operand: TypeAlias = Strided | Scalar
Point: TypeAlias = list[Index]
Body: TypeAlias = Callable[[Point], Expr]
Tap: TypeAlias = Callable[[Point, Point], Expr]
Rule = TypeVar("Rule", bound=Callable[..., None])

RULES: dict[Any, Callable[..., None]] = {}
# Rules for ops that exist only once some part of PyTorch has been imported.
RULES_BY_NAME: dict[str, Callable[..., None]] = {}
LARGEST_UNROLLED_WINDOW = 9


class Unsupported(Exception):
    """A rule declines these arguments, so the op runs through ATen. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


# Says whether the rule that is running may take a size to be at least 1.
_may_assume_elements: ContextVar[Callable[[Index], bool]] = ContextVar("may_assume_elements", default=lambda _: False)


def require_elements(*sizes: Index) -> None:
    """Declines an op if one of these sizes may be 0, except under `assuming_elements`."""
    may_assume = _may_assume_elements.get()
    for size in sizes:
        require(less_equal(1, size) or (hint(size) > 0 and may_assume(size)), "a dimension that it reads may be empty")


def may_be_empty(*sizes: Index) -> bool:
    return not all(less_equal(1, size) for size in sizes)


@contextmanager
def assuming_elements(may_assume: Callable[[Index], bool]) -> Iterator[None]:
    """Lets rules take it that a size is not 0, if that holds in the example and `may_assume` allows it."""
    token = _may_assume_elements.set(may_assume)
    try:
        yield
    finally:
        _may_assume_elements.reset(token)


def overloads(*ops: Any) -> Iterator[Any]:
    """Overloads as they are, and a packet's functional ones."""
    for op in ops:
        if isinstance(op, torch_private.OpOverloadPacket):
            members = (getattr(op, name) for name in op.overloads())
            yield from (each for each in members if not torch_private.schema(each).is_mutable)
        else:
            yield op


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers `rule(lowering, *arguments)` for overloads, or for a packet's functional ones.

    Arguments come in schema order with defaults filled in, keyword-only ones by name. The rule
    defines every buffer of `lowering.results`.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def math_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALF_TYPES else dtype


def checked(value: Expr, is_valid: Expr) -> Expr:
    """`value`, after reporting it as out of range unless it is valid."""
    return value + expr.of_index(lookup(expr.where(is_valid, expr.const(0, torch.int64), 2), 2)).to(value.dtype)


def read(operand: Operand, point: Sequence[Index], dtype: torch.dtype | None = None) -> Expr:
    """A tensor's element, broadcast as needed, or a scalar; in `dtype` if that is given."""
    if isinstance(operand, Strided):
        return expr.load(operand.buffer, operand.address(point)).to(dtype or operand.dtype)
    if isinstance(operand, Symbolic):
        return expr.of_index(operand).to(dtype or torch.int64)
    assert dtype is not None, "a Python number has no dtype of its own"
    if isinstance(operand, float) and not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        require(limits.min <= operand <= limits.max, f"{operand} does not fit {dtype}")
    return expr.const(operand, dtype)


def read_checked(scalar: Scalar, dtype: torch.dtype) -> Expr:
    """A scalar that eager refuses, instead of wrapping, when it overflows `dtype`."""
    if not isinstance(scalar, Symbolic) and dtype != torch.bool and abs(scalar) < float("inf"):
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        require(limits.min <= scalar <= limits.max, f"{scalar} does not fit {dtype}")
    return read(scalar, [], dtype)


def replaced(point: Sequence[Index], dim: int, coordinate: Index) -> Point:
    return [coordinate if at == dim else old for at, old in enumerate(point)]


def wrap_dim(dim: int, rank: int) -> int:
    require(-max(rank, 1) <= dim < max(rank, 1), "eager refuses the dimension")
    return dim % max(rank, 1)


def from_start(index: Index, size: Index) -> Index:
    """A Python index, which counts from the end if it is negative."""
    require(less_equal(0, index) or less_equal(index, -1), "the sign of an index is not known")
    return index + size if hint(index) < 0 else index


def is_small(number: Index) -> bool:
    """Whether an integer is safe to add to. Any other may be `sys.maxsize`, and is first brought into range."""
    return isinstance(number, int) and abs(number) < 2**31


def slice_start(start: Index | None, size: Index) -> Index:
    """Where a slice begins that is not empty."""
    if start is not None and not is_small(start) and less_equal(start, -1):
        return size + arith.maximum(start, -size)
    return arith.maximum(from_start(start or 0, size), 0)


def slice_range(size: Index, start: Index | None, end: Index | None, step: Index) -> tuple[Index, Index]:
    """Where any slice begins, and how many elements it has."""

    def clamped(index: Index) -> Index:
        # `x[a:]` arrives with the largest int64 as its end, which the host could not add to.
        is_beyond = isinstance(index, int) and index >= 2**62
        return size if is_beyond else arith.minimum(arith.maximum(from_start(index, size), 0), size)

    first = clamped(start or 0)
    reach = arith.maximum(clamped(size if end is None else end) - first, 0)
    return first, arith.floor_div(reach - 1, step) + 1


@dataclass
class Products:
    """What rules know of a whole graph, which is mostly about its products.

    `quantised` and `widened` lead from each float weight that `quantize` has put there to what it is made from.
    """

    multiplies_bfloat16: bool = False  # whether the target has instructions for that
    has_aten: bool = True  # a built library does not, so there a slower kernel is better than none
    is_for_cpu: bool = True  # whether no tensor goes through Triton
    precision: Precision = HIGHEST
    quantised: dict[Buffer, QuantisedMatrix] = field(default_factory=dict)
    widened: dict[Buffer, Strided] = field(default_factory=dict)


class Lowering:
    """Collects the definitions of one op."""

    def __init__(
        self, name: str, origin: Origin, results: list[Buffer | None], products: Products | None = None
    ) -> None:
        self.name = name
        self.origin = origin
        self.results = results
        self.products = products or Products()
        self.steps: list[Step] = []
        self.checks: list[SizeCheck] = []  # what the host is to test of the sizes
        self._temporaries = 0
        self.seed: Expr | None = None  # given to random ops: an int64 that no other op or call has

    @property
    def result(self) -> Buffer:
        return self.nth_result(0)

    @property
    def device(self) -> torch.device:
        return next(buffer.device for buffer in self.results if buffer is not None)

    @property
    def may_round(self) -> bool:
        """Whether the precision lets this op's products round. It speaks of float32 ops, not half types summed so."""
        precision = self.products.precision
        is_allowed = precision.rounds_convolutions if "convolution" in self.origin.op else precision.rounds_matmuls
        return is_allowed and all(each.dtype not in HALF_TYPES for each in self.results if each is not None)

    def nth_result(self, number: int) -> Buffer:
        buffer = self.results[number]
        assert buffer is not None
        return buffer

    def demand(self, margin: Index, message: str, values: tuple[Index, ...] = ()) -> None:
        """Has the call fail, as eager's would, unless `margin >= 0`. If that never holds, ATen is left to say so."""
        require(not isinstance(margin, int) or margin >= 0, "eager refuses these sizes")
        if not less_equal(0, margin):
            self.checks.append(SizeCheck(margin, message, values, self.origin))

    def part(self, name: str, *results: Buffer) -> Lowering:
        """A collector for steps that are kept apart, such as a body's. By default it has the op's own results."""
        return Lowering(f"{self.name}.{name}", self.origin, [*results] or self.results, self.products)

    def temporary(self, dtype: torch.dtype, sizes: Sequence[Index], like: Strided | None = None) -> Buffer:
        """A buffer of the op's own, with its dimensions in the memory order of `like`."""
        order = memory_order(sizes, like.strides) if like else range(len(sizes))
        self._temporaries += 1
        name = f"{self.name}.{self._temporaries}"
        return Buffer(name, dtype, tuple(sizes), dense_strides(sizes, order), self.device)

    def define(self, buffer: Buffer, body: Body) -> Strided:
        """Gives each element of `buffer` the value of `body` at its coordinates."""
        return self.define_through(buffer.whole, body)

    def define_through(self, view: Strided, body: Body) -> Strided:
        """As `define`, with the coordinates of a view that holds each element of its buffer once."""
        if 0 not in view.sizes:
            axes, point = loops_over(view)
            self.steps.append(
                Definition(view.buffer, axes, view.address(point), body(point).to(view.dtype), (self.origin,))
            )
        return view

    def update(self, target: Strided, body: Body) -> None:
        """Overwrites the elements of `target`."""
        if 0 not in target.sizes:
            axes, point = loops_over(target)
            value = body(point).to(target.dtype)
            index = target.address(point)
            self.steps.append(Definition(target.buffer, axes, index, value, (self.origin,), is_update=True))

    def reduce_window(self, buffer: Buffer, combine: Combine, window: Sequence[Index], body: Tap) -> Strided:
        """Gives each element of `buffer` the reduction of `body(its coordinates, each offset in window)`."""
        if 0 in window or 0 in buffer.sizes:
            return self.define(buffer, lambda _: combine.identity(buffer.dtype))
        offsets: Point = [0 if size == 1 else Var(size) for size in window]
        reduced = tuple(offset for offset in offsets if isinstance(offset, Var))
        if not reduced:
            return self.define(buffer, lambda point: body(point, offsets))
        axes, point = loops_over(buffer.whole)
        value = body(point, offsets).to(buffer.dtype)
        index = buffer.whole.address(point)
        self.steps.append(Definition(buffer, axes, index, value, (self.origin,), combine, reduced))
        return buffer.whole

    def reduce(self, combine: Combine, dtype: torch.dtype, over: Strided, dims: Sequence[int], body: Body) -> Strided:
        """Reduces `body` over some dimensions of the shape of `over`, and keeps them with size 1."""
        sizes = [1 if dim in dims else size for dim, size in enumerate(over.sizes)]
        window = [size if dim in dims else 1 for dim, size in enumerate(over.sizes)]
        return self.reduce_window(
            self.temporary(dtype, sizes, over),
            combine,
            window,
            lambda point, offsets: body([at + offset for at, offset in zip(point, offsets, strict=True)]),
        )

    def pool(self, combine: Combine, dtype: torch.dtype, like: Buffer, window: Sequence[Index], tap: Tap) -> Body:
        """Reads the reductions of `tap` over a window for each element of `like`. A small window is unrolled."""
        pooled = self.temporary(dtype, like.sizes, like.whole)
        fixed = [size for size in window if isinstance(size, int)]
        if len(fixed) < len(window) or math.prod(fixed) > LARGEST_UNROLLED_WINDOW:
            return functools.partial(read, self.reduce_window(pooled, combine, window, tap))

        def unrolled(point: Point) -> Expr:
            taps = (tap(point, list(offsets)) for offsets in itertools.product(*map(range, fixed)))
            return functools.reduce(functools.partial(expr.apply, combine.op), taps)

        return functools.partial(read, self.define(pooled, unrolled))

    def compute(self, dtype: torch.dtype, like: Strided, body: Body) -> Strided:
        """A temporary with the shape of `like`."""
        return self.define(self.temporary(dtype, like.sizes, like), body)


def loops_over(view: Strided) -> tuple[tuple[Var, ...], Point]:
    """Loops that walk a view in memory order, and its coordinates in terms of them."""
    by_dim = {dim: Var(view.sizes[dim]) for dim in memory_order(view.sizes, view.strides)}
    return tuple(by_dim.values()), [by_dim.get(dim, 0) for dim in range(view.rank)]


def reshaped(point: Point, sizes: Sequence[Index], new_sizes: Sequence[Index]) -> Point:
    """The coordinates of the same element after a reshape."""
    return arith.unflatten(arith.flatten(point, sizes), new_sizes)
