"""A formula means in the IR, whether evaluated or compiled, what it does in Python."""

import ctypes
import math
import random

import pytest
import torch

from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import Builder, module_text
from fusewright.llvm.ssa import I64
from fusewright.llvm.target import host_target
from fusewright.program import formulas, sizes
from fusewright.runtime import library
from fusewright.standalone.size_checks import SizesWithFloats

POINTS = [(0, 0), (1, 2), (5, 0), (-7, 2), (12, -5), (9, 9), (10, 3)]


def formula(rng, depth, *, is_integer=False):
    if not depth:
        return rng.choice(["a", "b", "a", "b", "0", "1", "3", "-2", *([] if is_integer else ["0.3", "2.5"])])
    whole = [formula(rng, rng.randrange(depth), is_integer=True) for _ in range(2)]
    left, right = (formula(rng, rng.randrange(depth), is_integer=is_integer) for _ in range(2))
    choices = [
        *(f"({left} {op} {right})" for op in "+-*"),
        *(f"({whole[0]} {op} {whole[1]})" for op in ("//", "%", "&", "|")),
        *(f"{name}({left}, {right})" for name in ("min", "max", "torch.sym_max")),
        *(f"{name}({formula(rng, depth - 1)})" for name in ("round", "int", "math.floor", "math.ceil")),
        *(f"abs({left})", f"(({left}) ** 2)", f"(-{left})", f"({whole[0]} if a < b else 3)"),
    ]
    return rng.choice(choices + ([] if is_integer else [f"({left} / {right})", f"math.sqrt({left})", f"float({left})"]))


def in_python(text, a, b):
    """None if it has no value."""
    try:
        return eval(text, {"math": math, "torch": torch, "a": a, "b": b})
    except (ArithmeticError, ValueError):
        return None


def test_a_condition_holds_in_the_ir_and_in_its_code_exactly_when_it_does_in_python():
    rng, target = random.Random(0), host_target()
    texts = [
        f"{formula(rng, 3)} {rng.choice(['<', '<=', '==', '!=', '>=', '>'])} {formula(rng, 1)}" for _ in range(200)
    ]
    texts += [f"not ({text})" for text in texts[:40]]
    texts += [f"a > 3 {word} ({text})" for word in ("and", "or") for text in texts[:20]]
    conditions = list(map(formulas.condition, texts))
    functions = []
    for at, condition in enumerate(conditions):
        builder = Builder(target, f"margin{at}", [I64, I64], I64)
        size = SizesWithFloats(builder, lambda builder=builder: builder.leave(builder.integer(-1)))
        size.known |= zip(map(sizes.symbol, "ab"), builder.parameters, strict=True)
        functions.append(builder.finish(size(condition.margin)))
    names = [each.name for each in functions]
    code = library.load(library.kernels_from_source(module_text(functions), names, target, object_code))
    answers = set()
    for name, condition in zip(names, conditions, strict=True):
        margin = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(code[name])
        for a, b in POINTS:
            answers.add(wanted := in_python(condition.text, a, b))
            assert condition.holds({"a": a, "b": b}) == (margin(a, b) >= 0), (condition.text, a, b)
            # Python also gives a value where only the branch that is not taken has none.
            if " if " not in condition.text or not wanted:
                assert condition.holds({"a": a, "b": b}) == bool(wanted), (condition.text, a, b)
    assert answers == {True, False, None}


def test_a_size_is_spelt_as_a_formula_that_gives_it_again():
    rng = random.Random(1)
    for text in (formula(rng, 3, is_integer=True) for _ in range(300)):
        size = formulas.size(text)
        again = formulas.size(sizes.spelt(size))
        for a, b in POINTS:
            if (wanted := in_python(text, a, b)) is not None:
                assert sizes.evaluate(size, {"a": a, "b": b}) == sizes.evaluate(again, {"a": a, "b": b}) == wanted, text


@pytest.mark.parametrize(
    "text",
    ["(a + b + c + d + e + f) ** 32", "a ** 33", "2 ** 2 ** 99", "abs(" * 60 + "a" + ")" * 60, "-" * 300 + "a"],
    ids=["terms", "degree", "bits", "doubling", "depth"],
)
def test_a_formula_that_would_grow_without_bound_is_refused(text):
    with pytest.raises(ValueError, match="the limit is"):
        formulas.condition(f"{text} > 0")
