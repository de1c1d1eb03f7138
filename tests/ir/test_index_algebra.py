"""Simplifications and proofs against brute force. A false proof is a wrong answer in some kernel."""

import itertools
import operator
import random

import pytest

from fusewright.ir.algebra import arith, bounds
from fusewright.ir.algebra.index import Compound, IndexOp, Symbol, Var, coefficient, terms
from fusewright.ir.axes import blocks_of, find_split

PLAIN = {IndexOp.FLOOR_DIV: operator.floordiv, IndexOp.MOD: operator.mod, IndexOp.MIN: min, IndexOp.MAX: max}


def value(index, point):
    total = 0
    for monomial, term in terms(index).items():
        for atom in monomial:
            if isinstance(atom, Compound):
                term *= PLAIN[atom.function](value(atom.left, point), value(atom.right, point))
            else:
                term *= point[atom]
        total += term
    return total


class Nest:
    """Three loops, perhaps ragged or empty, under symbols of which one may be negative."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        pick = self.random.choice
        n, m, k = self.symbols = Symbol("n", 2, 6), Symbol("m", 0, 4), Symbol("k", pick([None, -2]), 3)
        if pick([True, False]):
            i, j = blocks_of(pick([n, 2 * n + m, 7]), pick([2, 4, n]))
        else:
            i = Var(pick([4, 6, n, m, n + 1]))
            j = Var(pick([2, 3, n, i + 1, i, 4 - i, arith.floor_div(n, 2)]))
        self.axes = i, j, Var(pick([2, 4, n]))
        self.divisors = [2, 3, 4, 6, 8, n, n, 2 * n, n + 1, n * n, n - 1, m + 1, i + 1]
        self.weights = [1, 1, 2, 3, 4, -1, -2, n, 2 * n, -n, m, k]
        points = [{n: a, m: b, k: c} for a, b, c in itertools.product([2, 3, 6], [0, 1, 4], [-2, 0, 3])]
        for axis in self.axes:
            points = [point | {axis: at} for point in points for at in range(value(axis.extent, point))]
        self.points = self.random.sample(points, min(len(points), 120))

    def leaf(self, index):
        return index, [value(index, point) for point in self.points]

    def index(self, depth):
        """A random index, and its value at each point worked out without simplifying."""
        pick = self.random.choice
        if depth == 0:
            linear = sum(axis * pick(self.weights) for axis in self.random.sample(self.axes, pick([0, 1, 1, 2, 3])))
            return self.leaf(linear + pick([0, 0, 0, 1, -1, 5, -3, *self.symbols]))
        left = self.index(depth - 1)
        function = pick([*PLAIN, IndexOp.FLOOR_DIV, IndexOp.MOD, operator.add, operator.sub, operator.mul])
        if function in (IndexOp.FLOOR_DIV, IndexOp.MOD):
            right = self.leaf(pick(self.divisors))
        else:
            right = self.leaf(pick(self.weights)) if function is operator.mul else self.index(pick(range(depth)))
        built = arith.BUILDERS.get(function, function)(left[0], right[0])
        return built, list(map(PLAIN.get(function, function), left[1], right[1]))


@pytest.mark.parametrize("seed", range(40))
def test_simplifications_and_proofs_hold_at_every_point(seed):
    nest, proofs = Nest(seed), 0
    for _ in range(40):
        index, values = nest.index(nest.random.randint(1, 3))
        assert nest.leaf(index)[1] == values
        assert nest.leaf(arith.recombine(index))[1] == values
        assert not bounds.less_equal(min(values) + 1, index)
        assert not bounds.less_equal(index, max(values) - 1)
        proofs += bounds.less_equal(min(values), index)
        if (limits := bounds.constant_range(index)) is not None:
            assert limits[0] <= min(values) and max(values) <= limits[1]
        if arith.is_multiple(index, 2):
            assert all(each % 2 == 0 for each in values)
        if (step := coefficient(index, last := nest.axes[-1])) is not None:
            assert values == [value(index, at | {last: 0}) + at[last] * value(step, at) for at in nest.points]
    assert proofs


@pytest.mark.parametrize("seed", range(20))
def test_digits_rejoin_to_the_same_position(seed):
    nest = Nest(seed)
    for _ in range(15):
        index, values = nest.index(nest.random.randint(0, 1))
        sizes = nest.random.choices(nest.divisors, k=3)
        assert nest.leaf(arith.flatten(arith.unflatten(index, sizes), sizes))[1] == values


def test_an_axis_is_not_split_by_a_divisor_that_loops_change():
    outer = Var(5)
    inner = Var(3 * (outer + 1))
    assert find_split([outer, inner], [arith.floor_div(inner, outer + 1)]) is None
