"""Native helpers for tensors and other Python objects. One that fails leaves Python's error set."""

from fusewright.host.emit.records import Record
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I32, I64, PTR, Type, Value
from fusewright.llvm.target import Target
from fusewright.runtime.cpython.abi import Abi
from fusewright.runtime.tensors import OVERFLOW


def object_functions(target: Target, abi: Abi) -> list[Function]:
    emitters = (_is_plain, _fits, _dimension, _address, _integer, _dtype_code, _report_overflow)
    return [*(emit(target, abi) for emit in emitters), *(_sequence(target, kind) for kind in ("Tuple", "List"))]


def _ask(abi: Abi, tensor: Value, what: str, type: Type, *arguments: Value) -> Value:
    """A property of a Python tensor through PyTorch's stable C interface, or 0 if that fails."""
    builder = tensor.builder
    answer = Record.on_stack(builder, [0]).pointer
    builder.call(f"aoti_torch_get_{what}", I32, Record(tensor).place(abi.tensor_in_object), *arguments, answer)
    return builder.load(type, answer)


def _leave_unless(condition: Value, result: Value) -> None:
    with condition.builder.when(~condition, rarely=True):
        condition.builder.leave(result)


def _is_plain(target: Target, abi: Abi) -> Function:
    """Whether an object is a strided tensor with no lazy sign, wrapper or subclass, whose memory is there."""
    builder = Builder(target, "is_plain", [PTR], BOOL)
    (tensor,) = builder.parameters
    no = builder.constant(BOOL, False)
    kind = Record(tensor).address(abi.type_in_object)
    _leave_unless(kind.eq(builder.external("tensor_type")) | kind.eq(builder.external("parameter_type")), no)
    keys = Record(Record(tensor).address(abi.tensor_in_object))[abi.keys_in_impl]
    _leave_unless((keys & ~abi.plain_keys).eq(0), no)
    return builder.finish(_ask(abi, tensor, "storage_size", I64) > 0)


def _fits(target: Target, abi: Abi) -> Function:
    """Whether an object is a plain tensor of a layout.

    That is its dtype's code, its GPU's index or -1, its rank, and a size and stride per dimension.
    """
    builder = Builder(target, "fits", [PTR, PTR], BOOL)
    tensor, pointer = builder.parameters
    no = builder.constant(BOOL, False)
    layout = Record(pointer)
    _leave_unless(builder.call("is_plain", BOOL, tensor), no)
    for at, (what, type) in enumerate((("dtype", I32), ("device_index", I32), ("dim", I64))):
        _leave_unless(_ask(abi, tensor, what, type).to(I64).eq(layout[at]), no)
    sizes, strides = (Record(_ask(abi, tensor, what, PTR)) for what in ("sizes", "strides"))
    with builder.loop(0, layout[2]) as dim:
        size = layout[dim * 2 + 3]
        _leave_unless(sizes[dim].eq(size) & ((size < 2) | strides[dim].eq(layout[dim * 2 + 4])), no)
    return builder.finish(builder.constant(BOOL, True))


def _dtype_code(target: Target, abi: Abi) -> Function:
    builder = Builder(target, "dtype_code", [PTR], I32)
    return builder.finish(_ask(abi, builder.parameters[0], "dtype", I32))


def _report_overflow(target: Target, abi: Abi) -> Function:
    """Sets Python's error, and returns null for the caller to pass on."""
    builder = Builder(target, "report_overflow", [], PTR)
    builder.call_void("PyErr_SetString", builder.external("size_error"), builder.string(OVERFLOW))
    return builder.finish(builder.constant(PTR, 0))


def _dimension(target: Target, abi: Abi) -> Function:
    """A size or stride of a plain tensor. It is -1 for any other object, with no error set."""
    builder = Builder(target, "dimension", [PTR, I64, BOOL], I64)
    tensor, dim, is_stride = builder.parameters
    unknown = builder.integer(-1)
    _leave_unless(builder.call("is_plain", BOOL, tensor), unknown)
    _leave_unless(dim < _ask(abi, tensor, "dim", I64), unknown)
    numbers = builder.select(is_stride, _ask(abi, tensor, "strides", PTR), _ask(abi, tensor, "sizes", PTR))
    return builder.finish(Record(numbers)[dim])


def _integer(target: Target, abi: Abi) -> Function:
    """Stores the integer that `function(first, second)` returns."""
    builder = Builder(target, "integer_from", [PTR, PTR, PTR, PTR], BOOL)
    function, first, second, place = builder.parameters
    arguments = Record.on_stack(builder, [first, second]).pointer
    null = builder.constant(PTR, 0)
    found = builder.call("PyObject_Vectorcall", PTR, function, arguments, builder.integer(2), null)
    _leave_unless(found.ne(0), builder.constant(BOOL, False))
    builder.store(builder.call("PyLong_AsLongLong", I64, found), place)
    builder.call_void("Py_DecRef", found)
    return builder.finish(builder.call("PyErr_Occurred", PTR).eq(0))


def _address(target: Target, abi: Abi) -> Function:
    """Stores where a tensor's first element is. Python deals with any that is not plain."""
    builder = Builder(target, "address", [PTR, PTR, PTR], BOOL)
    tensor, name, place = builder.parameters
    with builder.when(builder.call("is_plain", BOOL, tensor)):
        found = _ask(abi, tensor, "data_ptr", PTR)
        builder.store(found, place)
        with builder.when(found.ne(0)):
            builder.leave(builder.constant(BOOL, True))
    return builder.finish(builder.call("integer_from", BOOL, builder.external("address_of"), tensor, name, place))


def _sequence(target: Target, kind: str) -> Function:
    """A new tuple or list of some objects, or of some integers."""
    builder = Builder(target, f"new_{kind.lower()}", [I64, PTR, BOOL], PTR)
    count, items, are_integers = builder.parameters
    null = builder.constant(PTR, 0)
    sequence = builder.call(f"Py{kind}_New", PTR, count)
    _leave_unless(sequence.ne(0), null)
    with builder.loop(0, count) as number:
        item = builder.variable(Record(items).address(number))
        with builder.when(~are_integers):
            builder.call_void("Py_IncRef", item.value)
        with builder.when(are_integers):
            item.value = builder.call("PyLong_FromLongLong", PTR, Record(items)[number])
        with builder.when(item.value.eq(0), rarely=True):
            builder.call_void("Py_DecRef", sequence)
            builder.leave(null)
        builder.call(f"Py{kind}_SetItem", I32, sequence, number, item.value)
    return builder.finish(sequence)
