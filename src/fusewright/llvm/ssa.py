"""Typed LLVM values, scalar or vector, with Python's operators."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from fusewright.llvm.builder import Builder


@dataclass(frozen=True, slots=True)
class Type:
    """A scalar or vector type. Unlike LLVM's own, an integer's says whether it is signed."""

    kind: Literal["float", "bfloat", "int", "uint", "bool", "ptr"]
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        if self.kind == "float":
            element = {16: "half", 32: "float", 64: "double"}[self.bits]
        else:
            element = self.kind if self.kind in ("ptr", "bfloat") else f"i{self.bits}"
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    def times(self, lanes: int) -> Type:
        """The same element type with `lanes` lanes."""
        return Type(self.kind, self.bits, lanes)

    @property
    def element(self) -> Type:
        return self.times(1)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def mangled(self) -> str:
        """The type as it is spelt in an intrinsic's name."""
        element = "p0" if self.kind == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def literal(self, number: float) -> str:
        """One element holding `number`, rounded or wrapped to fit."""
        if self.kind == "bool":
            return "true" if number else "false"
        if self.kind == "ptr":
            assert number == 0, "code embeds no address"
            return "null"
        if not self.is_float:
            half = 1 << (self.bits - 1)
            return str((int(number) + half) % (2 * half) - half)
        if self.bits == 32:
            try:
                (number,) = struct.unpack("<f", struct.pack("<f", number))
            except OverflowError:
                number = math.copysign(math.inf, number)
        return "0x" + struct.pack(">d", number).hex().upper()


BOOL = Type("bool", 1)
PTR = Type("ptr", 64)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
BF16 = Type("bfloat", 16)  # only for the operands of intrinsics

ValueOrNumber: TypeAlias = "Value | float"


class Value:
    """An SSA value. A Python number or a scalar beside it is spread to its type and lanes.

    Float arithmetic is strict IEEE, integer arithmetic wraps, and `//` and `%` truncate as in C.
    """

    __slots__ = ("builder", "name", "type")

    def __init__(self, builder: Builder, type: Type, name: str) -> None:
        self.builder = builder
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time; use Builder.when or select")

    def _binary(self, other: ValueOrNumber, floating: str, signed: str, unsigned: str = "") -> Value:
        left, right = self.builder.unify(self, other)
        opcode = floating if left.type.is_float else signed if left.type.kind == "int" else unsigned or signed
        assert opcode, f"no such operation on {left.type}"
        return self.builder.instruction(left.type, f"{opcode} {left}, {right.name}")

    def _compare(self, other: ValueOrNumber, floating: str, signed: str, unsigned: str) -> Value:
        left, right = self.builder.unify(self, other)
        test = f"fcmp {floating}" if left.type.is_float else f"icmp {signed if left.type.kind == 'int' else unsigned}"
        return self.builder.instruction(BOOL.times(left.type.lanes), f"{test} {left}, {right.name}")

    def like(self, number: float) -> Value:
        """A constant of this value's type."""
        return self.builder.constant(self.type, number)

    def __add__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "fdiv", "")

    def __floordiv__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "", "sdiv", "udiv")

    def __mod__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "frem", "srem", "urem")

    def __and__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "", "and")

    def __or__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "", "or")

    def __xor__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: ValueOrNumber) -> Value:
        return self._binary(other, "", "ashr", "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.builder.instruction(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: ValueOrNumber) -> Value:
        return self._compare(other, "olt", "slt", "ult")

    def __le__(self, other: ValueOrNumber) -> Value:
        return self._compare(other, "ole", "sle", "ule")

    def __gt__(self, other: ValueOrNumber) -> Value:
        return self._compare(other, "ogt", "sgt", "ugt")

    def __ge__(self, other: ValueOrNumber) -> Value:
        return self._compare(other, "oge", "sge", "uge")

    def eq(self, other: ValueOrNumber) -> Value:
        return self._compare(other, "oeq", "eq", "eq")

    def ne(self, other: ValueOrNumber) -> Value:
        return self._compare(other, "une", "ne", "ne")

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        assert self.type.lanes == 1, f"cannot spread {self.type} to {lanes} lanes"
        wide = self.type.times(lanes)
        if not self.name.startswith("%"):
            return Value(self.builder, wide, f"splat ({self})")
        first = self.builder.instruction(wide, f"insertelement {wide} poison, {self}, i32 0")
        text = f"shufflevector {first}, {wide} poison, <{lanes} x i32> zeroinitializer"
        return self.builder.instruction(wide, text)

    def to(self, element: Type) -> Value:
        """Converts each lane by value. A float beyond an integer type's range gives an arbitrary one."""
        source = self.type
        result = element.times(self.type.lanes)
        signed = source.kind == "int"
        if str(source) == str(result):
            return Value(self.builder, result, self.name)
        if source.is_float and result.is_float:
            opcode = "fpext" if result.bits > source.bits else "fptrunc"
        elif source.is_float:
            opcode = "fptosi" if result.kind == "int" else "fptoui"
            converted = self.builder.instruction(result, f"{opcode} {self} to {result}")
            return self.builder.instruction(result, f"freeze {converted}")
        elif result.is_float:
            opcode = "sitofp" if signed else "uitofp"
        elif "ptr" in (source.kind, result.kind):
            opcode = "ptrtoint" if source.kind == "ptr" else "inttoptr"
        else:
            opcode = "trunc" if result.bits < source.bits else "sext" if signed else "zext"
        return self.builder.instruction(result, f"{opcode} {self} to {result}")

    def bitcast(self, element: Type) -> Value:
        """The same bits as lanes of `element`."""
        result = element.times(self.type.lanes * self.type.bits // element.bits)
        return self.builder.instruction(result, f"bitcast {self} to {result}")

    def lane(self, position: Value | int) -> Value:
        if self.type.lanes == 1:
            return self
        where = f"i32 {position}" if isinstance(position, int) else position
        return self.builder.instruction(self.type.element, f"extractelement {self}, {where}")

    def with_lane(self, position: Value | int, element: Value) -> Value:
        if self.type.lanes == 1:
            return element
        where = f"i32 {position}" if isinstance(position, int) else position
        return self.builder.instruction(self.type, f"insertelement {self}, {element}, {where}")

    def shuffle(self, positions: list[int] | range, other: Value | None = None) -> Value:
        """Picks lanes from this vector followed by `other`."""
        if len(positions) == 1 and other is None:
            return self.lane(positions[0])
        picks = ", ".join(f"i32 {position}" for position in positions)
        second = f"{self.type} poison" if other is None else other
        text = f"shufflevector {self}, {second}, <{len(positions)} x i32> <{picks}>"
        return self.builder.instruction(self.type.times(len(positions)), text)

    def advance(self, element: Type, count: Value | int) -> Value:
        """The pointer `count` elements further on; a vector of counts gives a vector of pointers."""
        if isinstance(count, int):
            if count == 0:
                return self
            count = self.builder.constant(I64, count)
        result = PTR.times(max(count.type.lanes, self.type.lanes))
        return self.builder.instruction(result, f"getelementptr {element.element}, {self}, {count}")
