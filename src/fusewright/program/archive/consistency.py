"""Checks that a signature from a file is within the limits, and that calls can be checked against it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from fusewright.program import formulas, limits
from fusewright.program.signature import Dimension, Signature, Size, TensorSlot
from fusewright.program.trees import Tree

T = TypeVar("T")


def expect(value: object, kind: type[T], what: str) -> T:
    """A bool is no int here."""
    if not isinstance(value, kind) or type(value) is not kind:
        raise TypeError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def check_tensor_size(sizes: Sequence[int], itemsize: int) -> None:
    limits.require(len(sizes), limits.RANK, "the rank of a tensor")
    # The strides of an empty tensor are as large as if it were not.
    limits.require(math.prod(filter(None, sizes)), limits.SIZE, "the product of a tensor's sizes")
    limits.require(math.prod(sizes) * itemsize, limits.TENSOR_BYTES, "the number of bytes in a tensor")


def count_leaves(trees: Iterable[tuple[str, Tree]]) -> int:
    """Each leaf's name repeats the keys above it, so names can take far more room than the file."""
    count = length = 0
    for root, tree in trees:
        limits.require(len(expect(root, str, "a name")), limits.NAME_LENGTH, "the length of a name")
        for path in tree.paths(root):
            count, length = count + 1, length + len(path)
            limits.require(count, limits.LEAVES, "the number of leaves")
            limits.require(length, limits.ALL_NAMES_LENGTH, "the length of the names of all leaves")
    return count


def check_signature(signature: Signature) -> None:
    if (count := count_leaves(signature.parameters.items())) != len(signature.slots):
        raise ValueError(f"the parameters have {count} leaves, but {len(signature.slots)} are described")
    if not 0 <= expect(signature.positional, int, "positional") <= len(signature.parameters):
        raise ValueError(f"{signature.positional} of {len(signature.parameters)} parameters cannot be positional")
    limits.require(len(signature.dimensions), limits.SYMBOLS, "the number of symbols")
    for name, dimension in signature.dimensions.items():
        _check_symbol(name, dimension)
    for symbol, name in expect(signature.dim_names, dict, "dim_names").items():
        limits.require(len(expect(name, str, "a name")), limits.NAME_LENGTH, "the length of a name")
        if symbol not in signature.dimensions or not name.isidentifier():
            raise ValueError(f"{symbol!r} cannot be called {name!r}")
    _check_sizes(signature)
    limits.require(len(expect(signature.conditions, list, "conditions")), limits.CONDITIONS, "the number of conditions")
    examples = signature.examples
    for condition in signature.conditions:
        _check_formula(condition, signature, is_size=False)
        # It need not hold: a program from torch.export.load has made-up examples.
        formulas.parse(condition)(examples)
    for reason in expect(signature.reasons, dict, "reasons").values():
        limits.require(len(expect(reason, str, "a reason")), limits.NAME_LENGTH, "the length of a reason")


def _check_symbol(name: str, dimension: Dimension) -> None:
    if not (name.isascii() and name.isidentifier()) or formulas.names_in(name) != {name}:
        raise ValueError(f"{name!r} cannot be a symbol")
    if dimension.high is not None:
        expect(dimension.high, int, f"the highest value of {name}")
    for number in (dimension.low, dimension.example):
        limits.require(abs(expect(number, int, f"a value of {name}")), limits.SIZE, f"a value of {name}")
    if dimension.example not in dimension:
        raise ValueError(f"{name} must be {dimension}, but its example is {dimension.example}")


def _check_formula(text: Any, signature: Signature, *, is_size: bool) -> None:
    formulas.check_limits(expect(text, str, "a formula"), is_size=is_size)
    formulas.parse(text)
    if unknown := [name for name in formulas.names_in(text) if name not in signature.dimensions]:
        raise ValueError(f"{text} has the unknown symbol {min(unknown)}")


def _check_sizes(signature: Signature) -> None:
    """Follows `Signature.check`, which learns at most one symbol from each size."""
    examples, learnt = signature.examples, set[str]()
    at_examples: dict[Size, int] = {}
    for _, dim, size in signature.sizes:
        if type(size) is not int and size not in at_examples:
            _check_formula(size, signature, is_size=True)
            new = formulas.names_in(size) - learnt
            steps = {formulas.evaluate(size, examples | dict.fromkeys(new, at)) for at in (0, 1)} if new else ()
            if len(new) > 1 or len(steps) == 1:
                raise ValueError(f"{', '.join(sorted(new))} cannot be learnt from the size {size}")
            learnt |= new
        if size not in at_examples:
            at_examples[size] = expect(formulas.evaluate(size, examples), int, f"the size {size}")
            limits.require(abs(at_examples[size]), limits.SIZE, "a size")
        if dim is not None and at_examples[size] < 0:
            raise ValueError(f"the size {size} is negative")
    if unused := examples.keys() - learnt:
        raise ValueError(f"no argument has the symbol {min(unused)}")
    for slot in signature.slots:
        if isinstance(slot, TensorSlot):
            check_tensor_size([at_examples[size] for size in slot.sizes], slot.dtype.itemsize)
