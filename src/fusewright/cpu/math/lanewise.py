"""Scalar code run on each lane in turn, for what is too rare to deserve vector code."""

from collections.abc import Callable

from fusewright.llvm.ssa import Value


def each_lane(function: Callable[..., Value], *operands: Value) -> Value:
    """Applies a scalar function in a loop, so that the code does not grow with the lane count."""
    builder = operands[0].builder
    type = operands[0].type
    if type.lanes == 1:
        return function(*operands)
    slots = [builder.stack(type, 1) for _ in operands]
    for operand, slot in zip(operands, slots, strict=True):
        builder.store(operand, slot)
    with builder.loop(0, type.lanes) as lane:
        places = [slot.advance(type, lane) for slot in slots]
        builder.store(function(*(builder.load(type.element, place) for place in places)), places[0])
    return builder.load(type, slots[0])


def libm(name: str, *operands: Value) -> Value:
    """Calls the C library's `name`, or its float32 form."""
    builder = operands[0].builder
    element = operands[0].type.element
    symbol = f"{name}f" if element.bits == 32 else name
    return each_lane(lambda *scalars: builder.call(symbol, element, *scalars), *operands)


def patched(usual: Value, unusual: Value, compute: Callable[[], Value]) -> Value:
    """`usual`, but `compute()` in the lanes that are `unusual`. It is evaluated only if there are any."""
    builder = usual.builder
    result = builder.variable(usual)
    with builder.when(builder.any(unusual), rarely=True):
        result.value = builder.select(unusual, compute(), usual)
    return result.value
