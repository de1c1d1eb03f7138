"""OpInfo's `error_inputs`: what eager refuses must raise, whichever way it is compiled."""

import functools
import warnings
from unittest import mock

import torch
from differences import compiled_graphs, raised
from long_runs import EXCLUDED, FAILED, PASSED, SHARED

import fusewright
from conformance.samples import OPS, Sample, compiling
from fusewright.support.errors import CompileError

WAYS = ("static", "dynamic", "Program", "dynamic_Program")
REFUSING_OPS = [name for name, op in OPS.items() if op.error_inputs_func is not None]
_BY_TRACING, _BY_US = "raised before reaching the compiler", "raised after reaching the compiler"
_ANSWERS = "answers"
_MOST_DYNAMIC_DIMS = 6  # some samples have 65, and `torch.export` takes minutes over so many symbols


class _Call(torch.nn.Module):
    """Calls the op on a sample's own tensors, uncopied, since what is wrong with them may be that they overlap."""

    def __init__(self, op, given):
        super().__init__()
        self._sample = Sample(op, "errors", 0, given)

    def tensors(self):
        return tuple(self._sample.given_tensors)

    def forward(self, *tensors):
        return self.run(lambda function: function, *tensors)

    def run(self, through, *tensors):
        args, kwargs = self._sample.arguments(tensors)
        return through(self._sample.op.op)(*args, **kwargs)


def _calls(op):
    torch.manual_seed(0)
    with mock.patch("torch.empty", functools.partial(_initialised, torch.empty)):
        return [_Call(op, each.sample_input) for each in op.error_inputs("cpu")]


def _initialised(empty, *args, **kwargs):
    """Some samples use uninitialised floats, and would then raise for a different reason each time."""
    tensor = empty(*args, **kwargs)
    if tensor.is_floating_point():
        tensor.detach().fill_(1)
    return tensor


def _compiled(call, way, backend):
    """With another backend than ours, `torch.export` stands in for `fusewright.compile`."""
    tensors, dynamic = call.tensors(), way.startswith("dynamic")
    if not way.endswith("Program"):
        return functools.partial(call.run, compiling(backend, dynamic=dynamic))
    dims = [dict.fromkeys(range(min(each.dim(), _MOST_DYNAMIC_DIMS)), torch.export.Dim.AUTO) for each in tensors]
    shapes = (tuple(dims),) if dynamic and tensors else None
    if backend == "fusewright":
        return fusewright.compile(call, tensors, dynamic_shapes=shapes)
    exported = torch.export.export(call, tuple(map(torch.clone, tensors)), dynamic_shapes=shapes)
    return compiling(backend)(exported.module())


def _error_of(call, way=None, backend=None):
    try:
        (call if way is None else _compiled(call, way, backend))(*call.tensors())
    except Exception as error:
        return error
    return None


def _check(key, way, for_eager, for_us, for_tracing, journal):
    journal.begin([key], on_crash=SHARED)
    if (refusal := _error_of(for_eager)) is None:
        journal.record([key], EXCLUDED, "eager accepts it")
        return
    journal.begin([key])
    with compiled_graphs() as graphs:
        error = _error_of(for_us, way, "fusewright")
    if isinstance(getattr(error, "inner_exception", error), CompileError):
        journal.record([key], FAILED, f"the compiler blames itself: {raised(error).message}")
    elif error is not None:
        journal.record([key], PASSED, [_BY_US if graphs else _BY_TRACING])
    else:
        note = f"{_ANSWERS} | eager raises {raised(refusal).message}"
        journal.record([key], FAILED, note)
        with journal.blaming():
            is_shared = _error_of(for_tracing, way, "aot_eager") is None
        if is_shared:
            journal.record([key], SHARED, note)


def check_ops(names, journal, most=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in names:
            for way in WAYS:
                # A call that fails may already have changed its arguments, so each gets its own.
                for number, calls in list(enumerate(zip(*(_calls(OPS[name]) for _ in range(3)), strict=True)))[:most]:
                    if journal.is_due(key := f"{name}/{way}/{number}"):
                        journal.rest()
                        _check(key, way, *calls, journal)
