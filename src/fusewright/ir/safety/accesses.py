"""Proves every load, store and view of a program in bounds, and turns what it cannot prove into checks for the host.

Tracing is not trusted: the only facts used are the least values of the symbols, and those are checked too. Later passes
merge, cut and reorder loops, but never reach an element that the program here does not.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import nonnegative
from fusewright.ir.algebra.forms import Forms
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp, Lookup, Var, atoms, variables
from fusewright.ir.algebra.intervals import Nest, moves
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, Call, Definition, LoopProgram, Step, leaves
from fusewright.ir.routines.views import OnViews
from fusewright.ir.safety.checks import SizeCheck, any_of, equal

# No count of bytes or points, and no index, may pass this. Sums of a few of them then still fit 64 bits.
LARGEST_SIZE = 1 << 61

_OUTSIDE = "elements {} to {} are used of a tensor whose memory holds {}"
_TOO_LARGE = "a size or index of {} is too large to compute with"
_RESULT = Origin("the result")


def check_accesses(program: LoopProgram) -> LoopProgram:
    """Adds the checks that are needed after those that the program has, whose messages say more."""
    checks: dict[object, SizeCheck] = {}
    # Every proof and simplification relies on the symbols' least values, so those come first.
    for check in (*_ranges_of_symbols(program), *program.checks, *needed_checks(program)):
        checks.setdefault(check.key, check)
    return replace(program, checks=tuple(checks.values()))


def needed_checks(program: LoopProgram) -> list[SizeCheck]:
    """All that must hold for the program to be safe and cannot be proved, in program order."""
    prover = _Prover({*program.inputs, *program.constants})
    for step in program.steps:
        prover.step(step)
    prover.origin = _RESULT
    prover.views(program.outputs)
    return [*_ranges_of_symbols(program), *prover.unproved]


def _ranges_of_symbols(program: LoopProgram) -> Iterator[SizeCheck]:
    def check(bindings: Iterable[Binding], origin: Origin) -> Iterator[SizeCheck]:
        for binding in bindings:
            symbol = binding.symbol
            is_integer = binding.size_of is None and binding.stride_of is None
            if symbol.low is not None and (is_integer or symbol.low > 0):
                message = f"the graph was traced for a size or integer of at least {symbol.low}, but got {{}}"
                if is_integer and isinstance(binding.value, Buffer):
                    message = f"the data gives a size or integer of {{}}, but what follows needs at least {symbol.low}"
                yield SizeCheck(symbol - symbol.low, message, (symbol,), origin)
            if symbol.high is not None:
                message = "the data gives a size of {}, but it can be at most {}"
                yield SizeCheck(symbol.high - symbol, message, (symbol, symbol.high), origin)

    yield from check(program.bindings, Origin("the arguments"))
    for step in program.steps:
        if isinstance(step, Call):
            yield from check(step.bindings, step.origin)


class _Prover:
    def __init__(self, given: set[object]) -> None:
        self.unproved: list[SizeCheck] = []
        self.origin = _RESULT
        self._given = given
        self._nest = functools.cache(Nest)
        self._spans: dict[tuple[object, ...], Index] = {}
        self._settled: set[tuple[object, ...]] = set()
        self._forms = Forms()

    def _is_new(self, *claim: object) -> bool:
        """Notes a claim. One that has been proved or checked before needs nothing more, as in most of a deep model."""
        count = len(self._settled)
        self._settled.add(claim)
        return len(self._settled) > count

    def _span(self, buffer: Buffer) -> Index:
        layout = buffer.sizes, buffer.strides
        if layout not in self._spans:
            self._spans[layout] = buffer.span
        return self._spans[layout]

    def step(self, step: Step) -> None:
        self.origin = step.origins[0]
        for value in (*step.reads, *step.writes):
            if isinstance(value, Buffer):
                self._buffer(value)
        if isinstance(step, Definition):
            self._definition(step)
        elif isinstance(step, Call):
            self.views((step.args, step.kwargs))
        else:
            # A schedule needs elements in every operand, unless it is made for any, or has nothing to write.
            written = 0 if isinstance(step, OnViews) and step.may_be_empty else step.written_elements
            for view, shape in step.shapes:
                self._operand(view, shape, written)
            if isinstance(step, OnViews):
                for view in step.written_views.values():
                    self._view(view)
                self._expressions(step.expressions)

    def _require(self, margin: Index, message: str, *values: Index, within: Iterable[Index] = ()) -> None:
        """`margin >= 0` must hold, unless one of the loops that it lies `within` has no iterations."""
        extents = tuple(within)
        if self._is_new("margin", margin, extents, values) and not self._nest(extents).proves(margin):
            # An extent may depend on an outer loop, which the host knows nothing of.
            longest = (self._nest(extents).interval(extent).high for extent in extents)
            margin = any_of([margin, *(-extent for extent in longest if not nonnegative(extent - 1))])
            if not nonnegative(margin):
                self.unproved.append(SizeCheck(margin, message, values, self.origin))

    def _limit(self, size: Index) -> None:
        if self._is_new("limit", size):
            self._require(LARGEST_SIZE - size, _TOO_LARGE, size)

    def _not_negative(self, sizes: Iterable[Index]) -> None:
        for size in sizes:
            self._require(size, "a tensor would have the negative size {}", size)

    def _buffer(self, buffer: Buffer) -> None:
        if buffer not in self._given and self._is_new("buffer", buffer.sizes, buffer.strides, buffer.dtype):
            self._not_negative(buffer.sizes)
            self._limit(self._span(buffer) * buffer.dtype.itemsize)

    def _definition(self, definition: Definition) -> None:
        self._limit(self._nest(()).interval(arith.points(definition.axes + definition.reduced)).high)
        self._access(definition.buffer, definition.index)
        if definition.last_index != definition.index:
            self._access(definition.buffer, definition.last_index)
        self._expressions([definition.value, *expr.lookup_values(definition.index)])

    def _expressions(self, roots: list[Expr]) -> None:
        for node in expr.walk(roots):
            if node.buffer is not None:
                self._access(node.buffer, node.index)
            elif not isinstance(node.index, int):
                self._arithmetic(node.index, is_compared=node.op is Op.NONNEGATIVE)

    def _access(self, buffer: Buffer, index: Index, view_sizes: tuple[Index, ...] = ()) -> None:
        if not self._is_new("access", buffer.sizes, buffer.strides, self._forms.of(index), view_sizes):
            return
        # Only the loops that the index names count, since a load may be hoisted out of the others.
        extents = view_sizes or _extents(index)
        self._arithmetic(index, is_compared=False)
        nest = self._nest(extents)
        span = self._span(buffer)
        low, high = nest.interval(index)
        for margin, pointwise in ((low, index), (span - 1 - high, span - 1 - index)):
            # An interval forgets how the parts of an index move together. Splitting cases does not, but is slower.
            if not nest.proves(margin) and not nonnegative(pointwise):
                self._require(margin, _OUTSIDE, low, high, span, within=extents)
        # An empty tensor has no memory, whatever its strides span.
        for size in () if span == buffer.numel else buffer.sizes:
            self._require(size - 1, "an element of an empty tensor is used", within=extents)

    def _arithmetic(self, index: Index, *, is_compared: bool) -> None:
        """Requires that nothing divided or compared overflows.

        Sums and products may wrap on their way to an address.
        """
        exact = [index] if is_compared else []
        for atom in atoms(index):
            if isinstance(atom, Lookup):
                # A bad index is replaced by 0.
                self._require(atom.bound - 1, "an index points into an empty dimension", within=_extents(atom))
            elif isinstance(atom, Compound):
                exact += atom.left, atom.right
                if atom.function in (IndexOp.FLOOR_DIV, IndexOp.MOD) and not moves(atom.right):
                    self._require(atom.right - 1, "an index is divided by {}", atom.right, within=_extents(index))
        for operand in exact:
            if isinstance(operand, int | Atom) and not moves(operand):  # nothing is added to it, so any int64 will do
                continue
            low, high = self._nest(_extents(operand)).interval(operand)
            self._limit(high)
            self._limit(-low)

    def views(self, tree: object) -> None:
        for leaf in leaves(tree):
            if isinstance(leaf, Strided):
                self._buffer(leaf.buffer)
                if leaf != leaf.buffer.whole:
                    self._view(leaf)

    def _view(self, view: Strided) -> None:
        if not self._is_new("view", view.buffer.sizes, view.buffer.strides, view.sizes, view.strides, view.offset):
            return
        self._not_negative(view.sizes)
        self._limit(view.numel)
        steps = (Var(size) * stride for size, stride in zip(view.sizes, view.strides, strict=True))
        if 0 not in view.sizes:
            self._access(view.buffer, view.offset + sum(steps), view.sizes)

    def _operand(self, view: Strided, shape: tuple[Index, ...], written: Index) -> None:
        """Checks an operand of a hand-written schedule, which walks `shape` with its strides."""
        for size, walked in zip(view.sizes, shape, strict=True):
            if self._is_new("operand", size, walked, written):
                self._require(equal(size, walked), "the sizes {} and {} must be equal", size, walked)
                if written != 0:
                    self._require(size - 1, "an operand is empty", within=[written])
        self._view(view)


def _extents(index: Index) -> tuple[Index, ...]:
    """The extents that may be 0, of the loops that an index names."""
    used = sorted(variables(index), key=lambda var: var.rank)
    return tuple(var.extent for var in used if not isinstance(var.extent, int) or var.extent < 1)
