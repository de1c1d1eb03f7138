"""Emits the function that checks a call's sizes and finds its version, from the checks that a Program evaluates.

fw_status fw_choose_version(const DLTensor *arguments, int64_t *symbols, size_t *version)
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

from fusewright.host.emit.records import Record
from fusewright.host.emit.sizes import SizeValues
from fusewright.ir.algebra.index import Index
from fusewright.ir.safety.checks import SizeCheck
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import F64, I32, I64, PTR, Value
from fusewright.llvm.target import Target
from fusewright.program import sizes
from fusewright.program.regions import Region
from fusewright.program.signature import FixedSlot, Signature
from fusewright.program.sizes import SATURATED, Computed, symbols_in
from fusewright.runtime.tensors import OVERFLOW
from fusewright.standalone.services import pattern_of
from fusewright.support.errors import BuildError

NAME = "fw_choose_version"
_NO_VERSION = "the library has no code for these sizes, which the model refuses or needs PyTorch for: "


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].builder.intrinsic(name, *operands)


def _rounding(name: str) -> Callable[[Value], Value]:
    def rounded(number: Value) -> Value:
        builder = number.builder
        bounded = builder.intrinsic("maxnum", builder.intrinsic("minnum", number, float(SATURATED)), -float(SATURATED))
        return builder.intrinsic(name, bounded).to(I64)

    return rounded


# As the tables in `program/sizes.py`. PyTorch's guards use none of those that are left out.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "float": lambda number: number.to(F64),
    "+": Value.__add__,
    "-": Value.__sub__,
    "*": Value.__mul__,
    "/": Value.__truediv__,
    "&": Value.__and__,
    "|": Value.__or__,
    "min": _intrinsic("minnum"),
    "max": _intrinsic("maxnum"),
    "abs": _intrinsic("fabs"),
    **{f"math.{name}": _intrinsic(name) for name in ("sqrt", "log2", "pow")},
    **{f"math.{name}": _rounding(name) for name in ("floor", "ceil", "trunc")},
    "round": _rounding("roundeven"),
    "math.isfinite": lambda number: (number - number).eq(0.0).to(I64),
}


class SizesWithFloats(SizeValues):
    """Sizes as values of a function, `Computed` symbols included."""

    def __init__(self, builder: Builder, give_up: Callable[[], None]) -> None:
        super().__init__(builder, give_up)
        self.builder = builder

    def __call__(self, index: Index) -> Value:
        for symbol in symbols_in(index):
            if isinstance(symbol, Computed) and symbol not in self.known:
                if symbol.function not in _FUNCTIONS:
                    raise BuildError(f"cannot build the program, since its sizes are tested with {symbol.name}")
                operands = [self._operand(each) for each in symbol.operands]
                self.known[symbol] = _FUNCTIONS[symbol.function](*operands)
        return super().__call__(index)

    def _operand(self, operand: Index | float) -> Value:
        return self.builder.constant(F64, operand) if isinstance(operand, float) else super().__call__(operand)


def choose_version(signature: Signature, regions: Sequence[Region], target: Target) -> Function:
    builder = Builder(target, NAME, [PTR, PTR, PTR], I32)
    arguments, symbols, version = builder.parameters

    def refuse(function: str, message: str, values: Iterable[Index] = ()) -> None:
        # What is computed on the way out is not there for the code that goes on.
        known, size.known = size.known, dict(size.known)
        numbers = [size(each) for each in values]
        words = Record.on_stack(builder, numbers).pointer
        pattern = builder.string(pattern_of(message, len(numbers)))
        builder.leave(builder.call(function, I32, pattern, words, builder.integer(len(numbers))))
        size.known = known

    def require(function: str, check: SizeCheck) -> None:
        with builder.when(size(check.margin) < 0, rarely=True):
            refuse(function, check.message, check.values)

    size = SizesWithFloats(builder, lambda: refuse("fw_refuse_sizes", OVERFLOW))
    checks = signature.size_checks
    positions = list(itertools.accumulate((not isinstance(each, FixedSlot) for each in signature.slots), initial=0))
    for given in checks.given:
        place = positions[given.leaf], -1 if given.dim is None else given.dim
        size.known[given.symbol] = builder.call("fw_given_size", I64, arguments, *map(builder.integer, place))
    for name, source in checks.sources.items():
        size.known[sizes.symbol(name)] = size(source.value)
    for check in checks.checks:
        require("fw_refuse_argument", check)
    for number, name in enumerate(signature.dimensions):
        Record(symbols)[number] = size(sizes.symbol(name))
    for number, region in enumerate(regions):
        with builder.when(size(region.margin) >= 0):
            Record(version)[0] = builder.integer(number)
            builder.leave(builder.constant(I32, 0))
    require("fw_refuse_sizes", checks.naming_symbols(-1, _NO_VERSION, list(signature.dimensions)))
    return builder.finish(builder.constant(I32, 0))
