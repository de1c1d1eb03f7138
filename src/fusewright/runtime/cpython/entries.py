"""The two builtins through which Python enters any native host program.

An entry point owns the *slots* in which the program keeps its Python objects, and empties them however the
program ends. So generated code gives up on an error by returning null, and nothing leaks.
"""

from enum import IntEnum

from fusewright.host.emit.records import Record
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I32, I64, PTR, Value
from fusewright.llvm.target import Target
from fusewright.runtime.counters import Totals
from fusewright.runtime.cpython.abi import Abi

ARENA_SLOT = 0
FIRST_ARGUMENT_SLOT = 1


class Own(IntEnum):
    """The items of a builtin's `__self__`."""

    HEADER = 0
    BOUND = 1  # a list whose one item, which may be replaced, is a tuple of the objects that the code refers to
    OTHERWISE = 2


class Header(IntEnum):
    """The words that describe a program to its entry point."""

    RUN = 0
    ACCEPTS = 1
    ARGUMENTS = 2
    SLOTS = 3
    OWNS_ARGUMENTS = 4
    MOST_THREADS = 5
    FORM = 6


class Form(IntEnum):
    """How the list of results is returned."""

    LIST = 0
    TUPLE = 1
    ONLY_ITEM = 2


class CallRecord(IntEnum):
    """What an entry point tells the program, and then what the program tells the entry point."""

    THREADS = 0
    IS_PROFILED = 1
    GIVEN = 2  # null, or for each result a tensor to write it into or None
    ALLOCATIONS = 3
    DEALLOCATIONS = 4
    PEAK_BYTES = 5


def entry_functions(target: Target, abi: Abi) -> list[Function]:
    return [_enter(target, abi), _positional(target, abi), _boxed(target, abi)]


def _items(abi: Abi, pointer: Value) -> Record:
    return Record(Record(pointer).place(abi.items_in_tuple))


def _header(abi: Abi, own: Value) -> Record:
    return Record(own.builder.call("PyBytes_AsString", PTR, _items(abi, own).address(Own.HEADER)))


def _count(builder: Builder, call: Record, succeeded: Value) -> None:
    totals = Record(builder.external("totals"))
    freed = builder.select(succeeded, call[CallRecord.DEALLOCATIONS], call[CallRecord.ALLOCATIONS])
    for name, amount in (("calls", 1), ("allocations", call[CallRecord.ALLOCATIONS]), ("deallocations", freed)):
        totals[Totals.position(name)] += amount
    totals[Totals.position("last_call_peak_bytes")] = call[CallRecord.PEAK_BYTES]


def _enter(target: Target, abi: Abi) -> Function:
    """Runs the program on some arguments. `holder` is null, or a list of them that is to be emptied."""
    builder = Builder(target, "enter", [PTR, PTR, PTR, PTR, PTR], PTR)
    own, pointer, arguments, holder, given = builder.parameters
    header = Record(pointer)
    slots = Record.zeroed(builder, header[Header.SLOTS])
    with builder.loop(0, header[Header.ARGUMENTS]) as number:
        argument = Record(arguments).address(number)
        builder.call_void("Py_IncRef", argument)
        slots[number + FIRST_ARGUMENT_SLOT] = argument
    with builder.when(holder.ne(0)):
        everything = builder.integer(0), header[Header.ARGUMENTS]
        builder.call("PyList_SetSlice", I32, holder, *everything, builder.constant(PTR, 0))

    pool = Record.on_stack(builder, [1])
    with builder.when(Record(builder.external("is_forked"))[0].eq(0)):
        builder.call("torch_get_num_threads", I32, pool.pointer)
    threads = builder.min(builder.load(I32, pool.pointer).to(I64), header[Header.MOST_THREADS])
    flag = builder.call("PyDict_GetItem", PTR, builder.external("profiler_globals"), builder.external("profiler_flag"))
    call = Record.on_stack(builder, [threads, flag.eq(builder.external("python_true")).to(I64), given, 0, 0, 0])
    cell = Record(_items(abi, own).address(Own.BOUND))
    bound = Record(cell.address(abi.items_in_list)).address(0)
    builder.call_void("Py_IncRef", bound)
    results = builder.call(header.address(Header.RUN), PTR, _items(abi, bound).pointer, slots.pointer, call.pointer)
    builder.call_void("Py_DecRef", bound)

    _count(builder, call, results.ne(0))
    with builder.when(slots[ARENA_SLOT].ne(0)):
        builder.call("PyList_Append", I32, builder.external("idle_arenas"), slots.address(ARENA_SLOT))
    with builder.loop(0, header[Header.SLOTS]) as number, builder.when(slots[number].ne(0)):
        builder.call_void("Py_DecRef", slots.address(number))
    return builder.finish(results)


def _positional(target: Target, abi: Abi) -> Function:
    """Builds the entry `f(*arguments)`. A call that the program does not accept goes, as it is, to `otherwise`."""
    builder = Builder(target, "positional", [PTR, PTR, I64, PTR], PTR)
    own, arguments, count, keywords = builder.parameters
    header = _header(abi, own)
    null = builder.constant(PTR, 0)
    with (
        builder.when(keywords.eq(0) & count.eq(header[Header.ARGUMENTS])),
        builder.when(builder.call(header.address(Header.ACCEPTS), BOOL, arguments)),
    ):
        results = builder.call("enter", PTR, own, header.pointer, arguments, null, null)
        with builder.when(results.eq(0) | header[Header.FORM].eq(Form.LIST)):
            builder.leave(results)
        shaped = builder.variable(null)
        with builder.when(header[Header.FORM].eq(Form.TUPLE)):
            shaped.value = builder.call("PyList_AsTuple", PTR, results)
        with builder.when(header[Header.FORM].eq(Form.ONLY_ITEM)):
            shaped.value = builder.call("PySequence_GetItem", PTR, results, builder.integer(0))
        builder.call_void("Py_DecRef", results)
        builder.leave(shaped.value)
    otherwise = _items(abi, own).address(Own.OTHERWISE)
    return builder.finish(builder.call("PyObject_Vectorcall", PTR, otherwise, arguments, count, keywords))


def _boxed(target: Target, abi: Abi) -> Function:
    """Builds the entry `f(arguments)` or `f(arguments, given)`.

    The first is a list or tuple, and the second a tuple.
    """
    builder = Builder(target, "boxed", [PTR, PTR, I64, PTR], PTR)
    own, arguments, count, _ = builder.parameters
    header = _header(abi, own)
    null = builder.constant(PTR, 0)
    with builder.when(count > 0):
        box = Record(arguments).address(0)
        kind = Record(box).address(abi.type_in_object)
        items = builder.variable(null)
        is_list = kind.eq(builder.external("list_type"))
        with builder.when(kind.eq(builder.external("tuple_type"))):
            items.value = _items(abi, box).pointer
        with builder.when(is_list):
            items.value = Record(box).address(abi.items_in_list)
        is_box = is_list | kind.eq(builder.external("tuple_type"))
        with builder.when(is_box), builder.when(builder.call("PyObject_Size", I64, box).eq(header[Header.ARGUMENTS])):
            given = builder.variable(null)
            with builder.when(count > 1):
                given.value = _items(abi, Record(arguments).address(1)).pointer
            holder = builder.select(is_list & header[Header.OWNS_ARGUMENTS].ne(0), box, null)
            builder.leave(builder.call("enter", PTR, own, header.pointer, items.value, holder, given.value))
    message = builder.string("a host program takes one list or tuple that holds exactly its arguments")
    builder.call_void("PyErr_SetString", builder.external("type_error"), message)
    return builder.finish(null)
