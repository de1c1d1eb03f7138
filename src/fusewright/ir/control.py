"""Loops and branches, as calls that own their bodies.

A body is a program of its own, whose inputs are the values that it takes from outside. It hands a value to the next
iteration, or to what follows, by updating such an input. So a pass never looks across the edge of a body.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, Call, LoopProgram, Marker, Step, updated_by, values_in


@dataclass(frozen=True, eq=False)
class ControlFlow(Call):
    """A loop or a branch.

    Its first argument is the count or the flag. The others are its bodies' inputs, which must stay in memory.
    """

    function: Marker
    bodies: tuple[LoopProgram, ...] = ()
    index: Symbol | None = None


def for_loop(count: Index, body: Sequence[Step], origin: Origin, index: Symbol | None = None) -> ControlFlow:
    """`for index in range(count): body`"""
    return replace(_owning(Marker.FOR, count, [body], origin), index=index)


def while_loop(flag: Buffer, body: Sequence[Step], origin: Origin) -> ControlFlow:
    """`while flag: body`, where the flag is one bool, which the body updates."""
    return _owning(Marker.WHILE, flag.whole, [body], origin)


def branch(flag: Buffer, body: Sequence[Step], otherwise: Sequence[Step], origin: Origin) -> ControlFlow:
    return _owning(Marker.IF, flag.whole, [body, otherwise], origin)


def filling(step: ControlFlow, buffers: Sequence[Buffer]) -> ControlFlow:
    """Makes buffers the step's results: they have no values before it, and its bodies write their every element."""
    others = tuple(each for each in step.args[1:] if getattr(each, "buffer", None) not in buffers)
    mutated = tuple(each for each in step.mutates if each not in buffers)
    return replace(step, args=(step.args[0], *others), mutates=mutated, results=list(buffers))


def with_new_bodies(step: ControlFlow, bodies: Sequence[Sequence[Step]]) -> ControlFlow:
    """The step with other bodies, which may take other values from outside."""
    new = _owning(step.function, step.args[0], bodies, step.origin)
    checked = (replace(body, checks=old.checks) for body, old in zip(new.bodies, step.bodies, strict=True))
    filled = [each for each in values_in(step.results) if isinstance(each, Buffer)]
    return filling(replace(new, index=step.index, bodies=tuple(checked)), filled)


def load_integer(symbol: Symbol, source: Strided, origin: Origin) -> Call:
    """Has the host learn a symbol from one int64 in memory."""
    return Call(Marker.LOAD, (source,), {}, None, origin, None, (Binding(symbol, source.buffer),))


def _owning(marker: Marker, selector: object, bodies: Sequence[Sequence[Step]], origin: Origin) -> ControlFlow:
    steps = [step for body in bodies for step in body]
    updated = dict.fromkeys(value for step in steps for value in updated_by(step))
    made = {value for step in steps for value in step.writes if value not in updated_by(step)}
    inputs = tuple(
        each for each in {value: None for step in steps for value in step.reads} | updated if each not in made
    )
    return ControlFlow(
        marker,
        (selector, *(each.whole if isinstance(each, Buffer) else each for each in inputs)),
        {},
        None,
        origin,
        None,
        mutates=tuple(each for each in updated if each not in made),
        may_keep_arguments=True,
        bodies=tuple(LoopProgram(inputs, (), tuple(body), ()) for body in bodies),
    )


def blocks(program: LoopProgram) -> Iterator[LoopProgram]:
    """The program, and every body in it at any depth."""
    yield program
    for step in program.steps:
        for body in step.bodies if isinstance(step, ControlFlow) else ():
            yield from blocks(body)


def in_every_block(program: LoopProgram, change: Callable[[LoopProgram], LoopProgram]) -> LoopProgram:
    """Runs a pass on each body, innermost first, and then on the program."""
    steps = (
        replace(step, bodies=tuple(in_every_block(body, change) for body in step.bodies))
        if isinstance(step, ControlFlow)
        else step
        for step in program.steps
    )
    return change(with_steps(program, steps))


def with_steps(program: LoopProgram, steps: Iterable[Any]) -> LoopProgram:
    """The program with other steps. They may be kernels: a fused program keeps this type, so a body can be either."""
    return replace(program, steps=tuple(steps))
