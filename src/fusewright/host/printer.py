"""The host IR as text."""

from collections.abc import Iterator, Sequence

from fusewright.host.ir import (
    Allocate,
    CallAten,
    Check,
    Deallocate,
    For,
    HostProgram,
    If,
    Instruction,
    Launch,
    Load,
    Start,
    View,
    Wait,
    While,
    bodies,
)
from fusewright.ir.algebra.index import Index, from_terms, hint, terms, written_length
from fusewright.ir.buffer import Buffer
from fusewright.ir.printer import Printer, indent
from fusewright.ir.program import Binding
from fusewright.ir.safety.checks import SizeCheck

# Each offset is built on those under it, so writing one out can take exponentially long.
_LONGEST_OFFSET = 200


def _offset_text(offset: Index) -> str:
    return Printer().index(offset) if written_length(offset) <= _LONGEST_OFFSET else f"typically {hint(offset)}"


def _binding_text(binding: Binding) -> str:
    source = binding.value.name
    if binding.size_of is not None:
        source += f".size({binding.size_of})"
    elif binding.stride_of is not None:
        source += f".stride({binding.stride_of})"
    return f"{binding.symbol.name} = {source}"


def _check_text(check: SizeCheck) -> str:
    lower = -from_terms({monomial: factor for monomial, factor in terms(check.margin).items() if factor < 0})
    return f"check {Printer().index(lower)} <= {Printer().index(check.margin + lower)}"


def _entry_lines(program: HostProgram) -> list[str]:
    """Each binding, followed by the checks that it completes."""
    places = {binding.symbol: at for at, binding in enumerate(program.bindings, 1)}
    lines = [[], *([_binding_text(binding)] for binding in program.bindings)]
    for check in program.checks:
        lines[max(map(places.__getitem__, check.symbols), default=0)].append(_check_text(check))
    return ["; ".join(parts) for parts in lines if parts]


def _order_text(launch: Launch) -> str:
    """Nothing for the usual launch, which follows the one before it and starts on the first lane."""
    awaited = " and ".join(map(str, launch.after))
    waits = "" if launch.after == (1,) else f"; after {awaited} back" if awaited else "; at once"
    return waits + (f"; from lane {launch.lane}" if launch.lane else "")


def instruction_text(instruction: Instruction) -> str:
    printer = Printer()
    match instruction:
        case Allocate(buffer, offset, replaces):
            place = "own storage" if offset is None else f"arena + {_offset_text(offset)}"
            over = f" over {replaces.name}" if replaces else ""
            return f"Allocate {printer.declaration(buffer)} in {place}{over}"
        case Launch(kernel, inputs, outputs, symbols):
            results = printer.arguments(outputs, {})
            call = f"{kernel.name}({printer.arguments([*inputs, *symbols], {})})"
            return f"Launch {call} -> {results}{_order_text(instruction)}"
        case View(result, source):
            return f"View {result.name} = {printer.argument(source)}"
        case CallAten(_, args, kwargs, origin, results, out, bindings, _, checks):
            target = f"into {out.name}" if out else printer.argument(results)
            learnt = "".join(f"; {text}" for text in (*map(_binding_text, bindings), *map(_check_text, checks)))
            return f"CallAten {origin.op}({printer.arguments(args, kwargs)}) -> {target}{learnt}"
        case Deallocate(value):
            return f"Deallocate {value.name}"
        case Start(handle, collective, sources, targets, _, splits):
            given = printer.arguments([*(sources or targets), *splits], {"group": collective.group})
            return f"Start {handle.name} = {collective}({given}) -> {printer.arguments(targets, {})}"
        case Wait(handle):
            return f"Wait {handle.name}"
        case Load(symbol, source, checks):
            return "; ".join([f"Load {symbol.name} = {printer.argument(source)}", *map(_check_text, checks)])
        case Check(checks):
            return "; ".join(map(_check_text, checks))
        case For(count, _, index):
            return f"For {index.name} < {printer.index(count)}:" if index else f"For {printer.index(count)} times:"
        case While(flag) | If(flag):
            return f"{type(instruction).__name__} {flag.name}:"


def instruction_lines(block: Sequence[Instruction], margin: str = "  ") -> Iterator[tuple[Instruction, str]]:
    """Each line, with the instruction that it belongs to. Bodies are indented."""
    for instruction in block:
        yield instruction, margin + instruction_text(instruction)
        for number, body in enumerate(bodies(instruction)):
            if number and body:
                yield instruction, f"{margin}Else:"
            yield from instruction_lines(body, f"{margin}  ")


def host_text(program: HostProgram) -> str:
    printer = Printer()
    inputs = (printer.declaration(each) if isinstance(each, Buffer) else each.name for each in program.inputs)
    arena = _offset_text(program.arena_bytes)
    scratch = printer.index(program.scratch_bytes)
    entry = indent([*_entry_lines(program), f"# arena: {arena} bytes, and {scratch} of scratch per thread"])
    lines = (line for _, line in instruction_lines(program.instructions))
    return "\n".join(
        [f"host({', '.join(inputs)}):", *entry, *lines, f"  return {printer.arguments(program.outputs, {})}"]
    )
