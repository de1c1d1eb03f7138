"""Writes one LLVM function as text, with loops and branches as context managers.

Text is written directly because `llvmlite.ir` spells every vector constant lane by lane and has no
vector intrinsics, and emission time is compile time.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from fusewright.llvm.ssa import BOOL, I8, I32, I64, PTR, Type, Value, ValueOrNumber
from fusewright.llvm.target import Target

CACHE_LINE = 64


@dataclass(frozen=True)
class Function:
    name: str
    definition: str
    declarations: frozenset[str]
    helpers: tuple[Function, ...] = ()  # that only it calls


def module_text(functions: Iterable[Function], exported: Collection[str] | None = None) -> str:
    """The LLVM module that defines these functions and declares what they call.

    With `exported`, other objects see only those functions, and other libraries none.
    """
    functions = list(functions)
    if exported is not None:
        functions = [_with_linkage(each, "hidden" if each.name in exported else "internal") for each in functions]
    functions += [_with_linkage(helper, "internal") for each in functions for helper in each.helpers]
    defined = {function.name for function in functions}
    declarations = {line for function in functions for line in function.declarations}
    external = sorted(line for line in declarations if line.partition("@")[2].partition("(")[0] not in defined)
    return "\n".join([*(function.definition for function in functions), *external, ""])


def _with_linkage(function: Function, linkage: str) -> Function:
    return replace(function, definition=function.definition.replace("define", f"define {linkage}", 1))


class Variable:
    """A value carried round loops and out of branches. LLVM keeps it in registers."""

    def __init__(self, builder: Builder, initial: Value) -> None:
        self._builder = builder
        self.type = initial.type
        self._slot = builder.stack(initial.type, 1)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._builder.instruction(self.type, f"load {self.type}, {self._slot}")

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.statement(f"store {new.splat(self.type.lanes)}, {self._slot}")


class Builder:
    """One function under construction. Each method appends instructions, and `finish` gives the text."""

    def __init__(self, target: Target, name: str, parameters: Sequence[Type], result: Type | None) -> None:
        self.target = target
        self.name = name
        self._result = result
        self.parameters = [Value(self, type, f"%p{number}") for number, type in enumerate(parameters)]
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._count = 0
        # Entered round code that may not run, so that a cache of values can forget what it learnt there.
        self.branch_scope: Callable[[], AbstractContextManager[None]] = nullcontext

    def finish(self, result: Value | None = None) -> Function:
        self.leave(result)
        self.statement("unreachable")
        bits = self.target.vector_bits
        attributes = f'nounwind noinline "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes += f' "tune-cpu"="{self.target.tune}"' if self.target.tune else ""
        parameters = ", ".join(map(str, self.parameters))
        head = f"define {self._result or 'void'} @{self.name}({parameters}) {attributes} {{"
        text = "\n".join([head, "entry:", *self._stack, *self._lines, "}"])
        return Function(self.name, text, frozenset(self._declarations))

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def instruction(self, type: Type, text: str) -> Value:
        name = self._fresh("%v")
        self._lines.append(f"  {name} = {text}")
        return Value(self, type, name)

    def statement(self, text: str) -> None:
        self._lines.append(f"  {text}")

    # Values.

    def constant(self, type: Type, number: float) -> Value:
        return Value(self, type.element, type.literal(number)).splat(type.lanes)

    def vector(self, element: Type, numbers: Sequence[float]) -> Value:
        if len(numbers) == 1:
            return self.constant(element, numbers[0])
        lanes = ", ".join(f"{element} {element.literal(number)}" for number in numbers)
        return Value(self, element.times(len(numbers)), f"<{lanes}>")

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def unify(self, *operands: ValueOrNumber) -> list[Value]:
        """Brings values and Python numbers to one type and lane count."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        type = values[0].type.times(max(value.type.lanes for value in values))
        return [
            operand.splat(type.lanes) if isinstance(operand, Value) else self.constant(type, operand)
            for operand in operands
        ]

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)

    def select(self, condition: Value, if_true: ValueOrNumber, if_false: ValueOrNumber) -> Value:
        first, second = self.unify(if_true, if_false)
        lanes = max(first.type.lanes, condition.type.lanes)
        first, second = first.splat(lanes), second.splat(lanes)
        return self.instruction(first.type, f"select {condition}, {first}, {second}")

    def min(self, first: ValueOrNumber, second: ValueOrNumber) -> Value:
        """The smaller operand, or `second` if either is NaN."""
        first, second = self.unify(first, second)
        return self.select(first < second, first, second)

    def max(self, first: ValueOrNumber, second: ValueOrNumber) -> Value:
        """The larger operand, or `second` if either is NaN."""
        first, second = self.unify(first, second)
        return self.select(first > second, first, second)

    def fma(self, factor: ValueOrNumber, other: ValueOrNumber, addend: ValueOrNumber) -> Value:
        return self.intrinsic("fma" if self.target.has_fma else "fmuladd", factor, other, addend)

    def overflowing(self, operation: Literal["add", "mul"], left: Value, right: Value) -> tuple[Value, Value]:
        """The wrapped sum or product of two int64 values, and whether it overflowed."""
        name = f"llvm.s{operation}.with.overflow.i64"
        pair = "{i64, i1}"
        self._declarations.add(f"declare {pair} @{name}(i64, i64)")
        both = self.instruction(I64, f"call {pair} @{name}({left}, {right})").name
        wrapped = self.instruction(I64, f"extractvalue {pair} {both}, 0")
        return wrapped, self.instruction(BOOL, f"extractvalue {pair} {both}, 1")

    def any(self, mask: Value) -> Value:
        if mask.type.lanes == 1:
            return mask
        return self.call(f"llvm.vector.reduce.or.{mask.type.mangled}", BOOL, mask)

    def first_lanes(self, count: Value | int, lanes: int) -> Value:
        """A mask of `lanes` lanes with the first `count` set."""
        if isinstance(count, int):
            return self.vector(BOOL, [lane < count for lane in range(lanes)])
        return self.vector(I32, range(lanes)) < self.max(self.min(count, lanes), 0).to(I32)

    def fold(self, vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combines a vector's halves until `lanes` lanes are left."""
        while (width := vector.type.lanes) > lanes:
            vector = combine(vector.shuffle(range(width // 2)), vector.shuffle(range(width // 2, width)))
        return vector

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Joins a power-of-two number of equal vectors."""
        if len(parts) == 1:
            return parts[0]
        low = self.concatenate(parts[: len(parts) // 2])
        high = self.concatenate(parts[len(parts) // 2 :])
        return low.shuffle(range(2 * low.type.lanes), high)

    # Calls.

    def function(self, name: str, result: Type | None, parameters: Sequence[Type]) -> Value:
        """The address of a function, declared if it lies in another module."""
        self._declarations.add(f"declare {result or 'void'} @{name}({', '.join(map(str, parameters))})")
        return Value(self, PTR, f"@{name}")

    def external(self, name: str) -> Value:
        """The address of data that the linker supplies."""
        self._declarations.add(f"@{name} = external global [0 x i8]")
        return Value(self, PTR, f"@{name}")

    def string(self, text: str) -> Value:
        """The address of a C string."""
        return self.data(text.encode(errors="backslashreplace") + b"\0", alignment=1)

    def data(self, data: bytes, alignment: int = CACHE_LINE) -> Value:
        """The address of constant bytes."""
        name = f"@text.{hashlib.sha256(data).hexdigest()[:16]}"
        spelt = "".join(f"\\{byte:02X}" for byte in data)
        self._declarations.add(f'{name} = private constant [{len(data)} x i8] c"{spelt}", align {alignment}')
        return Value(self, PTR, name)

    def _call_text(self, callee: str | Value, result: Type | None, arguments: Sequence[Value]) -> str:
        if isinstance(callee, str):
            callee = self.function(callee, result, [argument.type for argument in arguments])
        return f"call {result or 'void'} {callee.name}({', '.join(map(str, arguments))})"

    def call(self, callee: str | Value, result: Type, *arguments: Value) -> Value:
        return self.instruction(result, self._call_text(callee, result, arguments))

    def call_void(self, callee: str | Value, *arguments: Value) -> None:
        self.statement(self._call_text(callee, None, arguments))

    def intrinsic(self, name: str, *operands: ValueOrNumber) -> Value:
        """Calls an `llvm.<name>` whose operands and result share one type."""
        values = self.unify(*operands)
        return self.call(f"llvm.{name}.{values[0].type.mangled}", values[0].type, *values)

    # Memory. Pointers need only their element's alignment.

    def stack(self, type: Type, count: int) -> Value:
        name = self._fresh("%s")
        self._stack.append(f"  {name} = alloca {type}, i32 {count}, align {CACHE_LINE}")
        return Value(self, PTR, name)

    def load(self, type: Type, pointer: Value, mask: Value | None = None) -> Value:
        """Loads adjacent lanes, or gathers from a vector of pointers. Lanes masked off read as zero."""
        if pointer.type.lanes > 1 or (mask is not None and type.lanes > 1):
            name = "gather" if pointer.type.lanes > 1 else "load"
            mask = self.constant(BOOL.times(type.lanes), True) if mask is None else mask
            callee = f"llvm.masked.{name}.{type.mangled}.{pointer.type.mangled}"
            return self.call(callee, type, pointer, mask, self.constant(type, 0))
        return self.instruction(type, f"load {type}, {pointer}, align {type.bits // 8}")

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        """Stores adjacent lanes, or scatters to a vector of pointers in lane order."""
        type = value.type
        if pointer.type.lanes > 1 or (mask is not None and type.lanes > 1):
            name = "scatter" if pointer.type.lanes > 1 else "store"
            mask = self.constant(BOOL.times(type.lanes), True) if mask is None else mask
            self.call_void(f"llvm.masked.{name}.{type.mangled}.{pointer.type.mangled}", value, pointer, mask)
        else:
            self.statement(f"store {value}, {pointer}, align {type.bits // 8}")

    def stream(self, value: Value, pointer: Value) -> None:
        """Stores past the caches. The pointer must be aligned to the value or to a cache line."""
        alignment = min(CACHE_LINE, value.type.lanes * value.type.bits // 8)
        self.statement(f"store {value}, {pointer}, align {alignment}, !nontemporal !{{i32 1}}")

    def prefetch(self, pointer: Value, offset_bytes: Value | int = 0, level: int = 1) -> None:
        """Hints that an address, valid or not, will be read soon from cache level `level`."""
        read, locality, data = (self.constant(I32, number) for number in (0, 4 - level, 1))
        self.call_void("llvm.prefetch.p0", pointer.advance(I8, offset_bytes), read, locality, data)

    # Control flow.

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def leave(self, result: Value | None = None) -> None:
        """Returns from the function."""
        self.statement("ret void" if result is None else f"ret {result}")
        self._start(self._fresh("dead"))

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        """A branch that runs the code inside only if the condition holds. `rarely` moves it off the usual path."""
        then = self._fresh("then")
        done = self._fresh("done")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.statement(f"br {condition}, label %{then}, label %{done}{weights}")
        self._start(then)
        with self.branch_scope():
            yield
        self.statement(f"br label %{done}")
        self._start(done)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A loop that tests at its end: `do body while condition()`."""
        body = self._fresh("loop")
        done = self._fresh("done")
        self.statement(f"br label %{body}")
        self._start(body)
        yield
        self.statement(f"br {condition()}, label %{body}, label %{done}")
        self._start(done)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A counted loop, `for counter in range(start, stop, step)`, with a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            if len(range(start, stop, step)) == 1:
                yield self.integer(start)
                return
        counter = self.variable(self.integer(start))
        with self.when(counter.value < stop), self.repeat(lambda: counter.value < stop):
            current = counter.value
            yield current
            counter.value = self.instruction(I64, f"add nsw {current}, {self.integer(step).name}")
