"""Checks that a signature from a file is within the limits, and that calls can be checked against it."""

import keyword
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from fusewright.ir.algebra.index import Index
from fusewright.program import formulas, limits
from fusewright.program.layouts import IN_GRAPH, QUERIES
from fusewright.program.signature import Signature, TensorSlot, sizes_in
from fusewright.program.size_checks import Dimension
from fusewright.program.sizes import Condition, evaluate, names_in, spelt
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
    count = 0
    length = 0
    for root, tree in trees:
        limits.require(len(expect(root, str, "a name")), limits.NAME_LENGTH, "the length of a name")
        for path in tree.paths(root):
            count = count + 1
            length = length + len(path)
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
    check_conditions(signature.conditions, signature)
    for read in signature.layout_reads:
        limits.require(len(expect(read.place, str, "a place")), limits.NAME_LENGTH, "the length of a place")
        is_tensor = expect(read.leaf, int, "a leaf") >= 0 and isinstance(signature.slots[read.leaf], TensorSlot)
        if not is_tensor or read.query not in (*QUERIES, IN_GRAPH):
            raise ValueError(f"{read.query!r} cannot be asked of leaf {read.leaf}")
    if not signature.parameters.keys() >= {*signature.ordered_keywords}:
        raise ValueError(f"{signature.ordered_keywords} are not all parameters")


def check_conditions(conditions: Iterable[Condition], signature: Signature) -> None:
    examples = signature.examples
    for condition in conditions:
        _check_names(condition.text, condition.margin, signature)
        # It need not hold: a program from torch.export.load has made-up examples.
        condition.holds(examples)


def _check_symbol(name: str, dimension: Dimension) -> None:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name in formulas.RESERVED:
        raise ValueError(f"{name!r} cannot be a symbol")
    if dimension.high is not None:
        expect(dimension.high, int, f"the highest value of {name}")
    for number in (dimension.low, dimension.example):
        limits.require(abs(expect(number, int, f"a value of {name}")), limits.SIZE, f"a value of {name}")
    if dimension.example not in dimension:
        raise ValueError(f"{name} must be {dimension}, but its example is {dimension.example}")


def _check_names(text: str, formula: Index, signature: Signature) -> None:
    if unknown := names_in(formula) - signature.dimensions.keys():
        raise ValueError(f"{text} has the unknown symbol {min(unknown)}")


def _check_sizes(signature: Signature) -> None:
    examples = signature.examples
    at_examples: dict[Index, int] = {}
    for slot in signature.slots:
        for size in sizes_in(slot):
            if size not in at_examples:
                _check_names(spelt(size), size, signature)
                at_examples[size] = evaluate(size, examples)
                limits.require(abs(at_examples[size]), limits.SIZE, "a size")
            if isinstance(slot, TensorSlot) and at_examples[size] < 0:
                raise ValueError(f"the size {spelt(size)} is negative")
        if isinstance(slot, TensorSlot):
            check_tensor_size([at_examples[size] for size in slot.sizes], slot.dtype.itemsize)
    # Making them fails if a call could not tell the value of some symbol.
    _ = signature.size_checks
