"""Memory is planned at a ceiling, so one that is too low would let a kernel write beyond its place."""

import operator
import random

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.ceilings import ceiling
from fusewright.ir.algebra.index import Symbol, evaluate, symbols

LENGTH = Symbol("length", 0, 8)
KEPT = Symbol("kept", 0, 4, LENGTH)
PAIRS = Symbol("pairs", 1, 4, KEPT * KEPT + 1)
ANY = Symbol("any", 0, 4)


def random_index(draw, depth):
    if not depth:
        return draw.choice([LENGTH, KEPT, PAIRS, ANY, draw.randint(-3, 9)])
    left, right = random_index(draw, depth - 1), random_index(draw, draw.randrange(depth))
    divisions = arith.floor_div, arith.mod
    function = draw.choice([operator.add, operator.sub, operator.mul, arith.minimum, arith.maximum, *divisions])
    return function(left, arith.maximum(right, 1) if function in divisions else right)


def test_no_value_is_above_its_ceiling():
    draw = random.Random(0)
    bounded = 0
    for _ in range(1000):
        index = random_index(draw, draw.randint(1, 3))
        if (most := ceiling(index, {LENGTH})) is None:
            assert ANY in symbols(index)
            continue
        bounded += bool(symbols(index) - {LENGTH})
        for _ in range(20):
            length = draw.randint(0, 9)
            kept = draw.choice([0, length, draw.randint(0, length)])
            values = {LENGTH: length, KEPT: kept, PAIRS: draw.randint(1, kept * kept + 1), ANY: draw.randint(0, 99)}
            assert evaluate(index, values) <= evaluate(most, {LENGTH: length})
    assert bounded > 400


def test_a_size_that_only_grows_is_taken_at_its_bound():
    assert ceiling(KEPT * 12 + 4, {LENGTH}) == LENGTH * 12 + 4
    assert ceiling(arith.minimum(ANY, LENGTH), {LENGTH}) == LENGTH
    assert ceiling(ANY + KEPT, {LENGTH}) is None
